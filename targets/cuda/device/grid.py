"""Write code for a grid of threads: launches, loops that unroll into registers, and memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from bridge.relay_ops import sizes
from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.sizes import Extent, Size
from bridge.targets.cuda.device import ptx
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.code import MAX_ELEMENTS, Code, Expr, Index, ceil_div, index, truncating

VECTOR = 16
"""The bytes of the widest access. Every tensor, constant and array starts at a multiple of it."""
THREADS = 256
"""The size of a block, where nothing calls for another."""


def int32(value: Index) -> Expr:
    return tirx.IntImm("int32", value) if isinstance(value, int) else index(value)


def all_of(*conditions: Expr | bool) -> Expr | bool:
    """True stands for a condition that is known to hold."""
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def below(position: Index, extent: Extent, reach: Extent) -> Expr | bool:
    """Whether a position, which is known to be less than `reach`, is less than `extent`."""
    return True if sizes.is_at_least(extent, reach) else int32(position) < int32(extent)


def within(position: Index, extent: Extent) -> Expr:
    """A bounds check for a position that may be negative."""
    return tirx.all(int32(position) >= 0, int32(position) < int32(extent))


def clamped(position: Index, extent: Extent, reach: Extent) -> Index:
    """Threads past an edge redo the last position, so that they need no branch until they store."""
    return position if sizes.is_at_least(extent, reach) else tirx.min(int32(position), int32(extent - 1))


def _opaque(binding: tirx.Bind) -> tirx.Stmt:
    """TVM would analyse each variable's value, which takes exponential time, and fails on a choice between floats.

    A call with no name is a pair of brackets.
    """
    return tirx.Bind(binding.var, tirx.call_extern(str(binding.var.ty), "", binding.value))


def flat_buffer(size: Index, dtype: str, name: str, scope: str = "global") -> tirx.Var:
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

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[Size, tirx.Var] = {}

    @property
    def axes(self) -> list[str]:
        """The open axes that the code has used."""
        return sorted(sizes.axes_in(*self._sizes))

    @contextmanager
    def taking_sizes(self) -> Iterator[None]:
        """In the block, each open extent is an int32 that the host computes."""
        token = sizes.SPELLING.set(self._size)
        try:
            yield
        finally:
            sizes.SPELLING.reset(token)

    def _size(self, size: Size) -> tirx.Var:
        if size not in self._sizes:
            self._sizes[size] = tirx.Var("size", "int32")
            self._scopes[0].insert(0, tirx.Bind(self._sizes[size], self.in_64_bits(size).astype("int32")))
        return self._sizes[size]

    @staticmethod
    def in_64_bits(size: Size) -> Expr:
        return truncating(sizes.to_tir(size))

    def verdict(self, check: Check) -> Pointer:
        """On the host: where the next launch leaves a 1 to make the call fail. It must then still stay in bounds."""
        buffer = flat_buffer(1, "int32", "verdict")
        place = tirx.call_extern("handle", "bridge_verdict", check.error, check.message)
        self.add(tirx.DeclBuffer(buffer, data=place))
        return Pointer(self, buffer)

    def require(self, verdict: Pointer, condition: Expr) -> Expr:
        holds = self.let(condition)
        with self.when(tirx.Not(holds)):
            verdict[0] = int32(1)
        return holds

    def scratch(self, size: Extent, dtype: str, name: str) -> Pointer:
        """On the host: global memory for the rest of the kernel's launches."""
        reason = f"it needs more than {MAX_ELEMENTS:,} elements of scratch memory; give it a smaller batch"
        if isinstance(size, Size):
            self.require_index(
                self.in_64_bits(size),
                Check(index(MAX_ELEMENTS + 1), "IndexError", f"a kernel failed: {reason}"),
            )
        elif size > MAX_ELEMENTS:
            raise UnsupportedModelError(reason)
        return self.array(int32(size), dtype, name, "global")

    def do(self, call: Expr) -> None:
        self.add(tirx.Evaluate(call))

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int | Size | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        variable = tirx.Var("v", value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def digits(self, position: Index, *extents: Extent) -> list[Index]:
        """Leading axes of extent 1 cost no division."""
        if len(extents) > 1 and extents[0] == 1:
            return [0, *self.digits(position, *extents[1:])]
        return super().digits(position, *extents)

    def array(self, size: Index, dtype: str, name: str, scope: str = "local") -> Pointer:
        """A local array stays in registers if only unrolled loops index it."""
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
    def launch(self, blocks: Extent, threads: int, resident: int = 0) -> Iterator[tuple[Expr, Expr]]:
        """The code of one launch, given the numbers of the block and of the thread in it.

        `resident` blocks are to fit a multiprocessor, which sets how many registers a thread may use.
        """
        axes = [
            tirx.IterVar((0, int32(extent)), tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
            for tag, extent in (("blockIdx.x", blocks), ("threadIdx.x", threads))
        ]
        self._scopes.append([])
        yield axes[0].var, axes[1].var
        body = tvm_ffi.structural_map(
            self.close(), [((tirx.Div, tirx.Mod), ptx.unsigned), (tirx.Bind, _opaque)]
        )
        if resident:
            body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", int32(resident), body)
        for axis in reversed(axes):
            body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
        self.add(body)

    @contextmanager
    def parallel(self, *extents: Extent) -> Iterator[list[Index]]:
        """A launch with a thread for each position. Neighbouring threads are neighbours on the last axis."""
        count = math.prod(extents)
        blocks = ceil_div(count, THREADS)
        with self.launch(blocks, THREADS) as (block, thread):
            number = self.let(block * THREADS + thread)
            with self.when(below(number, count, blocks * THREADS)):
                yield self.digits(number, *extents)
