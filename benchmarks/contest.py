"""One quantized model, checked and timed in every engine that runs it."""

import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import bridge
from benchmarks import workloads
from benchmarks.onnx_files import onnx_feed
from benchmarks.sources import Sources
from bridge import peers
from bridge.comparison.exact_onnxruntime import run_exactly
from bridge.runtime import timing
from bridge.runtime.profile import profile
from bridge.targets.passes.write_kernels import BY_TVM

Call = Callable[[], Any]
BOUND = 1.2
"""How much further from the float model than its source a compiled model may be."""
_PEERS_OF = {"fx": ("torch-fp32", "torch-int8"), "pt2e": ("inductor",)}
_ONNX_PEERS = ("onnxruntime", "openvino")


class WrongAnswerError(Exception):
    pass


def openvino_model(path: Path, threads: int, **hints: str) -> Callable[[Mapping[str, Any]], Any]:
    """From a feed to the first output."""
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, **hints}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


@functools.cache
def _openvino_compiles(path: Path) -> bool:
    """Some files end the process, so a child tries first."""
    trial = "import sys, openvino; openvino.Core().compile_model(sys.argv[1], 'CPU')"
    return subprocess.run([sys.executable, "-c", trial, path], capture_output=True).returncode == 0


def _fastest(calls: Sequence[Call]) -> Call:
    return min(calls, key=lambda call: statistics.median(timing.sample(call, 0.1, at_least=3)))


class Contest:
    def __init__(self, sources: Sources, flow: str, target: str) -> None:
        self.sources, self.flow = sources, flow
        self.notes: dict[str, str] = {}
        """What a reader must know about a peer's time, or its absence."""
        self.inputs = tuple(tensor.clone() for tensor in sources.checked[0])
        self.feed = onnx_feed(self.inputs)
        self.expected = self.outputs(peers.pytorch_call(sources.model, self.inputs, 1))
        if flow in _PEERS_OF:
            source = getattr(sources, flow)
            frontend = functools.partial(bridge.from_pytorch_quantized, source, self.inputs)
            own_run = peers.pytorch_call(source, self.inputs, 1)
        else:
            self.path = sources.onnx_file(flow)
            frontend, graph = functools.partial(bridge.from_onnx_quantized, self.path), onnx.load(self.path)
            own_run = functools.partial(run_exactly, graph, self.feed, [graph.graph.output[0].name])
        compile_module = bridge.compile  # Python's own imports stay out of the times.
        start = time.perf_counter()
        mod = frontend()
        self.import_seconds = time.perf_counter() - start
        self.compiled = compile_module(mod, target)
        self.compile_seconds = time.perf_counter() - start - self.import_seconds
        self.source_error = self.error(own_run)

    def outputs(self, call: Call) -> np.ndarray:
        """For each checked input. Every call reads the memory of `inputs`, which ends with the first, its own."""
        found = []
        for values in reversed(self.sources.checked):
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
            return peers.onnxruntime_call(self.path, self.feed, threads)
        if name == "openvino":
            return self._openvino(threads)
        if name == "inductor":
            return self._inductor(threads)
        model = self.sources.fx if name == "torch-int8" else self.sources.model
        call = peers.pytorch_call(peers.frozen(model, self.inputs), self.inputs, threads)
        if name == "torch-int8" and torch.backends.quantized.engine == "qnnpack":
            with contextlib.suppress(RuntimeError):  # It lacks some ops.
                return _fastest([call, self._by_onednn(threads)])
        return call

    def ours(self, threads: int) -> Call:
        """A call of the compiled model, once its output has met the whole-network bound."""
        self.compiled.threads = threads
        call = functools.partial(self.compiled, *self.feed.values())
        if not (error := self.error(call)) <= BOUND * self.source_error + 1e-6:
            raise WrongAnswerError(
                f"our output is {error:.4g} from float, and the source's is {self.source_error:.4g}"
            )
        return call

    def run(self, peer_names: Sequence[str], threads: int, seconds: float) -> dict[str, Any]:
        calls = {"ours": self.ours(threads)}
        errors = {"ours": self.error(calls["ours"])}
        for name in _PEERS_OF.get(self.flow, _ONNX_PEERS):
            if name in peer_names and (self.sources.name, name) != (
                "axis1",
                "torch-int8",
            ):  # It has no such kernel.
                try:
                    call = self.peer(name, threads)
                    errors[name], calls[name] = self.error(call), call
                except Exception as error:  # Each runtime has errors of its own.
                    self.notes[name] = f"failed, and is left out: {' '.join(str(error).split()):.200}"
        timings = timing.interleave(list(calls.values()), seconds, warmup=seconds / 5)
        medians = {name: times.median_ms for name, times in zip(calls, timings, strict=True)}
        fastest = min(list(medians)[1:], key=medians.__getitem__, default=None)
        launches = profile(self.compiled, list(self.feed.values()), seconds / 5)
        return {
            "workload": self.sources.name,
            "flow": self.flow,
            "threads": self.compiled.threads,
            "median_ms": medians,
            "error": errors,
            "source_error": self.source_error,
            "fastest_peer": fastest,
            "ratio": fastest and medians[fastest] / medians["ours"],
            "share_by_tvm": sum(spent for launch, spent in launches if launch.kernel == BY_TVM)
            / sum(spent for _, spent in launches),
            "notes": dict(self.notes),
            "import_seconds": self.import_seconds,
            "compile_seconds": self.compile_seconds,
        }

    def _by_onednn(self, threads: int) -> Call:
        """PyTorch's other engine on Arm. A layer keeps the engine that packed it."""
        torch.backends.quantized.engine = "onednn"
        try:
            model = workloads.best_pytorch_int8(
                self.sources.name, self.sources.model, self.sources.calibration[0]
            )
        finally:
            torch.backends.quantized.engine = "qnnpack"
        return peers.pytorch_call(peers.frozen(model, self.inputs), self.inputs, threads)

    def _inductor(self, threads: int) -> Call:
        """Its code is written for a number of threads, so each gets a compile of its own."""
        torch.compiler.reset()
        call = peers.pytorch_call(torch.compile(self.sources.pt2e, dynamic=False), self.inputs, threads)
        with torch._inductor.config.patch(freezing=True, cpp_wrapper=True):
            call()
        return call

    def _openvino(self, threads: int) -> Call:
        """The fastest that is about as accurate as float32: in its default precision, and from its own format."""
        paths = [
            path
            for path in (self.path, self.path.with_suffix(".xml"))
            if path.exists() and _openvino_compiles(path)
        ]
        if not paths:
            raise RuntimeError("it cannot compile this file")
        calls = []
        for path in paths:
            exact, default = (
                functools.partial(openvino_model(path, threads, **hints), self.feed)
                for hints in ({"INFERENCE_PRECISION_HINT": "f32"}, {})
            )
            calls += [exact, default] if self.error(default) <= BOUND * self.error(exact) else [exact]
        return _fastest(calls)
