"""Run the packed check on this machine's card: values, then times, then tilings."""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu import steps
from benchmarks.gpu.cases import WRONG
from bridge.files import replacing

_PARTS: dict[int, list[tuple[str, steps.Step]]] = {
    1: [
        ("workloads", steps.values),
        ("tests", steps.kernel_test),
        *(("workloads", step) for step in (steps.torch_tensors, steps.times, steps.kernels)),
    ],
    2: [("products", steps.tilings)],
}
_LONGEST_STEP = 60
"""In seconds. A kernel that hangs must not cost the visit."""


class _Step(NamedTuple):
    title: str
    function: steps.Step
    path: Path
    case: steps.Case


class _Worker:
    """A fault of the card spoils a process for good, so a new one follows each failure."""

    def __init__(self, prepare: Callable[[], None] | None) -> None:
        self._prepare = prepare
        self._pool: ProcessPoolExecutor | None = None

    def run(self, step: _Step, seconds: float, limit: float) -> steps.Findings:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self._prepare)
        try:
            return self._pool.submit(step.function, step.path, step.case, seconds).result(limit)
        except Exception as error:
            self.close()
            return {"verdict": f"{WRONG}: {type(error).__name__}: {error!s:.1000}"}

    def close(self) -> None:
        for child in multiprocessing.active_children():
            child.kill()
        self._pool = None


def _steps(folder: Path, part: int, words: Sequence[str]) -> Iterator[_Step]:
    cases = json.loads((folder / "cases.json").read_text())
    yield _Step("card", steps.card, folder, {})
    for kind, function in _PARTS[part]:
        for case in cases[kind]:
            title = f"{function.__name__} of {case['name']}"
            if not words or any(word in title for word in words):
                yield _Step(title, function, folder / case["file"], case)


def main(
    folder: Path, arguments: Sequence[str] | None = None, prepare: Callable[[], None] | None = None
) -> int:
    """Each process that uses the card first calls `prepare`."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.check", description=__doc__)
    parser.add_argument("words", nargs="*", help="take only the steps whose titles hold one of these")
    parser.add_argument(
        "--part", type=int, choices=_PARTS, help="1: values and times; 2: tilings (default: both)"
    )
    parser.add_argument("--minutes", type=float, default=4.5, help="the limit of each part (default: 4.5)")
    parser.add_argument("--seconds", type=float, default=1, help="for each timing (default: 1)")
    parser.add_argument("-o", "--output", type=Path, default=Path("result.json"))
    options = parser.parse_args(arguments)
    worker, result = _Worker(prepare), dict[str, Any]()
    try:
        for part in [options.part] if options.part else _PARTS:
            deadline = time.monotonic() + 60 * options.minutes
            for step in _steps(folder, part, options.words):
                if (left := deadline - time.monotonic()) > 0:
                    found = worker.run(step, options.seconds, min(left, _LONGEST_STEP))
                else:
                    found = {"verdict": f"{WRONG}: the time ran out before it"}
                result[step.title] = found
                print(f"{step.title}: {found['verdict']}", flush=True)
                with replacing(options.output) as file:
                    file.write(json.dumps(result).encode())
                if result["card"]["verdict"].startswith(WRONG):
                    return 1
    finally:
        worker.close()
    failed = [title for title, found in result.items() if found["verdict"].startswith(WRONG)]
    print(
        f"{len(failed)} of {len(result)} steps failed. All is in {options.output}.", *failed[:20], sep="\n  "
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(Path("cases")))
