"""`bridge.tune`: share the trials among a model's tasks, and check the outcome on the whole model."""

import contextlib
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tvm
from tvm.target import Target

from bridge import pipeline, terminal
from bridge.compiler import check_module
from bridge.linker.toolchain import find_linkers
from bridge.relay_ops.errors import InputError, TargetError
from bridge.relay_ops.ir.state import first_call
from bridge.runtime.pool import Pool
from bridge.targets import host, spec
from bridge.targets.backend import Backend
from bridge.targets.kernel.search_space import summary
from bridge.targets.registry import backend_for
from bridge.targets.tuning.apply import for_targets
from bridge.targets.tuning.records import FAILED
from bridge.targets.tuning.result import Records, TaskResult, TuningResult, records_in
from bridge.targets.tuning.search import is_clearly_ahead, median_ratio
from bridge.targets.tuning.tasks import Task, find_tasks
from bridge.tuning.log import Log
from bridge.tuning.runner import Runner
from bridge.tuning.settings import Settings
from bridge.tuning.task_tuner import TaskTuner
from bridge.tuning.worker import JobError, Worker

_FINAL_LOADS, _FINAL_ROUNDS = 3, 10
_FINAL_SECONDS = 6.0
"""About how long the two whole models are timed."""


def tune(
    mod: tvm.IRModule,
    target: str | Mapping[str, Any] | Target = "llvm",
    *,
    output: str | os.PathLike[str] | None = None,
    tuning_records: Records | None = None,
    trials: int = 1000,
    seconds: float | None = None,
    early_stopping: int | None = None,
    number: int = 10,
    repeat: int = 3,
    timeout: float = 10,
    threads: int | None = None,
    tasks: Collection[int] | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> TuningResult:
    """Search for faster tilings of a model's products, until the trials or the seconds are spent.

    Each record is appended to `output` as it is made. Those already there, or in `tuning_records`, are resumed.
    Give the file or the result to `bridge.compile` as `tuning_records`. docs/tuning.md has the other arguments.
    """
    started = time.monotonic()
    check_module(mod, "tune")
    mod = first_call(mod)
    pool = Pool.named(rpc_tracker, rpc_key)
    settings = Settings(trials, seconds, early_stopping, number, repeat, timeout, threads, pool)
    parsed = spec.parse_target(target)
    backend = tunable_backend(parsed)
    _check_measurable(parsed, pool)
    [earlier] = for_targets(() if tuning_records is None else records_in(tuning_records), [parsed])
    with terminal.progress() as status, contextlib.closing(Worker()) as worker:
        show = progress or status
        show("Finding the layers to tune")
        found, probe = find_tasks(pipeline.plan(mod, backend))
        if unknown := [task for task in tasks or () if task not in range(len(found))]:
            raise InputError(f"There is no task {unknown[0]!r}: the model has {len(found)}, numbered from 0.")
        log = Log(output)
        present = {record.to_line() for record in log.records}
        log.add(*(record for record in earlier if record.to_line() not in present))
        chosen = {number: task for number, task in enumerate(found) if tasks is None or number in tasks}
        if not chosen:
            warnings.warn("there is no dense layer, matmul or convolution to tune", stacklevel=2)
            return TuningResult(tuple(log.records))
        session = _Session(spec.describe(parsed), Runner(mod, backend, settings, worker), log, show)
        try:
            return session.run(chosen, probe, started + (seconds or math.inf))
        except JobError as error:
            raise TargetError(
                f"Tuning stopped, as the whole model {error}. The records so far are kept."
            ) from None


def tunable_backend(target: Target) -> Backend:
    backend = backend_for(target)
    if not backend.is_tunable:
        raise TargetError(
            f'"{spec.describe(target)}" gets the portable lowering, which has nothing to tune. '
            "Tuning needs x86-64 with AVX2 and FMA, AArch64 or CUDA."
        )
    return backend


def _check_measurable(target: Target, pool: Pool | None) -> None:
    """Raise, before anything is compiled, if no machine can link and run the target's kernels."""
    find_linkers(target)
    remedy = "Tune on a machine that has, or measure on one with --rpc-tracker and --rpc-key."
    if pool is not None:
        pool.borrow()
    elif target.kind.name == "cuda" and not tvm.cuda().exist:
        lack = "libcudart.so.13 on its library path" if host.first_card() else "CUDA card or driver"
        raise TargetError(f"Tuning runs the kernels, and this machine has no {lack}. {remedy}")
    elif (architecture := spec.architecture(target.host or target)) != host.architecture():
        raise TargetError(f"Tuning runs the kernels, and this machine has no {architecture} CPU. {remedy}")
    elif missing := set(spec.required_features(target.host or target)) - host.features():
        raise TargetError(
            f"Tuning runs the kernels, and this CPU has no {', '.join(sorted(missing))}. {remedy}"
        )


class _Session:
    def __init__(self, target: str, runner: Runner, log: Log, show: Callable[[str], None]) -> None:
        self.target, self.runner, self.log, self.show = target, runner, log, show
        self.tuners: dict[int, TaskTuner] = {}

    def run(self, tasks: Mapping[int, Task], probe: tvm.IRModule, deadline: float) -> TuningResult:
        first_new, before = len(self.log.records), time.monotonic()
        self.show("Running the model once")
        self.runner.run_probe(probe)
        # The last check builds the model twice, each no slower than the probe with its worker's start.
        spent, left = time.monotonic() - before, deadline - time.monotonic()
        deadline -= min(2 * spent + 1.5 * _FINAL_SECONDS, max(left / 2, 0))
        for number, task in sorted(tasks.items(), key=lambda item: -item[1].multiply_adds):
            if time.monotonic() < deadline:
                self.show(f"Measuring the default of task {number}, {task.layers[0]}")
                try:
                    self.tuners[number] = TaskTuner(task, self.target, self.runner, self.log)
                except JobError as error:
                    warnings.warn(
                        f"{task.layers[0]!r} is not tuned: its default kernel {error}", stacklevel=3
                    )
        self._search(deadline)
        if time.monotonic() >= deadline and not any(tuner.trials for tuner in self.tuners.values()):
            warnings.warn("the time ran out before the first trial; allow more seconds", stacklevel=3)
        untuned_ms, tuned_ms, kept = self._check_whole_model()
        failures = sum(record.outcome == FAILED for record in self.log.records[first_new:])
        results = tuple(_result(number, tuner) for number, tuner in sorted(self.tuners.items()))
        return TuningResult(tuple(self.log.records), results, failures, untuned_ms, tuned_ms, kept)

    def _search(self, deadline: float) -> None:
        trials, tuners = self.runner.settings.trials, self.tuners.values()
        for trial in range(trials):
            remaining = [tuner for tuner in tuners if tuner.is_open]
            if not remaining or time.monotonic() >= deadline:
                return
            tuner = max(remaining, key=lambda tuner: tuner.promise)
            saved = 1 - sum(tuner.seconds for tuner in tuners) / sum(
                tuner.default_seconds for tuner in tuners
            )
            self.show(
                f"Trial {trial + 1} of {trials}, {saved:.1%} of the products' time saved: {tuner.task.layers[0]}"
            )
            tuner.next_trial()

    def _check_whole_model(self) -> tuple[float | None, float | None, bool]:
        """Kernels share caches, so winners on their own need not win together."""
        runner, winners = (
            self.runner,
            [tuner for tuner in self.tuners.values() if tuner.leader is not tuner.default],
        )
        if not winners:
            return None, None, False
        self.show("Checking the tuned model against the untuned one")
        ours = [record for record in self.log.records if record.target == self.target]
        programs = [runner.build_model(runner.mod, records) for records in ([], ours)]
        usual, tuned = runner.measure_models(programs, 1, 1)
        same = all(
            np.array_equal(a, b, equal_nan=True) for a, b in zip(usual.outputs, tuned.outputs, strict=True)
        )
        # A float sum in another order may move codes, and a deep model spreads that.
        if not same and all(tuner.task.op.startswith("qnn.") for tuner in winners):
            for tuner in winners:
                tuner.withdraw("the whole model gave another answer")
            raise JobError(
                "gave another answer when tuned, so the defaults stay. That is a bug in tvm-qnn-bridge"
            )
        turns = 2 * _FINAL_LOADS * _FINAL_ROUNDS
        calls = max(min(int(_FINAL_SECONDS / turns / usual.seconds[0]), 10 * runner.settings.number), 1)
        loads = [runner.measure_models(programs, _FINAL_ROUNDS, calls) for _ in range(_FINAL_LOADS)]
        before, after = (
            [seconds for measurements in loads for seconds in measurements[side].seconds] for side in (0, 1)
        )
        kept = is_clearly_ahead(after, before, margin=0)
        for tuner in () if kept else winners:
            tuner.withdraw("the whole model was not clearly faster")
        untuned_ms = 1000 * statistics.median(before)
        return untuned_ms, untuned_ms * median_ratio(after, before), kept


def _result(number: int, tuner: TaskTuner) -> TaskResult:
    task, winner = tuner.task, tuner.leader.tiling
    tiling = "default" if winner is None else summary(winner)
    times = (1000 * tuner.default_seconds, 1000 * tuner.seconds)
    return TaskResult(number, task.op, tuple(task.layers), tuner.trials, *times, tiling)
