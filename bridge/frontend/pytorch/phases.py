"""Find the functions that a model with state goes through.

A stage is one form of the state, and a phase is a call from it. The first stages last one call each, while Python
values such as `is_initialized` settle. The last is a fixed point: a call leaves tensors that fit the slots that it
began with. A stage has a phase for each way that the model branches on a size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.examples import Example, guesses
from bridge.frontend.pytorch.recording import Outputs, Recording, checked_call
from bridge.frontend.pytorch.refusals import UNFIT_STATE, Origin
from bridge.frontend.pytorch.repetition import is_repeated, verified_conditions
from bridge.frontend.pytorch.slots import (
    COUNT,
    Kept,
    Slot,
    are_filled,
    is_count,
    sharing_memory,
    slots_for,
)
from bridge.frontend.pytorch.snapshot import Location, Path
from bridge.frontend.pytorch.stages import Phase, Stage, untaken_calls
from bridge.frontend.pytorch.stateful import Left, StatefulCall, is_within
from bridge.frontend.pytorch.values import Value
from bridge.refusals import listed, refuse_all
from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.errors import InputError, UnsupportedModelError

MOST_PHASES = 8
_MOST_WIDENINGS = 8


def find_stages(recording: Recording, asked: OpenAxes, outputs: Outputs, left: Left) -> list[Stage]:
    """From the first call's results. `asked` are the axes as the user gave them."""
    return _Search(recording, asked).stages_after(outputs, left)


