"""The flags and steps that commands share to open a source model and to name a target."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bridge
from bridge.cli.shapes import Declared, parse_shapes
from bridge.relay_ops.errors import InputError

if TYPE_CHECKING:
    import tvm

_SUFFIXES = {".pt": "pytorch", ".pth": "pytorch", ".ts": "pytorch", ".pt2": "pt2", ".onnx": "onnx"}
_TARGET_OPTIONS = {"llvm": ["mcpu", "mattr", "mtriple"], "cuda": ["arch"]}


def add_model_arguments(parser: argparse.ArgumentParser, takes_state: bool = False) -> None:
    parser.add_argument("FILE", help="a quantized model: TorchScript (.pt, .pth), .pt2 or .onnx")
    add_format_argument(parser)
    parser.add_argument(
        "--input-shapes",
        metavar="SHAPES",
        help='as in "x:[1,900,256] ids:[?,8]:int64", with ? or -1 for an open axis; for TorchScript these name the '
        "inputs, in order",
    )
    if takes_state:
        parser.add_argument(
            "--state",
            metavar="INPUT=OUTPUT",
            nargs="?",
            action="append",
            help="for ONNX: an input that a session keeps, and the output that gives its next value; repeat it for "
            "more, or give it alone to pair past with present",
        )
    parser.set_defaults(state=None)


def add_format_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-format", choices=sorted(set(_SUFFIXES.values())), help="default: from the file's suffix"
    )


def model_format(path: str, given: str | None) -> str:
    if not os.path.isfile(path):
        raise InputError(f"{path} is {'not a file' if os.path.exists(path) else 'missing'}.")
    found = given or _SUFFIXES.get(Path(path).suffix.lower())
    if found is None:
        raise InputError(
            f"Cannot tell the format of {path} from its suffix. A model is a TorchScript (.pt, .pth), .pt2 "
            "or .onnx file; for another suffix, give --model-format."
        )
    return found


def open_model(path: str, given_format: str | None) -> Any:
    """A ScriptModule or an ExportedProgram; for ONNX, the file's `Path`."""
    if model_format(path, given_format) == "onnx":
        return Path(path)
    from bridge.runtime.library import require_compiler

    require_compiler()
    from bridge.frontend.pytorch import load_model

    return load_model(path, given_format)


def declared_inputs(args: argparse.Namespace) -> dict[str, Declared]:
    return {} if args.input_shapes is None else parse_shapes(args.input_shapes)


def import_model(args: argparse.Namespace, assumes_one_sample: bool = False) -> "tvm.IRModule":
    declared = declared_inputs(args)
    model = open_model(args.FILE, args.model_format)
    if isinstance(model, Path):
        from_onnx_quantized = bridge.from_onnx_quantized  # This checks that TVM's compiler is there.
        from bridge.frontend.onnx import inputs as onnx_inputs
        from bridge.frontend.onnx.reading import read_model

        proto, shapes = read_model(model), {name: value.shape for name, value in declared.items()}
        onnx_inputs.restate_shapes(proto.graph, shapes)
        if assumes_one_sample and not shapes:
            onnx_inputs.assume_one_sample(proto.graph)
        mod = from_onnx_quantized(proto, shapes, state=_state(args.state or []))
    elif args.state:
        raise InputError("--state is for ONNX models. A PyTorch model's state is found by itself.")
    else:
        inputs = [(name, (shape, dtype) if dtype else shape) for name, (shape, dtype) in declared.items()]
        mod = bridge.from_pytorch_quantized(model, inputs or None)
    for parameter in mod["main"].params:
        name, dtype = str(parameter.name), str(parameter.ty.dtype)
        if name in declared and declared[name].dtype not in (None, dtype):
            raise InputError(f"Input {name!r} is {dtype} in the model, not {declared[name].dtype}.")
    return mod


def _state(flags: list[str | None]) -> bool | dict[str, str]:
    if flags == [None]:
        return True
    pairs = [(flag or "").partition("=")[::2] for flag in flags]
    if not all(map(all, pairs)) or len(dict(pairs)) < len(pairs):
        raise InputError(
            "Give --state alone, or once for each input, as in --state h=next_h --state c=next_c."
        )
    return dict(pairs)


def add_target_arguments(parser: argparse.ArgumentParser, takes_several: bool = False) -> None:
    parser.add_argument(
        "--target",
        action="append",
        help='"llvm" (this CPU; default), "llvm -mcpu=haswell", "cuda -arch=sm_90"'
        + "; repeat it for several CPUs" * takes_several,
    )
    for kind, names in _TARGET_OPTIONS.items():
        for name in names:
            parser.add_argument(
                f"--target-{kind}-{name}", metavar=name.upper(), help=f"the {kind} target's -{name}"
            )


def chosen_target(args: argparse.Namespace) -> "tvm.target.Target":
    """For a command that takes one. The last counts, as with any flag."""
    return chosen_targets(args, slice(-1, None))[0]


def chosen_targets(args: argparse.Namespace, which: slice = slice(None)) -> list["tvm.target.Target"]:
    from bridge.runtime.library import require_compiler

    require_compiler()
    from bridge.targets.spec import parse_targets

    flags = {
        name: getattr(args, f"target_{kind}_{name}")
        for kind, names in _TARGET_OPTIONS.items()
        for name in names
    }
    return parse_targets(
        (args.target or ["llvm"])[which], {name: value for name, value in flags.items() if value is not None}
    )
