"""Compile with the tilings that records chose."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from typing import Any

from tvm.target import Target

from bridge.relay_ops.sizes import Size
from bridge.targets import spec
from bridge.targets.kernel.search_space import AnyTiling, SearchSpace, summary
from bridge.targets.tuning.records import Record, key, standing


def for_targets(records: Sequence[Record], targets: Sequence[Target]) -> list[list[Record]]:
    """One file may serve several targets, so the others' records deserve a warning only if ours have none."""
    names = list(map(spec.describe, targets))
    ours = [[record for record in records if record.target == name] for name in names]
    if records and not any(ours):
        warnings.warn(
            f"the tuning records are for another target, {records[-1].target!r:.300}, and not for "
            f"{' or '.join(map(repr, names))}; they are ignored. Give that target, or tune for this one",
            stacklevel=2,
        )
    return ours


def shape_key(space: SearchSpace[Any]) -> dict[str, Any]:
    """A record's `shape`, as JSON would give it back. An open extent is its formula."""

    def plain(value: Any) -> Any:
        if isinstance(value, Size):
            return str(value)
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    return json.loads(json.dumps(space.problem, default=plain))


class RecordedTilings:
    """Chooses each layer's tiling from one target's records, and counts the layers as it goes."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._standing = standing(records)
        self._tunable = self._covered = self._changed = 0

    def __call__(self, space: SearchSpace[Any]) -> AnyTiling:
        record = self.record_for(space)
        tiling = checked_tiling(space, record) if record else None
        self._tunable += 1
        self._covered += tiling is not None
        self._changed += tiling not in (None, space.default)
        return tiling or space.default

    def record_for(self, space: SearchSpace[Any]) -> Record | None:
        """The choice in force. One of format 1 counts only if there is no newer one, and gains its variant."""
        if record := self._standing.get(key(space.op, shape_key(space))):
            return record
        for shape, variant in space.format_1_shapes():
            if record := self._standing.get(key(space.op, shape, 1)):
                return (
                    record
                    if record.tiling is None
                    else dataclasses.replace(record, tiling=record.tiling | variant)
                )
        return None

    @property
    def coverage(self) -> str:
        return (
            f"Tuning records cover {self._covered} of {self._tunable} tunable layers; "
            f"{self._changed} of them get a tiling other than the default."
        )


def checked_tiling(space: SearchSpace[Any], record: Record) -> AnyTiling | None:
    """None, after a warning, if the record's tiling is unfit for the layer."""
    try:
        return space.default if record.tiling is None else space.tiling_from(record.tiling)
    except ValueError as error:
        warnings.warn(
            f"the tuning record for {record.op} ({summary(space.problem)}) is ignored: {error}. Tune the model again",
            stacklevel=2,
        )
        return None
