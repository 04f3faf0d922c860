"""A merge sort with a launch for each round. A thread finds its element's place by a binary search in the other run."""

import math

from tvm import tirx

from bridge.relay_ops.dtypes import HALF_DTYPES
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.grid import Grid, Pointer, int32
from bridge.targets.cuda.device.writer import flat_pointer
from bridge.targets.kernel.code import Expr, index
from bridge.targets.kernel.sorting import Sorting, rank
from bridge.targets.kernel.writer import FINISHED

_Elements = tuple[Pointer, Pointer]
"""Each one's key, and where it was at first."""


def sort(node: Node) -> tirx.PrimFunc:
    sorting, code = Sorting(node), Grid()
    if math.prod(sorting.shape):
        with code.taking_sizes():
            _write(code, sorting)
    return sorting.function(code.close()).with_attr({"tirx.noalias": True, FINISHED: True})


def _write(code: Grid, sorting: Sorting) -> None:
    shape, axis, size = sorting.given.shape, sorting.axis, sorting.given.size
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def declared(parameter: tirx.Var) -> Pointer:
        pointer = flat_pointer(code, str(parameter.dtype), f"flat_{parameter.name}")
        code.add(tirx.DeclBuffer(pointer.buffer, data=parameter.data))
        return pointer

    data, results = declared(sorting.data), {kind: declared(each) for kind, each in sorting.results.items()}
    held, spare = (
        (code.scratch(size, "int64", "keys"), code.scratch(size, "int32", "origins")) for _ in range(2)
    )
    with code.parallel(outer, inner, length) as (before, after, at):
        element, dtype = data[(before * length + at) * inner + after], sorting.given.dtype
        key = rank(ptx.widen(dtype, element.astype("int32")) if dtype in HALF_DTYPES else element)
        key = key.astype("int64") ^ index(-(2**63)) if str(key.ty) == "uint64" else key.astype("int64")
        place = code.let((before * inner + after) * length + at)
        held[0][place], held[1][place] = ~key if sorting.descending else key, at
    with code.loop(16, "rounds") as twice, code.when(index(1) << 2 * twice < int32(length)):
        _merge(code, held, spare, outer * inner, length, index(1) << 2 * twice)
        _merge(code, spare, held, outer * inner, length, index(2) << 2 * twice)
    kept = sorting.shape[axis]
    with code.parallel(outer, kept, inner) as (before, at, after):
        origin = code.let(held[1][(before * inner + after) * length + at])
        for kind, result in results.items():
            value = data[(before * length + origin) * inner + after] if kind == "values" else origin
            result[(before * kept + at) * inner + after] = value


def _merge(code: Grid, source: _Elements, to: _Elements, rows: Extent, length: Extent, width: Expr) -> None:
    """Join each two sorted runs of `width`."""
    with code.parallel(rows, length) as (row, at):
        keys, wide = source[0] + code.let(row * length), int32(at).astype("int64")
        key, own = code.let(keys[at]), code.let(wide & -width)
        other = code.let(own ^ width)
        first, end = (
            code.let(tirx.min(each, int32(length)).astype("int32")) for each in (other, other + width)
        )
        low, high = code.filled(1, first, "low"), code.filled(1, end, "high")
        with code.as_long_as(low[0] < high[0]):
            middle = code.let(low[0] + (high[0] - low[0] >> 1))
            found = code.let(keys[middle])
            precedes = code.let(tirx.any(found < key, tirx.all(tirx.EQ(found, key), other < own)))
            low[0], high[0] = (
                tirx.Select(precedes, middle + 1, low[0]),
                tirx.Select(precedes, high[0], middle),
            )
        place = code.let(row * length + (wide - (own & width)).astype("int32") + (low[0] - first))
        to[0][place], to[1][place] = key, source[1][row * length + at]
