"""What a tuning run found."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from bridge.relay_ops.errors import InputError
from bridge.tables import format_table
from bridge.targets.tuning import records
from bridge.targets.tuning.records import Record


@dataclass(frozen=True)
class TaskResult:
    number: int
    op: str
    layers: tuple[str, ...]
    trials: int
    default_ms: float
    """Of all its layers together."""
    tuned_ms: float
    tiling: str


@dataclass(frozen=True)
class TuningResult:
    """`bridge.compile` takes it as `tuning_records`."""

    records: tuple[Record, ...] = field(repr=False)
    tasks: tuple[TaskResult, ...] = ()
    failures: int = 0
    untuned_ms: float | None = None
    """The whole model, if any tiling won."""
    tuned_ms: float | None = None
    kept: bool = False
    """Whether the whole model was faster with the winners, so that they stay in force."""

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self.tasks)

    def __str__(self) -> str:
        header = ["task", "op", "first layer", "layers", "trials", "default (ms)", "tuned (ms)", "tiling"]
        rows = [
            [
                *map(str, (task.number, task.op, task.layers[0], len(task.layers), task.trials)),
                *(f"{ms:.4f}" for ms in (task.default_ms, task.tuned_ms)),
                task.tiling,
            ]
            for task in self.tasks
        ]
        if self.untuned_ms is None or self.tuned_ms is None:
            verdict = "No tiling was clearly ahead of its default."
        else:
            verdict = (
                f"The whole model takes {self.untuned_ms:.4g} ms untuned and {self.tuned_ms:.4g} ms tuned"
            )
            gain = self.untuned_ms / self.tuned_ms
            verdict += (
                f": {gain:.3f} times as fast." if self.kept else ". That is no clear gain: the defaults stay."
            )
        table = format_table(header, rows, (0, 3, 4, 5, 6)) + "\n" if rows else ""
        return f"{table}{self.trials} trials, {self.failures} failed. {verdict}"


Records = str | os.PathLike[str] | TuningResult


def records_in(source: Records) -> Sequence[Record]:
    if isinstance(source, TuningResult):
        return source.records
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"tuning_records takes a path or the result of bridge.tune, not this {type(source).__name__}."
        )
    return records.read(source)
