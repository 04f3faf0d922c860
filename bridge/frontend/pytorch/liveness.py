"""Which of a model's slots hold state that matters. The rest, such as statistics that nothing reads, is dropped."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from bridge.frontend.pytorch.recording import ancestors
from bridge.frontend.pytorch.schemas import find_each
from bridge.frontend.pytorch.slots import Slot
from bridge.frontend.pytorch.stages import Phase, Stage
from bridge.frontend.pytorch.values import Value
from bridge.relay_ops import sizes


def live_state(stages: Sequence[Stage]) -> dict[Phase, tuple[list[fx.Node], dict[str, fx.Node]]]:
    """For each phase, the inputs that it reads of the state, and by name the nodes that it leaves."""
    pairs = zip(stages, [*stages[1:], stages[-1]], strict=True)
    slots = {phase: (stage.slots, following.slots) for stage, following in pairs for phase in stage.phases}
    live: set[str] = set()
    while True:
        leaves = {
            phase: {slot.name: _left(phase, slot) for slot in left if slot.name in live}
            for phase, (_, left) in slots.items()
        }
        needed = {slot.name for phase, (own, _) in slots.items() for slot in _read(phase, own, leaves[phase])}
        if needed <= live:
            break
        live |= needed
    for phase, (own, _) in slots.items():
        used = sizes.axes_in(*(extent for slot in own if slot.name in live for extent in slot.extents))
        for name in set(phase.axes.of_state) - used:
            del phase.axes.examples[name]
    return {
        phase: ([node for slot, node in _inputs(phase, own) if slot.name in live], leaves[phase])
        for phase, (own, _) in slots.items()
    }


def _inputs(phase: Phase, slots: list[Slot]) -> list[tuple[Slot, fx.Node]]:
    return list(zip(slots, phase.inputs[len(phase.inputs) - len(slots) :], strict=True))


def _left(phase: Phase, slot: Slot) -> fx.Node:
    source = phase.left.kept[slot.paths[0]].source
    if isinstance(source, Value):
        return source.node
    name = f"left_{id(source)}"
    phase.recorded.constants[name] = source
    node = phase.recorded.graph.get_attr(name)
    node.meta["val"] = source.to("meta")
    return node


def _read(phase: Phase, slots: list[Slot], leaves: dict[str, fx.Node]) -> list[Slot]:
    """By its elements, or as the first to have an axis that is used."""
    nodes = ancestors([*(value.node for value in phase.outputs.values), *leaves.values()])
    found = [slot for slot, node in _inputs(phase, slots) if node in nodes]
    extents = find_each(sizes.Size, [(node.args, node.meta.get("extents", ())) for node in nodes])
    used = sizes.axes_in(*set(extents), *(condition.violation for condition in phase.axes.conditions))
    for slot in (*found, *slots):
        if own := sizes.axes_in(*slot.extents) & used:
            found.append(slot)
            used -= own
    return found
