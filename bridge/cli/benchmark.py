"""Time artifacts side by side, and against their source model."""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bridge
from bridge import peers, terminal
from bridge.cli import data, models, rpc
from bridge.relay_ops.errors import BridgeError, InputError
from bridge.tables import format_table

if TYPE_CHECKING:
    from bridge.runtime.model import CompiledModel
    from bridge.runtime.pool import Pool

_COLUMNS = {
    "threads": ("threads", "d"),
    "median_ms": ("median (ms)", ".4f"),
    "p90_ms": ("p90 (ms)", ".4f"),
    "p99_ms": ("p99 (ms)", ".4f"),
    "calls_per_second": ("calls/s", ".1f"),
    "load_ms": ("load (ms)", ".1f"),
    "peak_memory_mib": ("peak (MiB)", ".1f"),
    "ratio": ("source / this", ".2f"),
    "difference": ("difference", ".2g"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ARTIFACT", nargs="+", help="artifacts from `tvmc compile`")
    data.add_input_arguments(parser)
    add("--threads", type=terminal.positive_integer, metavar="N", help="default: as for `tvmc run`")
    add("--seconds", type=terminal.positive_seconds, default=2.0, help="timed seconds for each (default: 2)")
    add("--warmup", type=terminal.positive_seconds, default=0.3, help="seconds before that (default: 0.3)")
    add("--against", metavar="MODEL", help="also time this source model, in PyTorch or ONNX Runtime")
    models.add_format_argument(parser)
    add("--json", action="store_true", help="print JSON in place of the table")
    rpc.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    pool = rpc.chosen_pool(args, "against")
    rows = _remote_rows(pool, args) if pool else _local_rows(args)
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        _print_rows(rows)
    return 0


def _remote_rows(pool: "Pool", args: argparse.Namespace) -> list[dict[str, Any]]:
    from bridge.runtime.formats.artifact import Artifact
    from bridge.runtime.machine import Machine

    artifacts = [Artifact.read(path) for path in args.ARTIFACT]
    with terminal.progress(args.verbose) as step, contextlib.closing(Machine(pool, args.threads)) as machine:
        step(f"Timing on {pool}")
        for artifact in artifacts:
            machine.load(artifact, data.inputs_for(artifact.manifest.inputs, args))
        timings = machine.interleave(args.seconds, args.warmup)
    pairs = zip(args.ARTIFACT, timings, strict=True)
    return [
        {"name": path, "threads": machine.threads, **dataclasses.asdict(timing)} for path, timing in pairs
    ]


def _local_rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    with terminal.progress(args.verbose) as step:
        step("Loading")
        from bridge.runtime.footprint import footprint
        from bridge.runtime.timing import interleave

        loaded = [bridge.load(path, args.threads) for path in args.ARTIFACT]
        values = [data.inputs_for(model.inputs, args) for model in loaded]
        outputs = [model.session().run_flat(value) for model, value in zip(loaded, values, strict=True)]
        calls: list[Callable[[], Any]] = [
            model._first_call(model.resident(value)) for model, value in zip(loaded, values, strict=True)
        ]
        threads = loaded[0].threads
        rows: list[dict[str, Any]] = [{"name": path} for path in args.ARTIFACT]
        if args.against:
            step(f"Loading {args.against}")
            call, expected = _source(args, loaded, values[0])
            calls.append(call)
            for row, output in zip(rows, outputs, strict=True):
                row["difference"] = _difference(output, expected, args.against)
            rows.append({"name": args.against})
        for row, path, given in zip(rows, args.ARTIFACT, values, strict=False):
            step(f"Measuring the load time and memory of {path}")
            row |= footprint(path, threads, [value.shape for value in given])
        step("Timing")
        timings = interleave(calls, args.seconds, args.warmup)
    for row, timing in zip(rows, timings, strict=True):
        row |= {"threads": threads, **dataclasses.asdict(timing)}
        if args.against:
            row["ratio"] = timings[-1].median_ms / timing.median_ms
    return rows


def _source(
    args: argparse.Namespace, loaded: Sequence["CompiledModel"], values: Sequence[Any]
) -> tuple[Callable[[], Any], list[Any]]:
    """A call of the source model in its own runtime, and its flat outputs."""
    first = loaded[0]
    if any(model.inputs != first.inputs for model in loaded):
        raise InputError("With --against, the artifacts must have the same inputs.")
    source = models.open_model(args.against, args.model_format)
    try:
        if isinstance(source, Path):
            feed = {spec.name: value for spec, value in zip(first.inputs, values, strict=True)}
            call = peers.onnxruntime_call(source, feed, first.threads)
            return call, call()
        return peers.saved_pytorch_call(source, values, first.threads)
    except BridgeError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        reason = str(error).strip().rpartition("\n")[2]
        raise InputError(
            f"{args.against} does not run in its own runtime on the artifact's inputs: {reason:.300}"
        ) from error


def _difference(ours: Sequence[Any], theirs: Sequence[Any], source: str) -> float | None:
    """The relative L2 distance between all outputs; None where it has no finite value."""
    import numpy as np

    if [array.shape for array in ours] != [array.shape for array in theirs]:
        raise InputError(f"{source} is not the artifact's source: their outputs differ in shape.")
    a, b = (np.concatenate([array.ravel() for array in side], dtype="float64") for side in (ours, theirs))
    with np.errstate(all="ignore"):
        distance = float(np.linalg.norm(a - b) / np.linalg.norm(b))
    return distance if np.isfinite(distance) else None


def _print_rows(rows: Sequence[dict[str, Any]]) -> None:
    keys = [key for key in _COLUMNS if key in rows[0]]
    cells = [
        [row["name"], *("-" if row.get(key) is None else format(row[key], _COLUMNS[key][1]) for key in keys)]
        for row in rows
    ]
    print(format_table(["model", *(_COLUMNS[key][0] for key in keys)], cells, range(1, len(keys) + 1)))
