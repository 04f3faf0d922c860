"""One kernel in the making: its parameters, and the code for the terms that were fused into it."""

import math

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import formulas as arithmetic
from bridge.targets.cuda.device import runs
from bridge.targets.cuda.device.formulas import lower_formula
from bridge.targets.cuda.device.grid import VECTOR, Grid, Pointer, flat_buffer
from bridge.targets.cuda.device.runs import Run
from bridge.targets.kernel.code import MAX_ELEMENTS, Expr, Index
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Apply, Load, Term, walk
from bridge.targets.kernel.writer import KernelWriter, Span


def aligned_run(layout: Layout, most: int) -> int:
    """The longest run, up to `most`, that always lies unbroken in memory, at a multiple of its length."""
    extent, stride = layout.innermost
    outer = (stride for _, stride in layout.modes[:-1])
    return math.gcd(most, extent, layout.start, *outer) if stride == 1 else 1


def vector_count(extent: int, *dtypes: str) -> int:
    """How many neighbours on an axis a thread takes: one whole access of the widest dtype, if that divides."""
    return math.gcd(extent, VECTOR // max(map(size_of, dtypes)))


def _stored_as(dtype: str) -> str:
    return "int8" if dtype == "bool" else dtype


class CudaWriter(KernelWriter[Grid, Pointer]):
    """A span's count must be a power of two that divides both its axis and its position on it."""

    alignment = VECTOR
    cache_line = 128

    def __init__(self, group: Group) -> None:
        super().__init__(group, Grid())

    def flat_view(self, node: Node, name: str) -> tuple[tirx.Var, Pointer]:
        buffer = flat_buffer(node.size, _stored_as(node.dtype), name)
        return buffer, Pointer(self.code, buffer)

    def constant(self, array: np.ndarray) -> Pointer:
        dtype = _stored_as(array.dtype.name)
        if dtype not in self.pool_views:
            self.pool_views[dtype] = flat_buffer(MAX_ELEMENTS, dtype, f"{dtype}_constants")
        return Pointer(self.code, self.pool_views[dtype], self.pool.offset_of(array) // array.itemsize)

    def scalar(self, value: float, dtype: str) -> Expr:
        return self.code.let(self.constant(np.array(value, dtype))[0])

    def address(self, load: Load, place: Span) -> Pointer:
        return self.start(load) + self.code.let(self.offset(load, place))

    def read(self, term: Term, place: Span, result: Run | None = None) -> Run:
        """The loads are written now, so that they are in flight together; the arithmetic, when it is asked for."""
        loaded = {each: self._load(each, place) for each in walk(term) if isinstance(each, Load)}

        def element(i: Index) -> Expr:
            values: dict[Term, Expr] = {}
            for each in walk(term):
                if isinstance(each, Apply):
                    operands, constants = (
                        [values[term] for term in terms] for terms in (each.operands, each.constants)
                    )
                    values[each] = lower_formula(self.code, each.formula, operands, constants, self.constant)
                else:
                    run = loaded[each] if isinstance(each, Load) else result
                    assert run is not None
                    values[each] = self.code.let(run(i))
            return values[term]

        return element

    def emit(self, place: Span, result: Run | None = None, inside: Expr | bool = True) -> None:
        """Take the main op's result for a place through the output stage, and store it if it is inside."""
        term = self.group.result
        runs.store(self.output + place.flat, self.read(term, place, result), term.dtype, place.count, inside)

    def _load(self, load: Load, place: Span) -> Run:
        extent, stride = load.layout.innermost
        unbroken = extent % place.count == 0 or not load.layout.modes
        if unbroken and stride == 1:
            multiple = aligned_run(load.layout, place.count)
            return runs.load(self.address(load, place), load.dtype, place.count, multiple)
        if unbroken and stride == 0:
            value = self.code.let(self.address(load, place)[0].astype(arithmetic.held_as(load.dtype)))
            return lambda i: value

        def element(i: Index) -> Expr:
            position = (*place.position[:-1], place.position[-1] + i)
            return self.address(load, Span(place.shape, position))[0]

        return runs.gather(self.code, element, load.dtype, place.count)
