"""Time Python calls, fairly when there are several."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bridge.relay_ops.dtypes import is_float, numpy_dtype
from bridge.relay_ops.errors import InputError
from bridge.runtime.formats.manifest import TensorSpec

_FEWEST_ROUNDS = 5
_SHORTEST_TURN = 0.05
"""Seconds. A shared machine's speed changes within seconds, so turns must be far shorter than that."""
_MIN_CALLS_A_ROUND = 2


@dataclass(frozen=True)
class Timing:
    """The time of a call, in milliseconds."""

    calls: int
    mean_ms: float
    median_ms: float
    p90_ms: float
    p99_ms: float
    min_ms: float
    max_ms: float
    std_ms: float
    calls_per_second: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "calls_per_second", 1000 / self.mean_ms)

    @staticmethod
    def of(seconds: Sequence[float]) -> "Timing":
        ms = np.array(seconds) * 1000
        figures = (ms.mean(), *np.percentile(ms, [50, 90, 99]), ms.min(), ms.max(), ms.std())
        return Timing(len(ms), *map(float, figures))

    def __str__(self) -> str:
        return (
            f"median {self.median_ms:.4g} ms, p90 {self.p90_ms:.4g} ms, p99 {self.p99_ms:.4g} ms, "
            f"{self.calls_per_second:,.1f} calls/s over {self.calls:,} calls"
        )


def sample(call: Callable[[], object], seconds: float, at_least: int = 1) -> list[float]:
    """The duration of each of as many calls as fit in `seconds`."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        durations.append(end - start)
        if end >= deadline and len(durations) >= at_least:
            return durations


def interleave(calls: Sequence[Callable[[], object]], seconds: float, warmup: float) -> list[Timing]:
    """Time each call for `seconds` in all. They take turns, so that drift touches all alike."""
    if not (0 < seconds < math.inf and 0 <= warmup < math.inf):
        raise InputError(
            f"Cannot time for {seconds} seconds after a warm-up of {warmup}: give positive times."
        )
    turn = max(_SHORTEST_TURN, *(min(sample(call, warmup, at_least=2)) for call in calls))
    rounds = max(round(seconds / turn), _FEWEST_ROUNDS)
    durations: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, found in zip(calls, durations, strict=True):
            if len(calls) > 1:
                wait_for_idle_threads()
                sample(call, warmup / rounds)
            found += sample(call, seconds / rounds, _MIN_CALLS_A_ROUND)
    return [Timing.of(seconds) for seconds in durations]


def wait_for_idle_threads(patience: float = 2.0) -> None:
    """Wait until this process's workers stop spinning, so that they take no core from the next runtime."""
    nap, deadline = 0.02, time.perf_counter() + patience
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 20:
            return


def filled(spec: TensorSpec, mode: str) -> np.ndarray:
    """An input of "zeros", "ones" or "random" data."""
    dtype = numpy_dtype(spec.dtype)
    if mode != "random":
        return np.full(spec.shape, mode == "ones", dtype)
    random = np.random.default_rng([0, *spec.name.encode(errors="replace")])
    if is_float(dtype):
        return np.asarray(random.uniform(-1, 1, spec.shape), dtype)
    # Integers may be indices or masks, for which only 0 and 1 are sure to be valid.
    return np.asarray(random.integers(0, 2, spec.shape), dtype)
