"""The memory that a kernel touches: its tensors, its constants and its scratch space, all as bytes."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.targets.cpu.vector.expressions import bits_as, cast, filled, first_lanes, kind_of
from bridge.targets.kernel.code import Code, Expr, Index, index

CACHE_LINE = 64


def byte_buffer(size: Index, name: str) -> tirx.Var:
    return tirx.decl_buffer((index(size),), "uint8", name, data_alignment=1, layout=None)


@dataclass(frozen=True)
class Pointer:
    """A place in a buffer. Adding moves it by bytes."""

    code: Code
    buffer: tirx.Var
    offset: Index = 0

    def __add__(self, size: Index) -> Pointer:
        return Pointer(self.code, self.buffer, self.offset + size)

    def pinned(self) -> Pointer:
        """The same place, with its offset computed here and once."""
        return Pointer(self.code, self.buffer, self.code.let(self.offset))

    def _span(self, size: int) -> list[Expr]:
        return [index(self.offset) if size == 1 else tirx.Ramp(index(self.offset), index(1), size)]

    @property
    def address(self) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, self._span(1)))

    def load(self, dtype: str, count: int = 1, live: Expr | None = None) -> Expr:
        """With `live`, only so many elements are read, and the others are zero."""
        if live is not None:
            zeros = filled(0, "uint8" if dtype == "bool" else dtype, count)
            loaded = tirx.call_llvm_intrin(
                str(zeros.ty), "llvm.masked.load", self.address, first_lanes(live, count), zeros
            )
            return self.code.let(cast(dtype, loaded))
        raw = tirx.BufferLoad(self.buffer, self._span(count * size_of(dtype)))
        return self.code.let(cast(dtype, raw) if dtype == "bool" else bits_as(dtype, raw))

    def store(self, value: Expr, live: Expr | None = None) -> None:
        dtype, count = kind_of(value)
        if live is not None:
            value, mask = cast("uint8", value) if dtype == "bool" else value, first_lanes(live, count)
            self.code.add(
                tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", value, self.address, mask))
            )
            return
        raw = cast("uint8", value) if dtype == "bool" else bits_as("uint8", value)
        self.code.add(tirx.BufferStore(self.buffer, raw, self._span(count * size_of(dtype))))

    def prefetch(self) -> None:
        """Ask for this line in the second-level cache. The place need not exist."""
        read, second_level, data = (tirx.const(flag, "int32") for flag in (0, 2, 1))
        self.code.add(
            tirx.Evaluate(
                tirx.call_llvm_intrin("void", "llvm.prefetch", self.address, read, second_level, data)
            )
        )
