"""Record one call of a model that keeps state: from what an earlier call left, to what this one leaves."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from bridge.frontend.pytorch import decoys
from bridge.frontend.pytorch.open_tensors import SYMBOLIC_NUMBERS
from bridge.frontend.pytorch.recording import Outputs, Recording
from bridge.frontend.pytorch.refusals import WRITES_SHARED_STATE, Origin
from bridge.frontend.pytorch.sealed import Sealed
from bridge.frontend.pytorch.slots import Kept, Slot, is_count, is_tensor
from bridge.frontend.pytorch.snapshot import Location, Path, Snapshot, replace_all
from bridge.frontend.pytorch.state import seal
from bridge.frontend.pytorch.values import Value


@dataclass(eq=False)
class Left:
    """The model and its arguments after a call."""

    snapshot: Snapshot
    kept: dict[Path, Kept]
    constants: list[torch.Tensor]
    """The tensors that were no handles, though a later call may write a value to one."""
    returned: set[int]
    unsteady: list[Location] = field(default_factory=list)
    """The Python values that differed when the call was repeated."""

    @staticmethod
    def after(recording: Recording, paths: Collection[Path] = (), *, copies: bool = True) -> Left:
        """What depends on the call is kept, and whatever is at `paths`."""
        tape, snapshot = recording.tape, recording.snapshot(copies=copies)
        kept, constants, keys = {}, [], {path[-1] for path in paths}
        for location in snapshot.find(lambda held: is_tensor(held) or is_count(held)):
            held = location.value
            varies = isinstance(held, torch.SymInt) or (is_tensor(held) and tape.memory.is_traced(held))
            is_kept = varies or ((location.held.number, location.key) in keys and location.path in paths)
            if is_kept and location.path not in recording.input_paths:
                kept[location.path] = Kept.at(location, tape)
            if not varies and is_tensor(held):
                constants.append(held)
        return Left(snapshot, kept, constants, set(recording.returned))

    def changes(self, later: Left) -> tuple[list[tuple[Location, Location]], list[Location]]:
        """The tensors and counts that a slot could hold, each here and later; and all other changes."""
        memory = later.kept

        def is_alike(old: Any, new: Any) -> bool:
            are_tensors = is_tensor(old) and is_tensor(new)
            return are_tensors or (is_count(old) and is_count(new)) or isinstance(new, Sealed)

        pairs = [
            (old, new)
            for old, new in self.snapshot.pairs(later.snapshot, is_alike)
            if not isinstance(new.value, Sealed)
            and (not self.snapshot.is_unchanged(old.value, new.value) or (memory and new.path in memory))
        ]
        return pairs, list(self.snapshot.changes(later.snapshot, is_alike))


class StatefulCall:
    """A call that `repetition` can make again and again. The state that it leaves counts among its outputs."""

    def __init__(
        self,
        recording: Recording,
        entry: Left | None,
        slots: Sequence[Slot] = (),
        inputs: Sequence[Value] = (),
        locations: Mapping[Path, Location] | None = None,
    ) -> None:
        """With no `entry`, it is the first call. `inputs` are the values of the `slots`, which go to `locations`."""
        self.recording, self.entry, self.slots, self.inputs = recording, entry, slots, inputs
        self.tape, self.random, self._locations = recording.tape, recording.random, locations or {}
        self.leaving: set[Path] = set()
        """The paths whose tensors and counts are kept even if they are constant."""
        self.sealed: list[Location] = []
        self.shared: set[Path] = set()
        """The paths of tensors that were views of one memory. Their slots are not, so none may be written."""
        self.left: Left | None = None
        """After the call that the others are compared with."""

    def rewind(self) -> None:
        if self.entry is None:
            self.recording.rewind()
        else:
            self.entry.snapshot.restore()
            self.recording.returned = self.entry.returned
            for tensor in self.entry.constants:
                self.tape.memory.release(tensor)

    def call(self, decoy: int) -> Outputs:
        self.rewind()
        stand_ins: list[Any] = []

        def install() -> None:
            stand_ins.extend(
                slot.stand_in(value, self.tape) for slot, value in zip(self.slots, self.inputs, strict=True)
            )
            for handle in stand_ins:
                if is_tensor(handle) and handle.numel():
                    decoys.fill(self.tape, handle, decoy)
            replace_all(
                (self._locations[path], handle)
                for slot, handle in zip(self.slots, stand_ins, strict=True)
                for path in slot.paths
            )
            numbers.extend(self.tape.value(x).number if is_tensor(x) else None for x in stand_ins)
            leftovers = self.entry.snapshot.find(_is_other_symbol) if self.entry else []
            for location in (*leftovers, *self.sealed):
                seal(location, self.tape)

        numbers: list[int | None] = []
        outputs = self.recording.call(decoy, install)
        for slot, handle, number in zip(self.slots, stand_ins, numbers, strict=True):
            if self.shared.intersection(slot.paths) and self.tape.value(handle).number != number:
                self.tape.refuse(WRITES_SHARED_STATE, Origin("", slot.name))
        left = Left.after(self.recording, self.leaving, copies=self.left is None)
        if self.left is None:
            self.left = left
        else:
            pairs, others = self.left.changes(left)
            known = {*left.kept, *self.recording.input_paths}
            self.left.unsteady += [new for _, new in pairs if new.path not in known] + others
        return self.with_state(outputs, left)

    def with_state(self, outputs: Outputs, left: Left) -> Outputs:
        state = [kept for path, kept in left.kept.items() if not self.is_sealed(path)]
        values = [
            kept.source if isinstance(kept.source, Value) else self.tape.value(kept.source) for kept in state
        ]
        return Outputs(
            [*outputs.values, *values], (outputs.structure, [kept.location.path for kept in state])
        )

    def is_sealed(self, path: Path) -> bool:
        return any(is_within(path, location.path) for location in self.sealed)


def is_within(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer


def _is_other_symbol(held: Any) -> bool:
    """A float or a truth that was computed from an earlier call's sizes."""
    return isinstance(held, SYMBOLIC_NUMBERS) and not is_count(held)
