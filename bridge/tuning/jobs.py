"""What the worker process does: all that runs generated code, or that might crash while making it."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from bridge import compiler, pipeline
from bridge.linker.toolchain import find_linkers
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.machine import Machine
from bridge.runtime.pool import Pool
from bridge.targets.passes.legalize import Lowered
from bridge.targets.registry import backend_for
from bridge.targets.spec import parse_target
from bridge.targets.tuning.records import Record


@dataclass(frozen=True)
class Program:
    artifact: Artifact
    inputs: Sequence[np.ndarray]
    copies: int = 1
    """How many times one call runs the kernel that is being measured."""


@dataclass(frozen=True)
class Measurement:
    """One program's outputs and times."""

    outputs: list[np.ndarray]
    seconds: list[float]
    """For each round, the median time of the kernel."""
    threads: int


def build_model(
    mod: tvm.IRModule, target: dict[str, object], records: Sequence[Record], inputs: Sequence[np.ndarray]
) -> Program:
    parsed = parse_target(target)
    builds = compiler.build_model(mod, [parsed], records, lambda coverage: None)
    return Program(compiler.package(mod, builds, find_linkers(parsed)), inputs)


def build_kernel(lowered: tvm.IRModule, target: dict[str, object]) -> Artifact:
    parsed = parse_target(target)
    built = pipeline.build(Lowered(lowered, ()), backend_for(parsed))
    return compiler.package(lowered, [built], find_linkers(parsed))


def measure(
    programs: Sequence[Program],
    pool: Pool | None,
    threads: int | None,
    rounds: int,
    calls: int,
    limit: float | None,
) -> list[Measurement]:
    """The programs take turns on one machine, in an order that reverses each round."""
    with contextlib.closing(Machine(pool, threads, limit)) as machine:
        numbers = [machine.load(program.artifact, program.inputs) for program in programs]
        measurements = [Measurement(machine.outputs(number), [], machine.threads) for number in numbers]
        for turn in range(rounds):
            for number in numbers[:: -1 if turn % 2 else 1]:
                measurements[number].seconds.append(
                    statistics.median(machine.time(number, calls)) / programs[number].copies
                )
    return measurements
