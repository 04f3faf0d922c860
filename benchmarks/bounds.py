"""Benchmarks whose result is a table of ratios, each held to a bound."""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contest import BOUND, WrongAnswerError
from bridge.runtime import timing
from bridge.tables import format_table


class Row(NamedTuple):
    what: str
    ours: str
    other: str
    ratio: float
    bound: float | None = None
    is_floor: bool = False

    @property
    def cells(self) -> list[str]:
        figures = [self.what, self.ours, self.other, f"{self.ratio:.2f}"]
        if self.bound is None:
            return [*figures, "", ""]
        holds = self.ratio >= self.bound if self.is_floor else self.ratio <= self.bound
        return [
            *figures,
            f"{'at least' if self.is_floor else 'at most'} {self.bound:g}",
            "yes" if holds else "NO",
        ]


def check_answer(calls: Sequence[Callable[[], Any]], exact: np.ndarray) -> None:
    """The first call is ours. It must be about as near to the float model's answer as the second."""
    own, other = (np.linalg.norm(np.asarray(call()) - exact) / np.linalg.norm(exact) for call in calls[:2])
    if not own <= BOUND * other:
        raise WrongAnswerError(f"the output is {own:.3g} from float, and the other's is {other:.3g}")


def milliseconds(calls: Sequence[Callable[[], Any]], exact: np.ndarray, seconds: float) -> list[float]:
    check_answer(calls, exact)
    return [each.median_ms for each in timing.interleave(calls, seconds, 0.2)]


def ms(value: float) -> str:
    return f"{value:.2f} ms"


def silence() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def report(parts: Mapping[str, Callable[[float], Iterable[Row]]], name: str, about: str, ours: str) -> int:
    """Run a benchmark's command. Each part takes the seconds to time for. Returns 1 if a bound is missed."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=about)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--seconds", type=float, default=2.0, help="timed seconds for each (default: 2)")
    args = parser.parse_args()
    silence()
    cells = [row.cells for part in args.only for row in parts[part](args.seconds)]
    print(format_table(["", ours, "other", "ratio", "bound", "holds"], cells, (1, 2, 3)))
    return int(any(row[-1] == "NO" for row in cells))
