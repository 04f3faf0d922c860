"""One kernel in the making: its parameters, and the code for the terms that were fused into it."""

import numpy as np
from tvm import tirx

from bridge.relay_ops.dtypes import size_of, stored_as
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, divides, gcd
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
    return gcd(most, extent, layout.start, *outer) if stride == 1 else 1


def vector_count(extent: Extent, *dtypes: str) -> int:
    """How many neighbours on an axis a thread takes: one whole access of the widest dtype, if that divides."""
    return gcd(extent, VECTOR // max(map(size_of, dtypes)))


def _stored_as(dtype: str) -> str:
    return "int8" if dtype == "bool" else stored_as(dtype)


def flat_pointer(code: Grid, dtype: str, name: str) -> Pointer:
    """To a tensor of any size. Its buffer is still to be declared."""
    return Pointer(code, flat_buffer(MAX_ELEMENTS, _stored_as(dtype), name))


class CudaWriter(KernelWriter[Grid, Pointer]):
    """A span's count must be a power of two that divides both its axis and its position on it."""

    alignment = VECTOR
    cache_line = 128

    def __init__(self, group: Group, arch: int = 0) -> None:
        super().__init__(group, Grid())
        self.arch = arch

    def flat_view(self, node: Node, name: str) -> tuple[tirx.Var, Pointer]:
        pointer = flat_pointer(self.code, node.dtype, name)
        return pointer.buffer, pointer

    def with_axes(self, body: tirx.Stmt) -> tuple[tirx.Stmt, list[str]]:
        return body, self.code.axes

    def constant(self, array: np.ndarray) -> Pointer:
        dtype, pool = _stored_as(array.dtype.name), self.pool_for(array)
        if dtype not in pool.views:
            pool.views[dtype] = flat_buffer(MAX_ELEMENTS, dtype, f"{dtype}_constants")
        return Pointer(self.code, pool.views[dtype], pool.offset_of(array) // array.itemsize)

    def scalar(self, value: float, dtype: str) -> Expr:
        return self.code.let(self.constant(np.array(value, dtype))[0])

    def address(self, load: Load, span: Span) -> Pointer:
        return self.start(load) + self.code.let(self.offset(load, span))

    def read(self, term: Term, span: Span, result: Run | None = None) -> Run:
        """The loads are written now, so that they are in flight together; the arithmetic, when it is asked for."""
        loaded = {part: self._load(part, span) for part in walk(term) if isinstance(part, Load)}

        def element(i: Index) -> Expr:
            values: dict[Term, Expr] = {}
            for part in walk(term):
                if isinstance(part, Apply):
                    operands, constants = (
                        [values[term] for term in terms] for terms in (part.operands, part.constants)
                    )
                    values[part] = lower_formula(self.code, part.formula, operands, constants, self.constant)
                else:
                    run = loaded[part] if isinstance(part, Load) else result
                    assert run is not None
                    values[part] = self.code.let(run(i).astype(arithmetic.held_as(part.dtype)))
            return values[term]

        return element

    def emit(self, span: Span, result: Run | None = None, inside: Expr | bool = True) -> None:
        """Take the main op's result for a span through the epilogue, and store it if it is inside."""
        term = self.group.result
        runs.store(self.output + span.flat, self.read(term, span, result), term.dtype, span.count, inside)

    def _load(self, load: Load, span: Span) -> Run:
        extent, stride = load.layout.innermost
        unbroken = divides(span.count, extent) or not load.layout.modes
        if unbroken and stride == 1:
            multiple = aligned_run(load.layout, span.count)
            return runs.load(self.address(load, span), load.dtype, span.count, multiple)
        if unbroken and stride == 0:
            value = self.code.let(self.address(load, span)[0].astype(arithmetic.held_as(load.dtype)))
            return lambda i: value

        def element(i: Index) -> Expr:
            position = (*span.position[:-1], span.position[-1] + i)
            return self.address(load, Span(span.shape, position))[0]

        return runs.gather(self.code, element, load.dtype, span.count)
