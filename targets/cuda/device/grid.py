"""Write code for a grid of threads: launches, loops that unroll into registers, and memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cuda.device import ptx
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div

VECTOR = 16
"""The bytes of the widest access. Every tensor, constant and array starts at a multiple of it."""
THREADS = 256
"""The size of a block, where nothing calls for another."""


def int32(value: Index) -> Expr:
    return tirx.IntImm("int32", value) if isinstance(value, int) else value


def all_of(*conditions: Expr | bool) -> Expr | bool:
    """True stands for a condition that is known to hold."""
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def below(position: Index, extent: int, reach: int) -> Expr | bool:
    """Whether a position, which is known to be less than `reach`, is less than `extent`."""
    return True if reach <= extent else int32(position) < extent


def within(position: Index, extent: int) -> Expr:
    """A bounds check for a position that may be negative."""
    return tirx.all(int32(position) >= 0, int32(position) < extent)


def clamped(position: Index, extent: int, reach: int) -> Index:
    """Threads past an edge redo the last position, so that they need no branch until they store."""
    return position if reach <= extent else tirx.min(int32(position), extent - 1)


def flat_buffer(size: int, dtype: str, name: str, scope: str = "global") -> tirx.Var:
    return tirx.decl_buffer((size,), dtype, name, scope=scope, data_alignment=VECTOR, layout=None)


@dataclass(frozen=True)
class Pointer:
    """A place in a buffer. Adding moves it by elements."""

    code: Grid
    buffer: tirx.Var
    offset: Index = 0

    def __add__(self, count: Index) -> Pointer:
        return Pointer(self.code, self.buffer, self.offset + count)

    def __getitem__(self, at: Index) -> Expr:
        return tirx.BufferLoad(self.buffer, [int32(self.offset + at)])

    def __setitem__(self, at: Index, value: Expr) -> None:
        self.code.add(
            tirx.BufferStore(self.buffer, int32(value).astype(self.dtype), [int32(self.offset + at)])
        )

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    @property
    def address(self) -> Expr:
        return tirx.address_of(self[0])

    def copy_from(self, source: Pointer, size: int, width: int = VECTOR) -> None:
        """Copy `size` bytes, at most `width` at a time."""
        width = math.gcd(size, width, VECTOR)
        for start in range(0, size, width):
            ends = (side + start // size_of(side.dtype) for side in (self, source))
            self.code.do(ptx.copy(width, *(end.address for end in ends)))


class Grid(Code):
    """Positions are int32, which is the width of a GPU's registers."""

    def do(self, call: Expr) -> None:
        self.add(tirx.Evaluate(call))

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        variable = tirx.Var("v", value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def digits(self, position: Index, *extents: int) -> list[Index]:
        """Leading axes of extent 1 cost no division."""
        if len(extents) > 1 and extents[0] == 1:
            return [0, *self.digits(position, *extents[1:])]
        return super().digits(position, *extents)

    def array(self, size: int, dtype: str, name: str, scope: str = "local") -> Pointer:
        """A local array stays in registers if only unrolled loops index it. A global one is the host's to make."""
        buffer = flat_buffer(size, dtype, name, scope)
        self.add(tirx.AllocBuffer(buffer))
        return Pointer(self, buffer)

    def filled(self, size: int, value: Expr, name: str) -> Pointer:
        array = self.array(size, str(value.ty), name)
        with self.unrolled(size) as i:
            array[i] = value
        return array

    @contextmanager
    def repeat(self, extent: Index, name: str, *, unroll: int = 1) -> Iterator[Index]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        variable = tirx.Var(name, "int32")
        self._scopes.append([])
        yield variable
        notes = {"pragma_unroll": unroll}
        self.add(tirx.For(variable, 0, int32(extent), tirx.ForKind.SERIAL, self.close(), annotations=notes))

    @contextmanager
    def unrolled(self, extent: int, name: str = "i") -> Iterator[Index]:
        with self.repeat(extent, name, unroll=extent) as number:
            yield number

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is True:
            yield
        else:
            with super().when(condition):
                yield

    @contextmanager
    def launch(self, blocks: int, threads: int, resident: int = 0) -> Iterator[tuple[Expr, Expr]]:
        """The code of one launch, given the numbers of the block and of the thread in it.

        `resident` blocks are to fit a multiprocessor, which sets how many registers a thread may use.
        """
        axes = [
            tirx.IterVar((0, extent), tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
            for tag, extent in (("blockIdx.x", blocks), ("threadIdx.x", threads))
        ]
        self._scopes.append([])
        yield axes[0].var, axes[1].var
        body = tvm_ffi.structural_map(self.close(), ((tirx.Div, tirx.Mod), ptx.unsigned))
        if resident:
            body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", int32(resident), body)
        for axis in reversed(axes):
            body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
        self.add(body)

    @contextmanager
    def parallel(self, *extents: int) -> Iterator[list[Index]]:
        """A launch with a thread for each position. Neighbouring threads are neighbours on the last axis."""
        count = math.prod(extents)
        blocks = ceil_div(count, THREADS)
        with self.launch(blocks, THREADS) as (block, thread):
            number = self.let(block * THREADS + thread)
            with self.when(below(number, count, blocks * THREADS)):
                yield self.digits(number, *extents)
