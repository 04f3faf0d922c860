"""Build kernels and models in the worker, check their answers, and time them against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm
from tvm.target import Target

from bridge.relay_ops.errors import TargetError
from bridge.relay_ops.ir import interpreter as reference
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.runtime.formats.manifest import TensorSpec
from bridge.runtime.timing import filled
from bridge.targets.tuning.bench import weight_size, write_bench
from bridge.targets.tuning.records import Record
from bridge.targets.tuning.space import Space, Tiling
from bridge.targets.tuning.tasks import Cut, Task
from bridge.tuning import jobs
from bridge.tuning.jobs import Lap, Program
from bridge.tuning.settings import Settings
from bridge.tuning.worker import JobError, Worker

_SLOWEST = 4
"""A measurement may take this many times as long as the default's would, on top of the time-out."""


@dataclass
class Entrant:
    """One tiling of a task: a program for each of its cuts."""

    tiling: Tiling
    programs: list[Program]
    call_seconds: float | None = field(default=None, init=False)
    """One call of all the programs, once that has been measured."""


class Lab:
    def __init__(
        self, mod: tvm.IRModule, target: Target, space: Space, settings: Settings, worker: Worker
    ) -> None:
        self.mod, self.target, self.settings, self.worker = mod, dict(target.export()), settings, worker
        self.space = space
        self.inputs = [_example(each) for each in Graph(mod).parameters]
        self.threads = 0
        """How many the measuring machine uses."""
        self._weight_size = weight_size(mod)
        self._activations: list[np.ndarray] = []
        self._expected: dict[int, np.ndarray] = {}

    def run_probe(self, probe: tvm.IRModule) -> None:
        """Kernels get the values that the model gives them: random ones would saturate, or not be valid."""
        (lap,) = self._race([self.build_model(probe, [])], 0, 0, None)
        self._activations, self.threads = lap.outputs, lap.threads

    def build_model(self, mod: tvm.IRModule, records: Sequence[Record]) -> Program:
        return self.worker.call(None, jobs.build_model, mod, self.target, records, self.inputs)

    def race_models(self, programs: Sequence[Program], rounds: int, calls: int) -> list[Lap]:
        return self._race(programs, rounds, calls, None)

    def build(self, task: Task, tiling: Tiling, timeout: float | None) -> Entrant:
        programs = []
        for cut in task.cuts:
            try:
                bench = write_bench(cut, self.space, tiling, self._weight_size)
            except Exception as error:
                raise JobError.of(error) from error
            artifact = self.worker.call(timeout, jobs.build_kernel, bench.lowered, self.target)
            programs.append(
                Program(artifact, [*self._inputs(cut), *bench.constants * bench.copies], bench.copies)
            )
        return Entrant(tiling, programs)

    def race(self, task: Task, entrants: Sequence[Entrant], rounds: int) -> list[list[float]]:
        """For each entrant and round, the seconds of all the task's layers. The first entrant is the default.

        Raises JobError if one of them does not give the reference's answer.
        """
        calls, usual = self.settings.number, entrants[0].call_seconds
        limit = usual and self.settings.timeout + _SLOWEST * usual * len(entrants) * rounds * (calls + 2)
        seconds, call_seconds = np.zeros((len(entrants), rounds)), 0.0
        for number, cut in enumerate(task.cuts):
            laps = self._race([each.programs[number] for each in entrants], rounds, calls, limit)
            if not all(self._is_right(cut, lap.outputs[0]) for lap in laps):
                raise JobError("did not give the reference's answer")
            seconds += cut.count * np.array([lap.seconds for lap in laps])
            call_seconds += max(laps[0].seconds) * entrants[0].programs[number].copies
        entrants[0].call_seconds = call_seconds
        return seconds.tolist()

    def _race(self, programs: Sequence[Program], rounds: int, calls: int, limit: float | None) -> list[Lap]:
        pool = self.settings.pool
        try:
            # A server keeps the time itself, so that waiting for one does not count.
            timeout = None if pool else limit
            return self.worker.call(
                timeout, jobs.race, programs, pool, self.settings.threads, rounds, calls, limit
            )
        except TargetError as error:
            if limit is None:
                raise
            if pool:
                pool.borrow()  # With no server left, every other trial would fail too.
            raise JobError(str(error)) from None

    def _inputs(self, cut: Cut) -> list[np.ndarray]:
        return [self._activations[each] for each in cut.inputs]

    def _is_right(self, cut: Cut, output: np.ndarray) -> bool:
        graph = Graph(cut.mod)
        if id(cut) not in self._expected:
            with np.errstate(all="ignore"):
                self._expected[id(cut)] = reference.evaluate(graph, self._inputs(cut))[0]
        return reference.agrees(graph, output, self._expected[id(cut)])


def _example(parameter: Node) -> np.ndarray:
    if parameter.dtype in BYTE_DTYPES:
        return np.random.default_rng(0).integers(0, 256, parameter.shape, "uint8").view(parameter.dtype)
    return filled(TensorSpec(parameter.layer, parameter.shape, parameter.dtype), "random")
