"""Compile with the tilings that records chose."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm
from tvm.target import Target

from bridge.targets import spec
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.writer import Kernel
from bridge.targets.launch import Build
from bridge.targets.passes.generate_code import build, build_with
from bridge.targets.tuning.records import Record, key, standing
from bridge.targets.tuning.space import Shape, Space, Tiling, key_of, space_for, summary


@dataclass
class Coverage:
    """Counts of layers."""

    tunable: int = 0
    covered: int = 0
    changed: int = 0

    def __str__(self) -> str:
        return (
            f"Tuning records cover {self.covered} of {self.tunable} tunable layers; "
            f"{self.changed} of them get a tiling other than the default."
        )


def for_target(records: Sequence[Record], target: Target) -> list[Record]:
    """One file may serve several targets, so the others' records deserve a warning only if ours has none."""
    name = spec.describe(target)
    ours = [each for each in records if each.target == name]
    if records and not ours:
        warnings.warn(
            f"the tuning records are for another target, {records[-1].target!r:.300}, and not for {name!r}; "
            "they are ignored. Give that target, or tune for this one",
            stacklevel=2,
        )
    return ours


def checked_tiling(space: Space, shape: Shape, record: Record) -> Tiling | None:
    """None, after a warning, if the record's tiling is unfit for the shape."""
    try:
        return space.default(shape) if record.tiling is None else space.tiling_from(shape, record.tiling)
    except ValueError as error:
        warnings.warn(
            f"the tuning record for {record.op} ({summary(shape)}) is ignored: {error}. Tune the model again",
            stacklevel=2,
        )
        return None


def build_tuned(
    mod: tvm.IRModule,
    target: Target,
    records: Sequence[Record],
    progress: Callable[[str], None] = lambda step: None,
) -> tuple[Build, Coverage]:
    chosen, space, coverage = standing(for_target(records, target)), space_for(target), Coverage()
    if space is None:
        return build(mod, target, progress=progress), coverage

    def choose(group: Group, shape: Shape) -> Tiling:
        assert group.anchor is not None
        record, default = chosen.get(key(group.anchor.op, key_of(shape))), space.default(shape)
        tiling = record and checked_tiling(space, shape, record)
        coverage.tunable += 1
        coverage.covered += tiling is not None
        coverage.changed += tiling not in (None, default)
        return tiling or default

    return build_with(mod, ByGroup(space, choose), target, progress), coverage


class ByGroup:
    """The space's backend, with a hook that also learns which kernel it is choosing for."""

    def __init__(self, space: Space, choose: Callable[[Group, Shape], Tiling]) -> None:
        self._backend = backend = space.backend(lambda shape: choose(self._group, shape))
        self.target, self.schedule = backend.target, backend.schedule
        self.anchors, self.computes, self.reads = backend.anchors, backend.computes, backend.reads

    def kernel(self, group: Group) -> Kernel:
        self._group = group
        return self._backend.kernel(group)
