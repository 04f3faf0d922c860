"""Export a float model to ONNX, and quantize that file with ONNX Runtime's tools or with NNCF."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Feed = dict[str, Any]


def onnx_feed(inputs: Sequence[Tensor]) -> Feed:
    return {f"x{index}": tensor.numpy() for index, tensor in enumerate(inputs)}


def export(model: nn.Module, inputs: Sequence[Tensor], path: Path) -> Path:
    torch.onnx.export(
        model, tuple(inputs), path, input_names=list(onnx_feed(inputs)), dynamo=False, opset_version=17
    )
    return path


def by_onnxruntime(plain: Path, quantized: Path, feeds: Sequence[Feed], **options: Any) -> None:
    """Static, with unsigned activations and a scale for each channel of weights."""
    from onnxruntime import quantization as oq

    batches = iter(feeds)

    class Reader(oq.CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(batches, None)

    types = {"activation_type": oq.QuantType.QUInt8, "weight_type": oq.QuantType.QInt8}
    oq.quantize_static(plain, quantized, Reader(), per_channel=True, **types, **options)


def by_nncf(plain: Path, quantized: Path, feeds: Sequence[Feed], is_transformer: bool) -> None:
    """Beside the ONNX file, it leaves the same quantization of OpenVINO's own format, as .xml and .bin."""
    os.environ["NNCF_CI"] = "1"  # It then reports no usage.
    import nncf
    import onnx
    import openvino

    def quantize(model: Any) -> Any:
        return nncf.quantize(
            model,
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
        )

    own = quantize(openvino.Core().read_model(plain))
    openvino.save_model(own, quantized.with_suffix(".xml"), compress_to_fp16=False)
    onnx.save(quantize(onnx.load(plain)), quantized)
