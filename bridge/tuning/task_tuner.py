"""One task's tilings, against its default and each other."""

import contextlib
import statistics
from collections.abc import Sequence

from bridge.targets.tuning.apply import checked_tiling
from bridge.targets.tuning.records import CHOSEN, FAILED, PASSED_OVER, Record, standing
from bridge.targets.tuning.search import MARGIN, Search, is_clearly_ahead, median_ratio
from bridge.targets.tuning.space import Tiling, key_of
from bridge.targets.tuning.tasks import Task
from bridge.tuning.log import Log
from bridge.tuning.runner import Entrant, Lab
from bridge.tuning.worker import JobError

_LOADS, _ROUNDS = 3, 3
"""Of a rematch. Each load puts the programs in other memory, which by itself moves their times."""


class Contest:
    def __init__(self, task: Task, target: str, lab: Lab, log: Log) -> None:
        """Measures the default. Raises JobError if that cannot be done."""
        self.task, self.target, self.lab, self.log = task, target, lab, log
        self.space = space = lab.space
        self.search, self.trials = Search(space.candidates(task.shape)), 0
        self.default = self.leader = lab.build(task, space.default(task.shape), None)
        self.default_seconds = statistics.median(lab.race(task, [self.default], lab.settings.repeat)[0])
        self._former_winners: list[Tiling] = []
        self._resume([each for each in log.records if (each.target, each.key) == (target, task.key)])

    @property
    def seconds(self) -> float:
        return self.default_seconds * self.search.ratio

    @property
    def is_open(self) -> bool:
        patience = self.lab.settings.early_stopping
        return not self.search.is_exhausted and (patience is None or self.search.since_gain < patience)

    @property
    def promise(self) -> float:
        """The time at stake, less the longer the search has gone without a gain."""
        return self.seconds / (4 + self.search.since_gain)

    def next_trial(self) -> None:
        self.trials += 1
        self.search.since_gain += 1
        self._try(self._former_winners.pop() if self._former_winners else self.search.propose())

    def withdraw(self, note: str = "") -> None:
        """Go back to the default."""
        self.leader = self.default
        self.search.adopt(self.default.tiling, 1.0)
        self._record(None, CHOSEN, 1.0, note)

    def _try(self, tiling: Tiling) -> None:
        lab = self.lab
        try:
            entrant = lab.build(self.task, tiling, lab.settings.timeout)
            usual, times = lab.race(self.task, [self.default, entrant], lab.settings.repeat)
            ratio, wins = median_ratio(times, usual), False
            if ratio < self.search.ratio * (1 - MARGIN):
                ratio, wins = self._rematch(entrant)
        except JobError as error:
            self.search.observe(tiling, None)
            self._record(tiling, FAILED, None, str(error))
            return
        if wins:
            self.leader = entrant
            self.search.adopt(tiling, ratio)
        else:
            self.search.observe(tiling, ratio)
        self._record(tiling, CHOSEN if wins else PASSED_OVER, ratio)

    def _rematch(self, entrant: Entrant) -> tuple[float, bool]:
        """The luckiest of many trials looks better than it is, so only these new measurements count."""
        rivals = [self.default] if self.leader is self.default else [self.default, self.leader]
        seconds: list[list[float]] = [[] for _ in range(len(rivals) + 1)]
        for _ in range(_LOADS):
            for known, new in zip(
                seconds, self.lab.race(self.task, [*rivals, entrant], _ROUNDS), strict=True
            ):
                known += new
            if median_ratio(seconds[-1], seconds[-2]) >= 1:
                break
        usual, times = seconds[0], seconds[-1]
        wins = is_clearly_ahead(times, usual) and is_clearly_ahead(times, seconds[-2], MARGIN / 2)
        return median_ratio(times, usual), wins

    def _resume(self, earlier: Sequence[Record]) -> None:
        """Earlier losers are not tried again. The standing winner has to win again, and former ones may."""
        offered = {tuple(vars(each).items()): each for each in self.space.candidates(self.task.shape)}
        known: dict[Tiling, Record] = {}
        for record in earlier:
            with contextlib.suppress(TypeError):  # An edited record may hold lists.
                known[offered.get(tuple((record.tiling or {}).items()))] = record
        known.pop(None, None)
        last = standing(earlier).get(self.task.key)
        winner = last and checked_tiling(self.space, self.task.shape, last)
        for tiling, record in known.items():
            if record.outcome == CHOSEN and tiling not in (winner, self.default.tiling):
                self._former_winners.append(tiling)
            elif record.outcome == PASSED_OVER and record.threads == self.lab.threads:
                self.search.observe(tiling, record.ratio)
        if winner not in (None, self.default.tiling):
            self._try(winner)
        if self.leader is self.default and (last is None or last.tiling is not None):
            self.withdraw()

    def _record(self, tiling: Tiling | None, outcome: str, ratio: float | None, note: str = "") -> None:
        fields, rounded = tiling and dict(vars(tiling)), ratio and max(round(ratio, 4), 1e-4)
        task = self.task
        self.log.add(
            Record(self.target, task.op, key_of(task.shape), fields, outcome, self.lab.threads, rounded, note)
        )
