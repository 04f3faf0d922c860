"""One workload, checked and timed in every runtime."""

import functools
import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bridge
from benchmarks import networks, workloads
from bridge import peers
from bridge.runtime import timing

Call = Callable[[], Any]
BOUND = 1.2
"""How much further from the float model than its source a compiled model may be."""
_ONLY_PEERS = {"axis1": ["torch-fp32"], "distilbert": ["torch-fp32", "torch-int8", "onnxruntime"]}


class WrongAnswerError(Exception):
    pass


def openvino_model(path: Path, threads: int, **hints: str) -> Callable[[Mapping[str, Any]], Any]:
    """From a feed to the first output."""
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, **hints}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


class Contest:
    def __init__(self, name: str, source: str, target: str, batch: int, cache: Path) -> None:
        self.name, self.batch, self.cache = name, batch, cache
        self.notes: dict[str, str] = {}
        """What a reader must know about a peer's time, or its absence."""
        self.model, self.inputs = workloads.workload(name, batch)
        self.feed = workloads.onnx_feed(self.inputs)
        self.checked = workloads.checked_inputs(name, self.inputs)
        self.expected = self.outputs(peers.pytorch_call(self.model, self.inputs, 1))

        if source == "onnx":
            arguments: tuple[Any, ...] = (self.onnx_file(),)
            own_run = peers.onnxruntime_call(self.onnx_file(), self.feed, 1)
        elif source == "pt2e":
            arguments = (workloads.pt2e(self.model, self.inputs, dynamic=name == "distilbert"),)
            own_run = peers.pytorch_call(arguments[0].module(), self.inputs, 1)
        else:
            arguments = (self.quantized, self.inputs)
            own_run = peers.pytorch_call(self.quantized, self.inputs, 1)
        frontend = bridge.from_onnx_quantized if source == "onnx" else bridge.from_pytorch_quantized
        compile_module = bridge.compile  # Python's own imports stay out of the times.
        start = time.perf_counter()
        mod = frontend(*arguments)
        self.import_seconds = time.perf_counter() - start
        self.compiled = compile_module(mod, target)
        self.compile_seconds = time.perf_counter() - start - self.import_seconds
        self.source_error = self.error(own_run)

    @cached_property
    def quantized(self) -> torch.nn.Module:
        return workloads.best_pytorch_int8(self.name, self.model, self.inputs)

    @cached_property
    def frozen_float(self) -> Any:
        return peers.frozen(self.model, self.inputs)

    @cached_property
    def frozen_int8(self) -> Any:
        return peers.frozen(self.quantized, self.inputs)

    def onnx_file(self, flow: str | None = None) -> Path:
        flow = flow or ("dynamic" if self.name == "distilbert" else "static")
        recipe = [Path(source.__file__ or "").read_text() for source in (networks, workloads)]
        recipe += [metadata.version(name) for name in ("torch", "onnxruntime")]
        digest = hashlib.sha256("".join(recipe).encode()).hexdigest()[:12]
        path = self.cache / f"{self.name}-{self.batch}-{flow}-{digest}.onnx"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as folder:
                os.replace(workloads.onnx_int8(self.model, self.inputs, Path(folder), flow), path)
        return path

    def outputs(self, call: Call) -> np.ndarray:
        """For each checked input. Every call reads the memory of `inputs`, which ends with the first, its own."""
        found = []
        for values in reversed(self.checked):
            for tensor, value in zip(self.inputs, values, strict=True):
                tensor.copy_(value)
            output = call()
            found.append(np.asarray(output[0] if isinstance(output, list | tuple) else output).copy())
        return np.concatenate(found)

    def error(self, call: Call) -> float:
        """The relative L2 distance of a call's outputs from the float model's."""
        output = self.outputs(call)
        if output.shape != self.expected.shape:
            raise WrongAnswerError(f"an output has the shape {output.shape}, not {self.expected.shape}")
        return float(np.linalg.norm(output - self.expected) / np.linalg.norm(self.expected))

    def peer(self, name: str, threads: int) -> Call:
        if name == "onnxruntime":
            return peers.onnxruntime_call(self.onnx_file(), self.feed, threads)
        if name == "openvino":
            return self._openvino(threads)
        model = self.frozen_int8 if name == "torch-int8" else self.frozen_float
        return peers.pytorch_call(model, self.inputs, threads)

    def ours(self, threads: int) -> Call:
        """A call of the compiled model, once its output has met the whole-network bound."""
        self.compiled.threads = threads
        call = partial(self.compiled, *self.feed.values())
        if not (error := self.error(call)) <= BOUND * self.source_error + 1e-6:
            raise WrongAnswerError(
                f"our output is {error:.4g} from float, and the source's is {self.source_error:.4g}"
            )
        return call

    def run(self, peer_names: Sequence[str], threads: int, seconds: float) -> dict[str, Any]:
        calls = {"ours": self.ours(threads)}
        errors = {"ours": self.error(calls["ours"])}
        for name in peer_names:
            if name in _ONLY_PEERS.get(self.name, peer_names):
                try:
                    call = self.peer(name, threads)
                    errors[name], calls[name] = self.error(call), call
                except Exception as error:  # Each runtime has errors of its own.
                    self.notes[name] = f"failed, and is left out: {' '.join(str(error).split()):.200}"
        timings = timing.interleave(list(calls.values()), seconds, warmup=seconds / 5)
        medians = {name: times.median_ms for name, times in zip(calls, timings, strict=True)}
        fastest = min(list(medians)[1:], key=medians.__getitem__, default=None)
        return {
            "workload": self.name,
            "threads": self.compiled.threads,
            "median_ms": medians,
            "error": errors,
            "fastest_peer": fastest,
            "ratio": fastest and medians[fastest] / medians["ours"],
            "notes": dict(self.notes),
            "import_seconds": self.import_seconds,
            "compile_seconds": self.compile_seconds,
        }

    def _openvino(self, threads: int) -> Call:
        """In float32, or in its default precision for float layers if that is faster and as accurate."""

        def start(path: Path, **hints: str) -> Call:
            return functools.partial(openvino_model(path, threads, **hints), self.feed)

        path = self.onnx_file()
        try:
            exact = start(path, INFERENCE_PRECISION_HINT="f32")
        except RuntimeError:
            path = self.onnx_file("products")
            exact = start(path, INFERENCE_PRECISION_HINT="f32")
            self.notes["openvino"] = (
                "cannot compile ONNX Runtime's int8 model, so only products are quantized"
            )
        default = start(path)
        if not self.error(default) <= BOUND * self.error(exact):
            return exact
        return min(exact, default, key=lambda call: statistics.median(timing.sample(call, 0.1, at_least=5)))
