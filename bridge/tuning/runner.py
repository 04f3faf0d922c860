"""Build kernels and models in the worker, check their answers, and time them against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm

from bridge.relay_ops.errors import TargetError
from bridge.relay_ops.ir import interpreter as reference
from bridge.relay_ops.ir.axes import example_sizes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.sizes import substitute
from bridge.runtime.formats.manifest import TensorSpec
from bridge.runtime.timing import filled
from bridge.targets.backend import Backend
from bridge.targets.kernel.search_space import AnyTiling
from bridge.targets.tuning.agreement import agrees
from bridge.targets.tuning.bench import weight_size, write_bench
from bridge.targets.tuning.records import Record
from bridge.targets.tuning.tasks import Subgraph, Task
from bridge.tuning import jobs
from bridge.tuning.jobs import Measurement, Program
from bridge.tuning.settings import Settings
from bridge.tuning.worker import JobError, Worker

_SLOWEST = 4
"""A measurement may take this many times as long as the default's would, on top of the time-out."""


@dataclass
class Candidate:
    """One tiling of a task: a program for each of its subgraphs."""

    tiling: AnyTiling | None
    """None gives each layer its default."""
    programs: list[Program]
    call_seconds: float | None = field(default=None, init=False)
    """One call of all the programs, once that has been measured."""


class Runner:
    def __init__(self, mod: tvm.IRModule, backend: Backend, settings: Settings, worker: Worker) -> None:
        self.mod, self.target, self.settings, self.worker = (
            mod,
            dict(backend.target.export()),
            settings,
            worker,
        )
        self.backend = backend
        self.inputs = [_example(parameter, example_sizes(mod)) for parameter in Graph(mod).parameters]
        self.threads = 0
        """How many the measuring machine uses."""
        self._weight_size = weight_size(mod)
        self._activations: list[np.ndarray] = []
        self._expected: dict[int, np.ndarray] = {}

    def run_probe(self, probe: tvm.IRModule) -> None:
        """Kernels get the values that the model gives them: random ones would saturate, or not be valid."""
        (measurement,) = self._measure([self.build_model(probe, [])], 0, 0, None)
        self._activations, self.threads = measurement.outputs, measurement.threads

    def build_model(self, mod: tvm.IRModule, records: Sequence[Record]) -> Program:
        return self.worker.call(None, jobs.build_model, mod, self.target, records, self.inputs)

    def measure_models(self, programs: Sequence[Program], rounds: int, calls: int) -> list[Measurement]:
        return self._measure(programs, rounds, calls, None)

    def build(self, task: Task, tiling: AnyTiling | None, timeout: float | None) -> Candidate:
        programs = []
        for subgraph in task.subgraphs:
            try:
                bench = write_bench(subgraph, self.backend, tiling, self._weight_size)
            except Exception as error:
                raise JobError.of(error) from error
            artifact = self.worker.call(timeout, jobs.build_kernel, bench.lowered, self.target)
            programs.append(
                Program(artifact, [*self._inputs(subgraph), *bench.constants * bench.copies], bench.copies)
            )
        return Candidate(tiling, programs)

    def measure(self, task: Task, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        """For each candidate and round, the seconds of all the task's layers. The first candidate is the default.

        Raises JobError if one of them does not give the reference's answer.
        """
        calls, usual = self.settings.number, candidates[0].call_seconds
        limit = usual and self.settings.timeout + _SLOWEST * usual * len(candidates) * rounds * (calls + 2)
        seconds, call_seconds = np.zeros((len(candidates), rounds)), 0.0
        for number, subgraph in enumerate(task.subgraphs):
            measurements = self._measure(
                [candidate.programs[number] for candidate in candidates], rounds, calls, limit
            )
            if not all(self._is_right(subgraph, measurement.outputs[0]) for measurement in measurements):
                raise JobError("did not give the reference's answer")
            seconds += subgraph.count * np.array([measurement.seconds for measurement in measurements])
            call_seconds += max(measurements[0].seconds) * candidates[0].programs[number].copies
        candidates[0].call_seconds = call_seconds
        return seconds.tolist()

    def _measure(
        self, programs: Sequence[Program], rounds: int, calls: int, limit: float | None
    ) -> list[Measurement]:
        pool = self.settings.pool
        try:
            # A server keeps the time itself, so that waiting for one does not count.
            timeout = None if pool else limit
            return self.worker.call(
                timeout, jobs.measure, programs, pool, self.settings.threads, rounds, calls, limit
            )
        except TargetError as error:
            if limit is None:
                raise
            if pool:
                pool.borrow()  # With no server left, every other trial would fail too.
            raise JobError(str(error)) from None

    def _inputs(self, subgraph: Subgraph) -> list[np.ndarray]:
        return [self._activations[at] for at in subgraph.inputs]

    def _is_right(self, subgraph: Subgraph, output: np.ndarray) -> bool:
        graph = Graph(subgraph.mod)
        if id(subgraph) not in self._expected:
            with np.errstate(all="ignore"):
                self._expected[id(subgraph)] = reference.evaluate(graph, self._inputs(subgraph))[0]
        return agrees(graph, output, self._expected[id(subgraph)])


def _example(parameter: Node, sizes: Mapping[str, int]) -> np.ndarray:
    shape = tuple(substitute(extent, sizes) for extent in parameter.shape)
    if parameter.dtype in BYTE_DTYPES:
        return np.random.default_rng(0).integers(0, 256, shape, "uint8").view(parameter.dtype)
    return filled(TensorSpec(parameter.layer, shape, parameter.dtype), "random")
