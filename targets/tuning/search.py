"""Which tiling to try next, and when a measurement counts as a win."""

import math
import statistics
from collections.abc import Hashable, Sequence

from bridge.targets.kernel.search_space import AnyTiling

MARGIN = 0.02
"""The share of the time that a tiling must save. Less is not told from where memory happened to land."""
_SETBACK = 0.05
"""A value that has been this much slower waits as long as a tiling with one more change."""
_FAILED = 10.0
"""The ratio that a variant is taken to have if its first tiling fails."""


class Search:
    """Tries each variant's default, and then climbs from the best tilings through their neighbours."""

    def __init__(self, candidates: Sequence[AnyTiling]) -> None:
        self.best = candidates[0]
        self.ratio = 1.0
        """The best one's time over the default's."""
        self.since_gain = 0
        variants: dict[Hashable, list[AnyTiling]] = {}
        for tiling in candidates:
            variants.setdefault(tiling.variant, []).append(tiling)
        self._untried = {
            tiling: at / len(alike) for alike in variants.values() for at, tiling in enumerate(alike)
        }
        self._leaders: dict[Hashable, tuple[AnyTiling, float]] = {}
        """The best of each variant that has been tried, with its ratio."""
        self._least: dict[tuple[Hashable, str, object], float] = {}
        """By variant, field and value: the least ratio that the value has had a part in."""
        self.observe(self.best, 1.0)

    @property
    def is_exhausted(self) -> bool:
        return not self._untried

    def observe(self, tiling: AnyTiling, ratio: float | None) -> None:
        """`ratio` is None for a tiling that failed."""
        self._untried.pop(tiling, None)
        variant, seen = tiling.variant, ratio or _FAILED
        if variant not in self._leaders or (
            variant != self.best.variant and seen < self._leaders[variant][1]
        ):
            self._leaders[variant] = tiling, seen
        for choice in vars(tiling).items() if ratio else ():
            self._least[variant, *choice] = min(self._least.get((variant, *choice), math.inf), seen)

    def adopt(self, tiling: AnyTiling, ratio: float) -> None:
        self.observe(tiling, ratio)
        self.best, self.ratio, self.since_gain = tiling, ratio, 0
        self._leaders[tiling.variant] = tiling, ratio

    def propose(self) -> AnyTiling:
        def cost(tiling: AnyTiling) -> float:
            if tiling.variant not in self._leaders:
                return -math.inf
            leader, ratio = self._leaders[tiling.variant]
            changes = vars(tiling).items() - vars(leader).items()
            setbacks = math.log(ratio / self.ratio)
            setbacks += sum(
                math.log(self._least.get((tiling.variant, *change), ratio) / ratio) for change in changes
            )
            return len(changes) + setbacks / _SETBACK + 2 * self._untried[tiling]

        return min(self._untried, key=cost)


def median_ratio(times: Sequence[float], rival: Sequence[float]) -> float:
    """The median of our time over the rival's, for rounds in which the two took turns."""
    return statistics.median(ours / theirs for ours, theirs in zip(times, rival, strict=True))


def is_clearly_ahead(times: Sequence[float], rival: Sequence[float], margin: float = MARGIN) -> bool:
    """Ahead by the margin, and in so many rounds that an equal would do it less than one time in twenty."""
    rounds, wins = len(times), sum(ours < theirs for ours, theirs in zip(times, rival, strict=True))
    chance = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
    return chance < 0.05 and median_ratio(times, rival) < 1 - margin
