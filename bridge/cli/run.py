"""Run an artifact."""

import argparse
import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import bridge
from bridge import terminal
from bridge.cli import data, rpc
from bridge.files import check_writable
from bridge.relay_ops.errors import TargetError
from bridge.tables import format_table

if TYPE_CHECKING:
    from bridge.runtime.formats.artifact import Artifact
    from bridge.runtime.model import CompiledModel
    from bridge.runtime.pool import Pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": terminal.positive_integer, "metavar": "N"}
    add("FILE", help="an artifact from `tvmc compile`")
    data.add_input_arguments(parser)
    add("-o", "--outputs", "--output", metavar="FILE", help="a .npz file for output_0, output_1, ...")
    add("--device", choices=["cpu", "cuda"], help="default: the one that the artifact was compiled for")
    add("--threads", **count, help="default: TVM_NUM_THREADS, OMP_NUM_THREADS or the physical cores")
    add("--print-top", **count, help="print the indices and values of output_0's N largest elements")
    add("--print-time", action="store_true", help="time REPEAT groups of NUMBER calls")
    add("--repeat", **count, default=1, help="how many times are measured (default: 1)")
    add(
        "--number",
        type=_calls,
        metavar="N",
        default=1,
        help="how many calls each is the mean of (default: 1)",
    )
    add("--end-to-end", action="store_true", help="on CUDA, time the copies to and from the card too")
    add("--profile", action="store_true", help="print each layer's time and GOP/s")
    rpc.add_arguments(parser)


def _calls(text: str) -> int:
    return 1 if text == "0" else terminal.positive_integer(text)  # As TVM 0.19's timer does.


def run(args: argparse.Namespace) -> int:
    destination = args.outputs
    if destination is not None:
        if not destination.endswith((".npz", os.sep)) and (
            os.path.isfile(destination) or not os.path.exists(destination)
        ):
            destination += ".npz"  # As numpy.savez and TVM 0.19 do.
        check_writable(destination)
        data.refuse_overwriting(destination, args.inputs, args.FILE)
    from bridge.runtime.formats.artifact import Artifact

    pool = rpc.chosen_pool(args, "profile", "end_to_end")
    artifact = Artifact.read(args.FILE)
    model = bridge.CompiledModel(artifact, None if pool else args.threads)
    device = "cuda" if model.manifest.cuda_arch else "cpu"
    if args.device not in (None, device):
        raise TargetError(f'{args.FILE} was compiled for "{model.manifest.target}". Use --device {device}.')
    values = data.inputs_for(model.inputs, args)
    outputs, seconds = (
        _remotely(pool, artifact, values, args) if pool else (model.session().run_flat(values), [])
    )
    if destination is not None:
        data.write_arrays(
            destination, {spec.name: output for spec, output in zip(model.outputs, outputs, strict=True)}
        )
    if args.print_time:
        _print_time(seconds or _time(model, values if args.end_to_end else model.resident(values), args))
    if args.profile:
        _print_profile(model, model.resident(values))
    if args.print_top:
        _print_top(outputs[0], args.print_top)
    if not (destination or args.print_time or args.profile or args.print_top):
        pairs = zip(model.outputs, outputs, strict=True)
        computed = ", ".join(f"{spec.name!r} {spec.dtype}{list(output.shape)}" for spec, output in pairs)
        terminal.say(f"Computed {computed}. Use -o FILE.npz to keep the result.")
    return 0


def _remotely(
    pool: "Pool", artifact: "Artifact", values: Sequence[Any], args: argparse.Namespace
) -> tuple[list[Any], list[float]]:
    """The outputs, and the times if they were asked for."""
    from bridge.runtime.machine import Machine

    with contextlib.closing(Machine(pool, args.threads)) as machine:
        loaded = machine.load(artifact, values)
        return machine.outputs(loaded), machine.time(
            loaded, args.repeat, args.number
        ) if args.print_time else []


def _time(model: "CompiledModel", values: Sequence[Any], args: argparse.Namespace) -> list[float]:
    from bridge.runtime.timing import sample

    call = model._first_call(values)
    sample(call, 0, 2)  # The allocator's pool is full after two more calls.
    return [sum(sample(call, 0, args.number)) / args.number for _ in range(args.repeat)]


def _print_time(seconds: Sequence[float]) -> None:
    from bridge.runtime.timing import Timing

    timing = Timing.of(seconds)
    names = ("mean", "median", "max", "min", "std")
    print("Execution time summary:")
    print(" ".join(f"{name + ' (ms)':^12}" for name in names))
    print(" ".join(f"{getattr(timing, name + '_ms'):^12.4f}" for name in names))


def _print_profile(model: "CompiledModel", values: Sequence[Any]) -> None:
    from bridge.runtime.profile import profile

    launches = profile(model, values)
    total = sum(seconds for _, seconds in launches)
    # An artifact holds the multiply-adds of its example alone.
    is_counted = all(
        tuple(value.shape) == spec.shape for value, spec in zip(values, model.inputs, strict=True)
    )

    def figures(seconds: float, multiply_adds: int) -> list[str]:
        rate = f"{2 * multiply_adds / seconds / 1e9:.1f}" if multiply_adds and is_counted else "-"
        return [f"{seconds * 1e6:.1f}", f"{seconds / (total or 1):.1%}", rate]

    rows = [
        [
            next(iter(launch.layers), "") or "-",
            *figures(seconds, launch.multiply_adds),
            " ".join(launch.ops),
            launch.kernel,
        ]
        for launch, seconds in launches
    ]
    rows.append(["total", *figures(total, sum(launch.multiply_adds for launch, _ in launches)), "", ""])
    print(format_table(["layer", "time (us)", "share", "GOP/s", "ops", "kernel"], rows, numeric=(1, 2, 3)))


def _print_top(output: Any, count: int) -> None:
    """Indices above values, as TVM 0.19 prints them, for the first row of the last axis."""
    import numpy as np

    row = output.reshape(-1, output.shape[-1])[0] if output.ndim and output.size else output.ravel()
    indices = np.argsort(-row.astype("float64"), kind="stable")[:count]
    with np.printoptions(suppress=True, threshold=2 * count):
        print(np.array([indices, row[indices]]))
