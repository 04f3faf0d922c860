"""The time that each of a model's kernels takes."""

import collections
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm.runtime.vm import VMInstrumentReturnKind

from bridge.runtime import timing
from bridge.runtime.model import CompiledModel
from bridge.targets.launch import Launch

_MIN_RUNS = 5


def profile(model: CompiledModel, values: Sequence[Any], seconds: float = 0.5) -> list[tuple[Launch, float]]:
    """Each launch in order, with its median seconds. Whole runs are timed, so caches are as in real use."""
    runs: list[list[tuple[str, float]]] = []
    finish = tvm.cuda().sync if model.manifest.cuda_arch else lambda: None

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
