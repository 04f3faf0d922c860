"""Inputs and outputs in NumPy's files."""

import argparse
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

from bridge import terminal
from bridge.files import replacing
from bridge.relay_ops.errors import InputError

if TYPE_CHECKING:
    from bridge.runtime.formats.manifest import TensorSpec

_HOW = 'Save the inputs by name, with numpy.savez("inputs.npz", name=array).'


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--inputs", metavar="FILE", help="a .npz file with the inputs by name")
    parser.add_argument(
        "--fill-mode",
        choices=["zeros", "ones", "random"],
        default="random",
        help="what fills the inputs that --inputs does not give (default: random, the same on every run)",
    )


def read_arrays(path: str) -> dict[str, Any]:
    """The arrays of a .npz file by name. That of a .npy file has the name ""."""
    import numpy as np

    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("NumPy opens any zip file, and gives other members as bytes")
        return arrays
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
        return [_converted(given[""], specs[0])]
    if unknown := [name for name in given if name not in names]:
        held = f"an array named {unknown[0]!r}" if unknown[0] else "one array with no name"
        raise InputError(f"{args.inputs} holds {held}. The model takes {', '.join(map(str, specs))}. {_HOW}")
    if args.inputs is not None and (missing := [repr(name) for name in names if name not in given]):
        terminal.say(
            f"Warning: {args.inputs} lacks {', '.join(missing)}; using --fill-mode {args.fill_mode}."
        )
    return [
        _converted(given[spec.name], spec) if spec.name in given else filled(spec, args.fill_mode)
        for spec in specs
    ]


def _converted(array: Any, spec: "TensorSpec") -> Any:
    """NumPy's default types are 64-bit. Floats may be rounded; any other conversion must keep every value."""
    import numpy as np

    if array.dtype.kind not in "biuf" or array.dtype.name == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype)
    is_rounded = array.dtype.kind == result.dtype.kind == "f"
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
        np.savez(file, **arrays)


def refuse_overwriting(output: str, *sources: str | None) -> None:
    for source in sources:
        if source and os.path.isfile(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise InputError(f"The output {output} would replace the input {source}. Choose another name.")
