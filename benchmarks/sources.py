"""A benchmark's float model, and each quantized form of it."""

import hashlib
import os
import tempfile
from functools import cached_property
from importlib import metadata
from pathlib import Path

from torch import nn

from benchmarks import networks, onnx_files, real_models, workloads


class Sources:
    def __init__(self, name: str, batch: int, cache: Path) -> None:
        self.name, self.batch, self.cache, self.is_real = name, batch, cache, name in real_models.MODELS
        if self.is_real:
            self.model, self.checked = real_models.real_model(name)
            self.calibration = self.checked
        else:
            self.model, inputs = workloads.workload(name, batch)
            self.calibration, self.checked = [inputs], workloads.checked_inputs(name, inputs)

    @cached_property
    def fx(self) -> nn.Module:
        return workloads.best_pytorch_int8(self.name, self.model, self.calibration[0])

    @cached_property
    def pt2e(self) -> nn.Module:
        return workloads.converted_by_pt2e(self.model, self.calibration, dynamic=self.name == "distilbert")

    def onnx_file(self, flow: str) -> Path:
        """It is kept until a recipe or a tool changes."""
        recipe = [
            Path(module.__file__ or "").read_text()
            for module in (networks, onnx_files, real_models, workloads)
        ]
        recipe += [
            Path(__file__).read_text(),
            *map(metadata.version, ("torch", "onnxruntime", *["nncf"] * (flow == "nncf"))),
        ]
        digest = hashlib.sha256("".join(recipe).encode()).hexdigest()[:12]
        folder = self.cache / f"{self.name}-{self.batch}-{flow}-{digest}"
        if not folder.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                (made := Path(scratch, "made")).mkdir()
                self._quantize(flow, made)
                (made / "float.onnx").unlink()
                os.replace(made, folder)
        return folder / "int8.onnx"

    def _quantize(self, flow: str, folder: Path) -> None:
        from onnxruntime import quantization as oq

        if not self.is_real and flow != "nncf":
            workloads.onnx_int8(self.model, self.calibration[0], folder, flow)
            return
        plain, quantized = (
            onnx_files.export(self.model, self.calibration[0], folder / "float.onnx"),
            folder / "int8.onnx",
        )
        oq.quant_pre_process(plain, plain, skip_symbolic_shape=True)
        feeds = list(map(onnx_files.onnx_feed, self.calibration))
        keeps_norms = self.name in real_models.NORMALIZED_BY_LAYER
        if flow == "nncf":
            onnx_files.by_nncf(plain, quantized, feeds, keeps_norms)
        elif flow == "dynamic":
            oq.quantize_dynamic(plain, quantized, op_types_to_quantize=["MatMul"])
        else:
            ops = workloads.PRODUCTS if keeps_norms or flow == "products" else None
            onnx_files.by_onnxruntime(
                plain, quantized, feeds, op_types_to_quantize=ops, extra_options={"MatMulConstBOnly": True}
            )
