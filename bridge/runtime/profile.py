"""The time that each of a model's kernels takes."""

import collections
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.runtime import timing
from bridge.runtime.model import CompiledModel
from bridge.runtime.native import NativeEngine
from bridge.targets.launch import Launch

_MIN_RUNS = 5


def profile(model: CompiledModel, values: Sequence[Any], seconds: float = 0.5) -> list[tuple[Launch, float]]:
    """Each launch in order, with its median seconds. Whole runs are timed, so caches are as in real use."""
    engine = model._load()
    finish = (lambda: None) if isinstance(engine, NativeEngine) else engine.finish
    if engine.library is None:
        return _profile_format_1(model, values, seconds, finish)
    marks: list[float] = []
    clock = engine.library.clock

    def mark(*_: object) -> None:
        finish()
        marks.append(clock())

    with engine.library.observed(mark):
        timing.sample(model._first_call(values), seconds, _MIN_RUNS)
    launches = [launch for launch in model.manifest.launches if not launch.phase]
    durations = np.diff(np.reshape(marks, (-1, len(launches) + 1))[1:])
    return list(zip(launches, np.median(durations, 0).tolist(), strict=True))


def _profile_format_1(
    model: CompiledModel, values: Sequence[Any], seconds: float, finish: Callable[[], None]
) -> list[tuple[Launch, float]]:
    """There, the virtual machine makes each launch."""
    from tvm.runtime.vm import VMInstrumentReturnKind

    runs: list[list[tuple[str, float]]] = []

    def instrument(function: Callable[..., Any], symbol: str, before: bool, _result: Any, *args: Any) -> int:
        if not before or symbol.startswith("vm.builtin."):
            return int(VMInstrumentReturnKind.NO_OP)
        # Calling the kernel from here keeps the cost of the hook itself out of its time.
        start = time.perf_counter()
        function(*args)
        finish()
        runs[-1].append((symbol, time.perf_counter() - start))
        return int(VMInstrumentReturnKind.SKIP_RUN)

    machine = model.new_machine()
    machine.set_instrument(instrument)
    main = machine["main"]

    def run() -> None:
        runs.append([])
        model.run_flat(values, main)

    timing.sample(run, seconds, _MIN_RUNS)
    pending = collections.defaultdict(list)
    for launch in reversed(model.manifest.launches):
        pending[launch.symbol].append(launch)
    found = []
    for calls in zip(*runs[1:], strict=True):
        symbol = calls[0][0]
        launch = pending[symbol].pop() if pending[symbol] else Launch(symbol, (), (), symbol)
        found.append((launch, statistics.median(duration for _, duration in calls)))
    return found
