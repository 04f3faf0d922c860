"""Write the statements of a TIR function in order, as a kernel generator thinks of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

from bridge.relay_ops.sizes import Shape, Size, gcd
from bridge.targets.kernel.checks import Check

Expr: TypeAlias = Any
"""A TIR expression."""
Index: TypeAlias = Any
"""An extent or a TIR expression that is not negative: int64 on a CPU, and int32 on a GPU."""

MAX_ELEMENTS = 2**31 - 1
"""The most elements in one tensor. Positions are divided in 32 bits."""


def index(value: Index) -> Expr:
    if isinstance(value, Size):
        return value.asobject()
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def _is_extent(*values: Index) -> bool:
    """Whether arithmetic on them needs no code."""
    return all(isinstance(value, int | Size) for value in values)


def _in_32_bits(operation: type, position: Index, divisor: Index) -> Expr:
    """An open divisor is 0 only where no position is used, but the division may still run."""
    position = index(position)
    by = (
        tirx.IntImm("int32", divisor) if isinstance(divisor, int) else most(index(divisor), 1).astype("int32")
    )
    return operation(position.astype("int32"), by).astype(str(position.ty))


def divide(position: Index, divisor: Index) -> Index:
    if isinstance(divisor, int) and divisor == 1:
        return position
    return position // divisor if _is_extent(position, divisor) else _in_32_bits(tirx.Div, position, divisor)


def modulo(position: Index, divisor: Index) -> Index:
    if isinstance(divisor, int) and divisor == 1:
        return 0
    return position % divisor if _is_extent(position, divisor) else _in_32_bits(tirx.Mod, position, divisor)


def share(number: Index, count: Index, shares: Index) -> Index:
    """Where one of `shares` nearly equal shares of `count` things begins."""
    if _is_extent(number, count, shares):
        return number * count // shares
    return tirx.Div(index(number * count), index(shares))


def row_major(shape: Shape, position: Sequence[Index]) -> Index:
    total: Index = 0
    for extent, at in zip(shape, position, strict=True):
        total = total * extent + at
    return total


def least(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(index(a), index(b))


def most(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(index(a), index(b))


def ceil_div(count: Index, size: Index) -> Any:
    return (count + size - 1) // size


def round_up(count: Index, multiple: int) -> Any:
    return ceil_div(count, multiple) * multiple


class Register:
    """A variable that can be assigned again. LLVM keeps it in a machine register."""

    def __init__(self, code: Code, initial: Expr) -> None:
        self._code = code
        self._cell = tirx.decl_buffer((1,), str(initial.ty), "register", scope="local", layout=None)
        code.add(tirx.AllocBuffer(self._cell, {"disable_lower_builtin": index(1)}))
        self.value = tirx.BufferLoad(self._cell, [0])
        """Reads the register where this expression is used."""
        self.set(initial)

    def set(self, value: Expr) -> None:
        self._code.add(tirx.BufferStore(self._cell, value, [0]))


class Code:
    def __init__(self) -> None:
        self._scopes: list[list[tirx.Stmt]] = [[]]

    def add(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Compute a value here, once. TIR expressions are trees, so every use would repeat it."""
        if isinstance(value, int | Size | tirx.Var):
            return value
        dtype = str(value.ty)
        # TVM simplifies whatever a variable is bound to, and fails on some comparisons of vectors.
        if dtype.startswith("boolx"):
            stored = Register(self, tirx.Cast(dtype.replace("bool", "int8"), value))
            return tirx.Cast(dtype, stored.value)
        if isinstance(value, tirx.Select):
            return Register(self, value).value
        # It also expands the variables in a value. A register hides them, or open sizes would take it seconds.
        if dtype == "int64":
            value = Register(self, value).value
        variable = tirx.Var("v", value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def register(self, initial: Expr) -> Register:
        return Register(self, index(initial))

    def require_index(self, key: Expr, check: Check) -> None:
        """Raise for a key out of range. Not inside threads: an error is its own thread's."""
        error, message = tvm.ir.StringImm(check.error), tvm.ir.StringImm(check.message)
        self.add(tirx.AssertStmt(tirx.all(key >= 0, key < check.entries), error, [message]))

    def close(self) -> tirx.Stmt:
        statements = self._scopes.pop()
        return tirx.SeqStmt(statements) if len(statements) > 1 else (statements or [tirx.Evaluate(0)])[0]

    @contextmanager
    def loop(self, extent: Index, name: str, *, parallel: bool = False) -> Iterator[Index]:
        if isinstance(extent, int) and extent == 1 and not parallel:
            yield 0
            return
        variable = tirx.Var(name, "int64")
        self._scopes.append([])
        yield variable
        body, kind = self.close(), tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        self.add(tirx.For(variable, index(0), index(extent), kind, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self.close()
        self.add(
            tirx.IfThenElse(tirx.const(condition) if isinstance(condition, bool) else condition, body, None)
        )

    @contextmanager
    def as_long_as(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self.close()
        self.add(tirx.While(condition, body))

    @contextmanager
    def on_each_thread(self) -> Iterator[None]:
        """Each thread that is free runs the body, and they share the `claimed` loop in it."""
        self._scopes.append([])
        with self.loop(1, "unused", parallel=True):  # TVM's code generator insists on one.
            pass
        yield
        body = self.close()
        self.add(tirx.AttrStmt(0, "pragma_parallel_launch_point", tirx.const(1, "int32"), body))

    @contextmanager
    def claimed(self, tasks: Index) -> Iterator[Index]:
        """A loop over the tasks that this thread claims, a run at a time. See runtime/c/library/cpu/team.c."""
        claim = tirx.call_extern("int64", "bridge_claim_tasks", index(tasks))
        run = self.register(claim)
        with self.as_long_as(run.value >= 0):
            first, end = self.let(run.value >> index(32)), self.let(run.value & index(2**32 - 1))
            with self.loop(end - first, "task") as number:
                yield self.let(first + number)
            run.set(claim)

    def pieces(self, extent: Index, width: int, name: str = "piece") -> Iterator[tuple[Index, int]]:
        """(start, count) for a loop over whole pieces, then for the remainder. Iterate to the end.

        An open remainder gets a loop too, in the largest steps that always divide it.
        """
        whole, rest = self.let(divide(extent, width)), self.let(modulo(extent, width))
        if not isinstance(whole, int) or whole:
            with self.loop(whole, name) as number:
                yield self.let(number * width), width
        if not isinstance(rest, int):
            step = gcd(extent, width) if isinstance(extent, Size) else 1
            with self.loop(divide(rest, step), name) as number:
                yield self.let(whole * width + number * step), step
        elif rest:
            yield whole * width, rest

    def piece(self, number: Index, extent: int, width: int) -> Iterator[tuple[Index, int]]:
        """(start, count) of the piece with this number, once for each count that it can have."""
        whole, rest = divmod(extent, width)
        if not whole or not rest:
            yield (self.let(number * width), width) if whole else (0, rest)
            return
        with self.when(number < whole):
            yield self.let(number * width), width
        with self.when(number >= whole):
            yield whole * width, rest

    def digits(self, position: Index, *extents: Index) -> list[Index]:
        """A row-major position as an index on each axis."""
        found = []
        for extent in reversed(extents[1:]):
            found.append(self.let(modulo(position, extent)))
            position = self.let(divide(position, extent))
        return [0 if isinstance(extents[0], int) and extents[0] == 1 else position, *reversed(found)]


def axes_of(function: tirx.PrimFunc) -> list[tirx.Var]:
    """A function names the sizes that it takes by the axes' own variables."""
    return [each for each in function.params if not isinstance(each.ty, tirx.BufferType)]


def truncating(code: Expr) -> Expr:
    """Code about sizes, with the only division that LLVM has. No size is negative."""

    def truncated(division: Expr) -> Expr:
        # Only a size that goes unused is divided by zero.
        divisor = division.b if isinstance(division.b, tirx.IntImm) else most(division.b, 1)
        return (tirx.Div if isinstance(division, tirx.FloorDiv) else tirx.Mod)(division.a, divisor)

    return tvm_ffi.structural_map(code, ((tirx.FloorDiv, tirx.FloorMod), truncated), order="post")
