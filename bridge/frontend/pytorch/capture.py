"""Turn any PyTorch model into a graph of float ops between quantize and dequantize."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx, nn

from bridge.frontend.pytorch import decoys
from bridge.frontend.pytorch.arguments import signature_of
from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.inputs import Call
from bridge.frontend.pytorch.loops import BAG_OF_CODES
from bridge.frontend.pytorch.primitives import DEQUANTIZING, aten
from bridge.frontend.pytorch.recording import Outputs, Recording, prepared
from bridge.frontend.pytorch.refusals import Origin, failing_line
from bridge.frontend.pytorch.repetition import conditions_on_small_sizes, unrepeatable
from bridge.frontend.pytorch.respelling import respell
from bridge.frontend.pytorch.tape import MissingScale, Tape
from bridge.refusals import Refusal, refuse_all
from bridge.relay_ops.errors import InputError, UnsupportedModelError, cause_of
from bridge.relay_ops.sizes import OpenSizeError

_ON_CODES = (*DEQUANTIZING, aten._int_mm.default, BAG_OF_CODES)


@dataclasses.dataclass(frozen=True)
class Capture:
    module: fx.GraphModule
    """Takes the call's inputs, and returns a flat tuple."""
    call: Call
    structure: Any
    """How the model nests its outputs, as `attributes.OUTPUTS` holds it."""
    overwritten: set[str]
    """The arguments that the model writes to. The graph does not."""
    missing_scales: list[MissingScale]
    """In the graph's order, as captured. Calibration rewrites their nodes in place."""
    axes: OpenAxes
    """With the conditions that the model's own code set."""

    @property
    def signature(self) -> dict[str, Any] | None:
        return signature_of(self.call, self.overwritten)


def capture(model: nn.Module, call: Call, axes: OpenAxes | None = None) -> Capture:
    axes = axes or OpenAxes()
    tape = Tape(axes)
    with prepared(model, call, tape) as ready:
        recording = Recording(model, call, tape, ready)
        outputs, overwritten = _first_call(recording, call), recording.overwritten
        refuse_all([*_refused_nodes(outputs.nodes), *tape.all_refusals])
        if refusal := unrepeatable(recording, outputs):
            refuse_all([refusal])
        if tape.symbols:
            axes.conditions += conditions_on_small_sizes(recording, outputs)
    if recording.unknown_output:
        raise UnsupportedModelError(
            f"the model returns a {recording.unknown_output}; return tensors, in tuples, lists or dicts "
            "with text keys (for a transformers model, pass use_cache=False)"
        )
    tape.graph.output(tuple(value.node for value in outputs.values))
    respell(tape.graph, tape.constants)
    kept = {value.node for value in recording.inputs}
    tape.graph.eliminate_dead_code(lambda node: node.op == "output" or node in kept)
    if not outputs.values:
        raise UnsupportedModelError("the model returns no tensor")
    # With an empty input or output, a quantized model may run no quantized op.
    is_empty = not all(value.size for value in (*recording.inputs, *outputs.values))
    if not is_empty and not any(node.target in _ON_CODES for node in tape.graph.nodes):
        raise UnsupportedModelError(
            "nothing in this model is quantized to integers; quantize it first, with torchao's quantize_ or "
            "convert_pt2e, or with torch.ao.quantization's convert, convert_fx or quantize_dynamic(dtype=torch.qint8)"
        )
    live = set(tape.graph.nodes)
    missing_scales = [missing for missing in tape.missing_scales if missing.dequantize in live]
    module = fx.GraphModule(tape.constants, tape.graph)
    return Capture(module, call, outputs.structure, overwritten, missing_scales, axes)


def _first_call(recording: Recording, call: Call) -> Outputs:
    tape = recording.tape
    try:
        return recording.call(decoys.TRUE)
    except Exception as error:
        if isinstance(error, OpenSizeError) and not tape.refusals:  # It came between two ops.
            tape.refuse(str(error), Origin(tape.layer, "a size in Python", failing_line(error)))
        refuse_all([*_refused_nodes(set(tape.graph.nodes)), *tape.all_refusals] if tape.refusals else [])
        shapes = ", ".join(f"{name}: {x.dtype} {list(x.shape)}" for name, x in call.inputs.items())
        # TorchScript puts its own traceback first.
        cause = str(error).strip().splitlines()[-1] if "TorchScript" in str(error) else cause_of(error)
        where = f" in layer {tape.layer!r}" if tape.layer else ""
        raise InputError(f"the model fails{where} on its inputs ({shapes}): {cause}") from error


def _refused_nodes(nodes: set[fx.Node]) -> list[Refusal]:
    """One refusal for each op that the model called, even if it has several refused results."""
    refused = (node.meta for node in sorted(nodes) if "refusal" in node.meta)
    return [refusal for refusal, _ in dict.fromkeys((meta["refusal"], meta["source_op"]) for meta in refused)]
