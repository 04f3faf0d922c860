"""One task's tilings, against its default and each other."""

import json
import statistics
from collections.abc import Sequence

from bridge.targets.kernel.search_space import AnyTiling
from bridge.targets.tuning.apply import RecordedTilings, checked_tiling, shape_key
from bridge.targets.tuning.records import CHOSEN, FAILED, PASSED_OVER, Record
from bridge.targets.tuning.search import MARGIN, Search, is_clearly_ahead, median_ratio
from bridge.targets.tuning.tasks import Task
from bridge.tuning.log import Log
from bridge.tuning.runner import Candidate, Runner
from bridge.tuning.worker import JobError

_LOADS, _ROUNDS = 3, 3
"""Of a confirmation. Each load puts the programs in other memory, which by itself moves their times."""


class TaskTuner:
    def __init__(self, task: Task, target: str, runner: Runner, log: Log) -> None:
        """Measures the default. Raises JobError if that cannot be done."""
        self.task, self.target, self.runner, self.log = task, target, runner, log
        self.candidates = task.candidates()
        self.search, self.trials = Search(self.candidates), 0
        self.default = self.leader = runner.build(task, None, None)
        self.default_seconds = statistics.median(
            runner.measure(task, [self.default], runner.settings.repeat)[0]
        )
        self._former_winners: list[AnyTiling] = []
        self._resume([record for record in log.records if record.target == target])

    @property
    def seconds(self) -> float:
        return self.default_seconds * self.search.ratio

    @property
    def is_open(self) -> bool:
        patience = self.runner.settings.early_stopping
        return not self.search.is_exhausted and (patience is None or self.search.since_gain < patience)

    @property
    def promise(self) -> float:
        """The task's priority: its time, discounted by the trials since its last gain."""
        return self.seconds / (4 + self.search.since_gain)

    def next_trial(self) -> None:
        self.trials += 1
        self.search.since_gain += 1
        self._try(self._former_winners.pop() if self._former_winners else self.search.propose())

    def withdraw(self, note: str = "") -> None:
        """Go back to the default."""
        self.leader = self.default
        self.search.adopt(self.task.space.default, 1.0)
        self._record(None, CHOSEN, 1.0, note)

    def _try(self, tiling: AnyTiling) -> None:
        runner = self.runner
        try:
            candidate = runner.build(self.task, tiling, runner.settings.timeout)
            usual, times = runner.measure(self.task, [self.default, candidate], runner.settings.repeat)
            ratio, wins = median_ratio(times, usual), False
            if ratio < self.search.ratio * (1 - MARGIN):
                ratio, wins = self._confirm(candidate)
        except JobError as error:
            self.search.observe(tiling, None)
            self._record(tiling, FAILED, None, str(error))
            return
        if wins:
            self.leader = candidate
            self.search.adopt(tiling, ratio)
        else:
            self.search.observe(tiling, ratio)
        self._record(tiling, CHOSEN if wins else PASSED_OVER, ratio)

    def _confirm(self, candidate: Candidate) -> tuple[float, bool]:
        """The luckiest of many trials looks better than it is, so only these new measurements count."""
        rivals = [self.default] if self.leader is self.default else [self.default, self.leader]
        seconds: list[list[float]] = [[] for _ in range(len(rivals) + 1)]
        for _ in range(_LOADS):
            for known, new in zip(
                seconds, self.runner.measure(self.task, [*rivals, candidate], _ROUNDS), strict=True
            ):
                known += new
            if median_ratio(seconds[-1], seconds[-2]) >= 1:
                break
        usual, times = seconds[0], seconds[-1]
        wins = is_clearly_ahead(times, usual) and is_clearly_ahead(times, seconds[-2], MARGIN / 2)
        return median_ratio(times, usual), wins

    def _resume(self, earlier: Sequence[Record]) -> None:
        """Earlier losers are not tried again. The standing winner has to win again, and former ones may."""
        task, offered = (
            self.task,
            {json.dumps(vars(tiling), sort_keys=True): tiling for tiling in self.candidates},
        )
        known = {
            offered.get(json.dumps(record.tiling, sort_keys=True)): record
            for record in earlier
            if record.key == task.key
        }
        last = RecordedTilings(earlier).record_for(task.space)
        winner = checked_tiling(task.space, last) if last else None
        for tiling, record in known.items():
            if tiling is None:
                continue
            if record.outcome == CHOSEN and tiling not in (winner, task.space.default):
                self._former_winners.append(tiling)
            elif record.outcome == PASSED_OVER and record.threads == self.runner.threads:
                self.search.observe(tiling, record.ratio)
        if winner is not None and winner != task.space.default and task.admits(winner):
            self._try(winner)
        if self.leader is self.default and (last is None or last.tiling is not None):
            self.withdraw()

    def _record(self, tiling: AnyTiling | None, outcome: str, ratio: float | None, note: str = "") -> None:
        fields, rounded = dict(vars(tiling)) if tiling else None, ratio and max(round(ratio, 4), 1e-4)
        task = self.task
        self.log.add(
            Record(
                self.target,
                task.op,
                shape_key(task.space),
                fields,
                outcome,
                self.runner.threads,
                rounded,
                note,
            )
        )
