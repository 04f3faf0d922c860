"""Compare each compiled layer with PyTorch's or ONNX Runtime's own result, on real inputs."""

import argparse
import json
from pathlib import Path
from typing import Any

import bridge
from bridge import terminal
from bridge.cli import data, models
from bridge.relay_ops.errors import InputError

_DISAGREES = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument(
        "-i", "--inputs", metavar="FILE", required=True, help="a .npz file with the inputs by name"
    )
    models.add_target_arguments(parser)
    parser.add_argument(
        "--tolerance", metavar="STEPS", type=float, default=1, help="how far a layer may be off (default: 1)"
    )
    parser.add_argument(
        "--reference", metavar="FILE", help="another version of the model, to run as the source"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> int:
    arrays = data.read_arrays(args.inputs)
    with terminal.progress(args.verbose) as step:
        step(f"Opening {args.FILE}")
        target, model = models.chosen_target(args), models.open_model(args.FILE, args.model_format)
        reference = args.reference and models.open_model(args.reference, args.model_format)
        inputs = _inputs(arrays, args, is_onnx=isinstance(model, Path))
        step("Compiling and comparing")
        result = bridge.compare(model, inputs, target=target, tolerance=args.tolerance, reference=reference)
    print(json.dumps(result.to_dict(), indent=1) if args.json else result)
    return 0 if result.ok else _DISAGREES


def _inputs(arrays: dict[str, Any], args: argparse.Namespace, is_onnx: bool) -> Any:
    """--input-shapes gives a PyTorch model's inputs their names, in order, as it does for compile."""
    declared = models.declared_inputs(args)
    for name, stated in declared.items():
        if name not in arrays or not stated.fits(arrays[name].shape):
            raise InputError(
                f"{args.inputs} has no array {name!r} of shape {stated}, as --input-shapes says."
            )
    if declared and not is_onnx:
        return tuple(arrays[name] for name in declared)
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays
