"""Turn any PyTorch model into a graph of float ops between quantize and dequantize."""

from __future__ import annotations

import copy
import dataclasses
import operator
from typing import Any

from torch import fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

from bridge.frontend.pytorch.arguments import signature_of
from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.inputs import Call
from bridge.frontend.pytorch.liveness import live_state
from bridge.frontend.pytorch.loops import BAG_OF_CODES
from bridge.frontend.pytorch.phases import find_stages
from bridge.frontend.pytorch.primitives import DEQUANTIZING, aten
from bridge.frontend.pytorch.recording import (
    Outputs,
    Recording,
    ancestors,
    checked_call,
    prepared,
    refuse_unconverted,
)
from bridge.frontend.pytorch.repetition import conditions_on_small_sizes, unrepeatable
from bridge.frontend.pytorch.respelling import respell
from bridge.frontend.pytorch.stages import Stage
from bridge.frontend.pytorch.stateful import Left
from bridge.frontend.pytorch.tape import MissingScale, Recorded, Tape
from bridge.refusals import refuse_all
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.state import State

_ON_CODES = (*DEQUANTIZING, aten._int_mm.default, BAG_OF_CODES)


@dataclasses.dataclass(frozen=True)
class Capture:
    module: fx.GraphModule
    """Takes the call's inputs, and returns a flat tuple. Any state comes last on both sides."""
    call: Call
    structure: Any
    """How the model nests its outputs, as `attributes.OUTPUTS` holds it."""
    overwritten: set[str]
    """The arguments that the model writes to. The graph does not."""
    missing_scales: list[MissingScale]
    """In the graph's order, as captured. Calibration rewrites their nodes in place."""
    axes: OpenAxes
    """With the conditions that the model's own code set."""
    state: State | None = None
    stateful_arguments: frozenset[str] = frozenset()

    @property
    def signature(self) -> dict[str, Any] | None:
        return signature_of(self.call, self.overwritten, self.stateful_arguments)


def capture(model: nn.Module, call: Call, axes: OpenAxes | None = None) -> Capture:
    """For a task that takes no state."""
    (only,) = capture_phases(model, call, axes or OpenAxes(), takes_state=False)
    return only


def capture_phases(
    model: nn.Module, call: Call, axes: OpenAxes, *, takes_state: bool = True
) -> list[Capture]:
    """One for each of the model's phases. A model with no state has one."""
    asked, tape = copy.deepcopy(axes), Tape(axes)
    with prepared(model, call, tape) as ready:
        recording = Recording(model, call, tape, ready)
        outputs, overwritten = checked_call(recording, call), recording.overwritten
        left = None if not takes_state or recording.start.is_current() else Left.after(recording)
        returned = set(map(id, recording.unknown_outputs))
        kept = (
            {id(each.value) for each in left.snapshot.find(lambda held: id(held) in returned)}
            if left
            else set()
        )
        unknown = [type(each).__name__ for each in recording.unknown_outputs if id(each) not in kept]
        # A model that returns its cache has state, and needs no calls to find that out.
        explain = None if kept else unrepeatable(recording, outputs)
        if explain and left is None:
            refuse_all([explain()])
        if unknown:
            raise UnsupportedModelError(
                f"the model returns a {unknown[0]}; return tensors, in tuples, lists or dicts with text keys. For "
                "a transformers model, pass its cache in to make that the state, or pass use_cache=False"
            )
        if not outputs.values:
            raise UnsupportedModelError("the model returns no tensor")
        if left is None or not (kept or explain):
            axes.conditions += conditions_on_small_sizes(recording, outputs)
            inputs = [value.node for value in recording.inputs]
            captures = [_finished(tape.recorded, inputs, outputs, [], call, overwritten)]
        else:
            captures = _with_state(find_stages(recording, asked, outputs, left), recording, call, overwritten)
    _require_quantized(captures)
    return captures


def _with_state(
    stages: list[Stage], recording: Recording, call: Call, overwritten: set[str]
) -> list[Capture]:
    phases = {phase: number for number, stage in enumerate(stages) for phase in stage.phases}
    first = stages[0].phases[0].outputs
    for phase, number in phases.items():
        types = ([(value.dtype, len(value.shape)) for value in of.values] for of in (first, phase.outputs))
        if phase.outputs.structure != first.structure or operator.ne(*types):
            raise UnsupportedModelError(
                f"the model keeps state, and its call {number + 1} returns other kinds of tensors than its first; "
                "return the same on each call"
            )
    changes = (
        each for phase in phases for each in recording.start.changes(phase.left.snapshot, lambda *_: False)
    )
    paths = [*(each.path for each in changes), *(path for phase in phases for path in phase.left.kept)]
    arguments = frozenset(str(path[0][1]) for path in paths)
    captures = []
    for phase, (reads, leaves) in live_state(stages).items():
        inputs = phase.inputs[: len(call.inputs)] + reads
        captured = _finished(phase.recorded, inputs, phase.outputs, list(leaves.values()), call, overwritten)
        state = State(len(reads), tuple(leaves), phases[phase])
        captures.append(dataclasses.replace(captured, state=state, stateful_arguments=arguments))
    return captures


def _finished(
    recorded: Recorded,
    inputs: list[fx.Node],
    outputs: Outputs,
    leaves: list[fx.Node],
    call: Call,
    overwritten: set[str],
) -> Capture:
    graph, kept = recorded.graph, set(inputs)
    results = (*(value.node for value in outputs.values), *leaves)
    refuse_unconverted(ancestors(results))
    graph.output(results)
    respell(graph, recorded.constants)
    graph.eliminate_dead_code(lambda node: node.op == "output" or node in kept)
    live = set(graph.nodes)
    missing_scales = [missing for missing in recorded.missing_scales if missing.dequantize in live]
    module = _LazyGraphModule(recorded.constants, graph)  # Its Python code takes long to write.
    return Capture(module, call, outputs.structure, overwritten, missing_scales, recorded.axes)


def _require_quantized(captures: list[Capture]) -> None:
    first = captures[0].module.graph
    # With an empty input or output, a quantized model may run no quantized op.
    ends = [*first.find_nodes(op="placeholder"), *first.output_node().args[0]]
    is_empty = captures[0].state is None and not all(node.meta["val"].numel() for node in ends)
    if not is_empty and not any(
        node.target in _ON_CODES for each in captures for node in each.module.graph.nodes
    ):
        raise UnsupportedModelError(
            "nothing in this model is quantized to integers; quantize it first, with torchao's quantize_ or "
            "convert_pt2e, or with torch.ao.quantization's convert, convert_fx or quantize_dynamic(dtype=torch.qint8)"
        )