class _Search:
    def __init__(self, recording: Recording, asked: OpenAxes) -> None:
        self._recording, self._tape, self._asked, self._call = (
            recording,
            recording.tape,
            asked,
            recording.example,
        )
        self._names: dict[Path, str] = {}
        self._stages: list[Stage] = []

    def stages_after(self, outputs: Outputs, left: Left) -> list[Stage]:
        first = StatefulCall(self._recording, None)
        first.left = left
        self._stages = stages = [
            Stage(None, {}, [], [self._verified(first, outputs, Example(self._asked.examples))])
        ]
        while changes := self._add_stage():
            if len(stages) == MOST_PHASES:
                _refuse(changes)
        for number, example, is_usual in untaken_calls(stages, self._asked):
            if sum(len(stage.phases) for stage in stages) < MOST_PHASES:
                self._add_phase(stages[number], stages[min(number + 1, len(stages) - 1)], example)
            elif is_usual:
                _refuse([seen[0].location for seen in stages[-1].history.values()])
        sealed = [location.path for stage in stages for location in stage.sealed]
        unsteady = (each for stage in stages for phase in stage.phases for each in phase.left.unsteady)
        if unsealed := [each for each in unsteady if not any(is_within(each.path, path) for path in sealed)]:
            _refuse(unsealed)
        return stages

    def _add_stage(self) -> list[Location]:
        """Gives what its call changes that no slot can hold. If that is nothing, it is the last."""
        before = self._stages[-1].phases[0]
        history = {path: [kept] for path, kept in before.left.kept.items()}
        stage = Stage(before, history, slots_for(history, self._names), [])
        first = self._stages[0].phases[0].left.kept.values()
        in_state = sizes.axes_in(*(extent for kept in first for extent in kept.extents))
        examples = list(guesses(self._asked, in_state & self._asked.examples.keys(), len(self._stages)))
        for _ in range(_MOST_WIDENINGS):
            call, outputs, example = self._first_that_runs(stage, examples)
            examples, changes = [example], self._widen(before.left, call, outputs, history)
            if (wider := slots_for(history, self._names)) == stage.slots:
                break
            stage.slots = wider
        else:
            _refuse([seen[0].location for seen in history.values()])
        if not changes and call.left is not None:
            call.shared |= sharing_memory(call.left.kept.values())
        stage.sealed = call.sealed
        stage.phases.append(self._verified(call, outputs, example))
        self._stages.append(stage)
        return changes

    def _first_that_runs(
        self, stage: Stage, examples: list[Example]
    ) -> tuple[StatefulCall, Outputs, Example]:
        for example in examples[:-1]:
            with contextlib.suppress(InputError, UnsupportedModelError):
                return *self._record(stage, example), example
        try:
            return *self._record(stage, examples[-1]), examples[-1]
        except InputError as error:
            names = listed(slot.name for slot in stage.slots) or "Python values"
            raise UnsupportedModelError(
                f"the model keeps state in {names}, and on call {len(self._stages) + 1} {error}"
            ) from error

    def _add_phase(self, stage: Stage, following: Stage, example: Example) -> None:
        """Unless it fails, or leaves another form of the state. The other phases' conditions are then the limit."""
        with contextlib.suppress(InputError, UnsupportedModelError):
            call, outputs = self._record(stage, example, following.history)
            assert call.left is not None
            pairs, others = stage.phases[0].left.changes(call.left)
            is_alike = not others and all(new.path in following.history for _, new in pairs)
            if is_alike and are_filled(following.slots, call.left.kept, call.is_sealed):
                stage.phases.append(self._verified(call, outputs, example))

    def _record(
        self, stage: Stage, example: Example, leaving: Collection[Path] = ()
    ) -> tuple[StatefulCall, Outputs]:
        call, axes = example.call(self._call, self._asked)
        entry = [stage.history[slot.paths[0]][0] for slot in stage.slots]
        for slot, kept in zip(stage.slots, entry, strict=True):
            for axis, extent in zip(slot.extents, kept.extents, strict=True):
                if sizes.is_open(axis) and stage.before is not None:
                    size = example.sizes.get(str(axis), sizes.substitute(extent, stage.before.axes.examples))
                    axes.add_of_state(
                        str(axis), size if slot.kind == COUNT else max(size, 1), slot.kind == COUNT
                    )
        self._recording.restart(call, axes)
        inputs = [self._input(slot, kept, axes) for slot, kept in zip(stage.slots, entry, strict=True)]
        locations = {path: seen[0].location for path, seen in stage.history.items()}
        made = StatefulCall(
            self._recording, stage.before.left if stage.before else None, stage.slots, inputs, locations
        )
        made.sealed, made.leaving = list(stage.sealed), {*locations, *leaving}
        made.shared = sharing_memory(seen[0] for seen in stage.history.values())
        outputs = checked_call(made, call)
        structure, paths = outputs.structure
        return made, Outputs(outputs.values[: len(outputs.values) - len(paths)], structure)

    def _input(self, slot: Slot, kept: Kept, axes: OpenAxes) -> Value:
        shape, example = [sizes.substitute(extent, axes.examples) for extent in slot.extents], kept.example
        example = example if list(example.shape) == shape else example.new_zeros(shape)
        extents = slot.extents if sizes.is_open(*slot.extents) else ()
        return self._tape.input(slot.name, example.contiguous(), extents=extents)

    def _widen(
        self, entry: Left, call: StatefulCall, outputs: Outputs, history: dict[Path, list[Kept]]
    ) -> list[Location]:
        """Add what the call left to the history. Gives the changes that no slot can hold."""
        assert call.left is not None
        pairs, others = entry.changes(call.left)
        counts = [old for old, new in pairs if is_count(old.value) and new.path not in history]
        if self._seal(entry, call, outputs, counts, others):
            pairs, others = entry.changes(call.left)
        now = {new.path: call.left.kept.get(new.path) or Kept.constant(new) for _, new in pairs}
        others += [
            seen[0].location for path, seen in history.items() if path not in now and not call.is_sealed(path)
        ]
        call.rewind()  # The constants are now as they were before.
        for old, new in (pair for pair in pairs if pair[1].path not in self._recording.input_paths):
            seen = history.get(new.path) or [Kept.constant(old)]
            kept = seen[0], now[new.path]
            if kept[0].kind != kept[1].kind or not all(
                _may_be_extent(n) for each in kept for n in each.extents
            ):
                others.append(new)
            else:
                history[new.path] = [*seen, now[new.path]]
                entry.kept.setdefault(new.path, seen[0])
        return others

    def _seal(
        self,
        entry: Left,
        call: StatefulCall,
        outputs: Outputs,
        counts: list[Location],
        others: list[Location],
    ) -> bool:
        """If the model computes nothing from the Python values that it changed, let it keep them sealed."""
        assert call.left is not None
        changed, keys = {location.path for location in others}, {location.key for location in others}
        # A model may test for None or True with `is`, which a seal does not notice.
        pairs = entry.snapshot.pairs(call.left.snapshot, lambda old, new: type(old) is type(new) is not bool)
        alike = [old for old, new in pairs if new.key in keys and new.path in changed]
        if not counts and not alike:
            return False
        left, call.left, call.sealed = call.left, None, [*counts, *alike]
        if is_repeated(call, call.with_state(outputs, left)):
            return True
        call.left, call.sealed = left, []
        left.snapshot.restore()
        return False

    def _verified(self, call: StatefulCall, outputs: Outputs, example: Example) -> Phase:
        assert call.left is not None
        recorded, nodes = (
            self._tape.recorded,
            [value.node for value in (*self._recording.inputs, *call.inputs)],
        )
        recorded.axes.conditions += verified_conditions(call, call.with_state(outputs, call.left))
        for slot in call.slots:
            if slot.kind == COUNT and (kept := call.left.kept.get(slot.paths[0])) is not None:
                recorded.axes.conditions.append(
                    conditions.at_least(kept.extents[0], 0)._replace(reason=slot.name)
                )
        example = replace(example, sizes={**example.sizes, **recorded.axes.examples})
        return Phase(recorded, nodes, outputs, call.left, example)


def _may_be_extent(extent: sizes.Extent) -> bool:
    return sizes.is_open(extent) or extent >= 0


def _refuse(locations: Sequence[Location]) -> None:
    refuse_all([Origin("", listed(sorted(location.name for location in locations))).refusal(UNFIT_STATE)])
