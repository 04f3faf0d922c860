"""Inputs and outputs in NumPy's files."""

import argparse
import dataclasses
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

from bridge import terminal
from bridge.cli.shapes import parse_shapes
from bridge.files import replacing
from bridge.relay_ops.errors import InputError

if TYPE_CHECKING:
    from bridge.runtime.formats.manifest import TensorSpec

_HOW = 'Save the inputs by name, with numpy.savez("inputs.npz", name=array).'


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--inputs", "--input", metavar="FILE", help="a .npz file with the inputs by name"
    )
    parser.add_argument(
        "--fill-mode",
        choices=["zeros", "ones", "random"],
        default="random",
        help="what fills the inputs that --inputs does not give (default: random, the same on every run)",
    )
    parser.add_argument(
        "--input-shapes",
        metavar="SHAPES",
        help='the sizes of their open axes, as in "ids:[8,77]" (default: those of the example)',
    )


def read_arrays(path: str) -> dict[str, Any]:
    """The arrays of a .npz file by name. That of a .npy file has the name ""."""
    import numpy as np

    from bridge.relay_ops.dtypes import numpy_dtype

    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("NumPy opens any zip file, and gives other members as bytes")
        # NumPy saves bfloat16 as pairs of bytes with no type.
        return {
            name: array.view(numpy_dtype("bfloat16")) if array.dtype == "V2" else array
            for name, array in arrays.items()
        }
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"Cannot read {path}: its arrays do not fit in memory.") from None
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged, or is not a .npz file of numeric arrays. {_HOW}") from None


def inputs_for(specs: Sequence["TensorSpec"], args: argparse.Namespace) -> list[Any]:
    """One array for each input: from --inputs, else by --fill-mode."""
    from bridge.runtime.timing import filled

    given = {} if args.inputs is None else read_arrays(args.inputs)
    names = [spec.name for spec in specs]
    if list(given) == [""] and len(names) == 1:
        given = {names[0]: given[""]}
    if unknown := [name for name in given if name not in names]:
        held = f"an array named {unknown[0]!r}" if unknown[0] else "one array with no name"
        raise InputError(f"{args.inputs} holds {held}. The model takes {', '.join(map(str, specs))}. {_HOW}")
    if args.inputs is not None and (missing := [repr(name) for name in names if name not in given]):
        terminal.say(
            f"Warning: {args.inputs} lacks {', '.join(missing)}; using --fill-mode {args.fill_mode}."
        )
    shapes = _stated_shapes(specs, args.input_shapes) | {name: array.shape for name, array in given.items()}
    return [
        _converted(given[spec.name], spec) if spec.name in given else filled(spec, args.fill_mode)
        for spec in _sized(specs, shapes)
    ]


def _stated_shapes(specs: Sequence["TensorSpec"], text: str | None) -> dict[str, Sequence[int | None]]:
    by_name, stated = {spec.name: spec for spec in specs}, {} if text is None else parse_shapes(text)
    for name, declared in stated.items():
        spec = by_name.get(name)
        if spec is None or declared.dtype not in (None, spec.dtype) or not declared.fits(spec.extents):
            raise InputError(
                f"--input-shapes does not fit the model for {name!r}. The model takes {', '.join(map(str, specs))}."
            )
    return {name: shape for name, (shape, _) in stated.items()}


def _sized(specs: Sequence["TensorSpec"], shapes: Mapping[str, Sequence[int | None]]) -> list["TensorSpec"]:
    """An open axis has the size that its input was given, else that of its namesake, else the example's."""
    known = {
        (spec.name, at): (axis, size)
        for spec in specs
        for at, (axis, size) in enumerate(zip(spec.axes, shapes.get(spec.name, ()), strict=False))
        if axis and size is not None
    }
    by_name = dict(known.values())

    def size(spec: "TensorSpec", at: int) -> int:
        if (spec.name, at) in known:
            return known[spec.name, at][1]
        return by_name.get(spec.axes[at], spec.shape[at]) if spec.axes else spec.shape[at]

    return [
        dataclasses.replace(spec, shape=tuple(size(spec, at) for at in range(len(spec.shape))))
        for spec in specs
    ]


def _converted(array: Any, spec: "TensorSpec") -> Any:
    """NumPy's default types are 64-bit. Floats may be rounded; any other conversion must keep every value."""
    import numpy as np

    from bridge.relay_ops.dtypes import numpy_dtype

    is_number = array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"
    if not is_number or array.dtype.name == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(numpy_dtype(spec.dtype))
    is_rounded = array.dtype.kind not in "biu" and result.dtype.kind not in "biu"
    if not (
        np.array_equal(np.isinf(result), np.isinf(array)) if is_rounded else np.array_equal(result, array)
    ):
        raise InputError(
            f"Input {spec.name!r} has the dtype {array.dtype.name}, with values that the model's {spec.dtype} "
            "cannot hold."
        )
    return result


def write_arrays(path: str, arrays: Mapping[str, Any]) -> None:
    import numpy as np

    with replacing(path) as file:
        np.savez(file, **{name: _storable(array) for name, array in arrays.items()})


def _storable(array: Any) -> Any:
    """NumPy's files have no bfloat16, and float32 holds each of its values."""
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def refuse_overwriting(output: str, *sources: str | None) -> None:
    for source in sources:
        if source and os.path.isfile(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise InputError(f"The output {output} would replace the input {source}. Choose another name.")
