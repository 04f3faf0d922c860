"""Which tiling to try next, and when a measurement counts as a win."""

import math
import statistics
from collections.abc import Sequence

from bridge.targets.tuning.space import Tiling

MARGIN = 0.02
"""The share of the time that a tiling must save. Less is not told from where memory happened to land."""
_SETBACK = 0.05
"""A value that has been this much slower waits as long as a tiling with one more change."""


class Search:
    """Climbs from the best tiling so far through its neighbours, and avoids values that have been slow."""

    def __init__(self, candidates: Sequence[Tiling]) -> None:
        self.best: Tiling = candidates[0]
        self.ratio = 1.0
        """The best one's time over the default's."""
        self.since_gain = 0
        self._untried = {each: rank / len(candidates) for rank, each in enumerate(candidates)}
        self._records: dict[tuple[str, object], float] = {}
        """The least ratio that each value of each field has had a part in."""
        self.observe(self.best, 1.0)

    @property
    def is_exhausted(self) -> bool:
        return not self._untried

    def observe(self, tiling: Tiling, ratio: float | None) -> None:
        """`ratio` is None for a tiling that failed."""
        self._untried.pop(tiling, None)
        for choice in vars(tiling).items() if ratio else ():
            self._records[choice] = min(self._records.get(choice, math.inf), ratio or math.inf)

    def adopt(self, tiling: Tiling, ratio: float) -> None:
        self.observe(tiling, ratio)
        self.best, self.ratio, self.since_gain = tiling, ratio, 0

    def propose(self) -> Tiling:
        def cost(tiling: Tiling) -> float:
            changes = vars(tiling).items() - vars(self.best).items()
            setbacks = sum(math.log(self._records.get(each, self.ratio) / self.ratio) for each in changes)
            return len(changes) + setbacks / _SETBACK + 2 * self._untried[tiling]

        return min(self._untried, key=cost)


def median_ratio(times: Sequence[float], rival: Sequence[float]) -> float:
    """Of rounds in which the two took turns."""
    return statistics.median(ours / theirs for ours, theirs in zip(times, rival, strict=True))


def is_clearly_ahead(times: Sequence[float], rival: Sequence[float], margin: float = MARGIN) -> bool:
    """Ahead by the margin, and in so many rounds that an equal would do it less than one time in twenty."""
    rounds, wins = len(times), sum(ours < theirs for ours, theirs in zip(times, rival, strict=True))
    chance = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
    return chance < 0.05 and median_ratio(times, rival) < 1 - margin
