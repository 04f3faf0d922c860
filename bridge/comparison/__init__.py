"""Compare a compiled model with its source, layer by layer."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from tvm.target import Target

from bridge.comparison.cuts import Trace, cut_apart
from bridge.comparison.report import Comparison, layer_result, output_result
from bridge.compiler import compile
from bridge.pipeline import import_model
from bridge.relay_ops.errors import InputError

__all__ = ["compare"]


def compare(
    model: Any,
    inputs: Any,
    *,
    target: str | Mapping[str, Any] | Target = "llvm",
    tolerance: float = 1,
    reference: Any = None,
) -> Comparison:
    """Run each compiled layer on the source's own input to it, and then the whole model.

    Args:
        model: What `from_pytorch_quantized` or `from_onnx_quantized` takes.
        inputs: Real inputs: an array or a tensor, a tuple, or a dict by name.
        target: One that this machine can run.
        tolerance: How many quantization steps a layer may be off.
        reference: Another version of the model, with the same layers, to run as the source in its place.
    """
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < float("inf"):
        raise InputError(f"tolerance must be a number of steps, 0 or more, not {tolerance!r}")
    trace = _trace(model, inputs)
    if reference is not None:
        trace = _with_values_of(trace, _trace(reference, inputs))
    expected = [cut.expected for cut in trace.cuts]
    found = compile(import_model(lambda: cut_apart(trace)), target).run_flat([*trace.inputs, *expected])
    outputs = compile(import_model(lambda: trace.graph.mod), target).run_flat(trace.inputs)
    return Comparison(
        source=trace.source,
        tolerance=tolerance,
        layers=tuple(map(layer_result, trace.cuts, found)),
        outputs=tuple(map(output_result, outputs, trace.outputs)),
    )


def _trace(model: Any, inputs: Any) -> Trace:
    """Each runtime is imported only for its own models."""
    is_onnx_file = isinstance(model, str | PurePath) and not str(model).lower().endswith(
        (".pt", ".pth", ".pt2", ".ts")
    )
    if is_onnx_file or isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        from bridge.comparison.onnx_source import trace_onnx

        return trace_onnx(model, inputs)
    from bridge.comparison.pytorch_source import trace_pytorch

    return trace_pytorch(model, inputs)


def _with_values_of(trace: Trace, other: Trace) -> Trace:
    def outline(run: Trace) -> list[str]:
        layers = [f"{cut.layer} ({cut.node.dtype} {list(cut.node.shape)})" for cut in run.cuts]
        return [*layers, *(f"an output of shape {list(output.shape)}" for output in run.outputs), "nothing"]

    for ours, theirs in zip(outline(trace), outline(other), strict=False):
        if ours != theirs:
            raise InputError(
                f"the reference must have the model's layers, and has {theirs} in place of {ours}"
            )
    pairs = zip(trace.cuts, other.cuts, strict=True)
    cuts = [replace(twin, node=cut.node, op=cut.op) for cut, twin in pairs]
    return replace(trace, source=f"the reference, in {other.source}", cuts=cuts, outputs=other.outputs)
