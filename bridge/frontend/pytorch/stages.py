"""The stages of a model with state, and the calls that none of their phases takes yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import fx

from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.examples import Example
from bridge.frontend.pytorch.recording import Outputs
from bridge.frontend.pytorch.repetition import EMPTY_STATE
from bridge.frontend.pytorch.slots import Kept, Slot
from bridge.frontend.pytorch.snapshot import Location, Path
from bridge.frontend.pytorch.stateful import Left
from bridge.frontend.pytorch.tape import Recorded
from bridge.relay_ops import sizes

FORESEEN = 2**13
"""How far ahead a branch on the state is looked for: in calls, and in any size."""
SHORT = 16
"""A branch on an input's size is looked for up to this."""


@dataclass(eq=False)
class Phase:
    recorded: Recorded
    inputs: list[fx.Node]
    """The call's own, and then one for each slot."""
    outputs: Outputs
    left: Left
    example: Example

    @property
    def axes(self) -> OpenAxes:
        return self.recorded.axes

    def takes(self, given: Mapping[str, int]) -> bool:
        fits = all(given[name] == self.example.sizes[name] for name in self.example.fixed)
        return fits and all(each.violation == 0 or each.holds_at(given) for each in self.axes.conditions)

    def next_extents(self, slots: Sequence[Slot]) -> dict[str, sizes.Extent]:
        """By the name of each of the slots' axes."""
        filled = (slot for slot in slots if slot.paths[0] in self.left.kept)
        pairs = (zip(slot.extents, self.left.kept[slot.paths[0]].extents, strict=True) for slot in filled)
        return {str(axis): extent for each in pairs for axis, extent in each if sizes.is_open(axis)}


@dataclass(eq=False)
class Stage:
    before: Phase | None
    """The call that first left the state in this form."""
    history: dict[Path, list[Kept]]
    """What that call left at each path, and then what this stage's calls did."""
    slots: list[Slot]
    phases: list[Phase]
    """The first is that of the example's sizes."""
    sealed: list[Location] = field(default_factory=list)

    def phase_for(self, given: Mapping[str, int]) -> Phase | None:
        return next((phase for phase in self.phases if phase.takes(given)), None)


def untaken_calls(stages: Sequence[Stage], asked: OpenAxes) -> Iterator[tuple[int, Example, bool]]:
    """Follow the sizes through streams of like calls. A stream goes on if its stage gains a phase for the call.

    Each call comes with its stage's number, and with whether its stream is of calls like the example.
    """
    last = stages[-1].phases[0]
    asked_about = (
        sizes.axes_in(each.violation) for each in last.axes.conditions if each.reason != EMPTY_STATE
    )
    branches = any(
        names.intersection(last.axes.of_state) and names.isdisjoint(last.example.growing)
        for names in asked_about
    )
    calls = FORESEEN if branches else len(stages)
    yield from _stream(stages, asked, {}, calls)
    for axis in (name for name in asked.examples if name not in last.example.growing):
        for size in range(1, SHORT + 1):
            yield from _stream(stages, asked, {axis: size}, calls if size == 1 else len(stages))


def _stream(
    stages: Sequence[Stage], asked: OpenAxes, changed: Mapping[str, int], calls: int
) -> Iterator[tuple[int, Example, bool]]:
    growing, usual = stages[-1].phases[0].example.growing, asked.examples
    # An axis that grows does so by the size of the one that it equals in the example.
    others = {usual[name]: size for name, size in changed.items()}
    steps = {name: others.get(usual[name], usual[name]) for name in growing}
    state: dict[str, int] = {}
    extents: dict[Phase, dict[str, sizes.Extent]] = {}
    for made in range(calls):
        number = min(made, len(stages) - 1)
        stage, now = (
            stages[number],
            {**usual, **changed, **{name: (made + 1) * step for name, step in steps.items()}, **state},
        )
        if max(now.values(), default=0) > FORESEEN or not all(
            each.holds_at(now) for each in asked.conditions
        ):
            return
        if stage.phase_for(now) is None:
            # A phase for the example's own sizes is the more general, and may take this call too.
            general = usual | {name: made * step + usual[name] for name, step in steps.items()} | state
            if general != now and stage.phase_for(general) is None:
                yield number, Example(general, growing), False
        if stage.phase_for(now) is None:
            yield (
                number,
                Example(now, growing, tuple(name for name, size in changed.items() if size == 1)),
                not changed,
            )
        if (phase := stage.phase_for(now)) is None:
            return
        if phase not in extents:
            extents[phase] = phase.next_extents(stages[min(number + 1, len(stages) - 1)].slots)
        state = {name: sizes.substitute(extent, now) for name, extent in extents[phase].items()}
