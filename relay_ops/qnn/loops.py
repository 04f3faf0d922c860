"""Plain loops, for the lowering of an op that no tensor expression can state."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from bridge.relay_ops.qnn.base import Type
from bridge.relay_ops.sizes import Size


def repeat(count: Any, body: Callable[[tirx.Var], tirx.Stmt | Sequence[tirx.Stmt]]) -> tirx.Stmt:
    at = tirx.Var("at", "int64")
    return tirx.For(at, _index(0), _index(count), tirx.ForKind.SERIAL, in_order(body(at)))


def in_order(statements: tirx.Stmt | Sequence[tirx.Stmt]) -> tirx.Stmt:
    if isinstance(statements, tirx.Stmt):
        return statements
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(list(statements))


def load(buffer: tirx.Var, *position: Any) -> tirx.Expr:
    return tirx.BufferLoad(buffer, list(map(_index, position)))


def store(buffer: tirx.Var, position: Sequence[Any], value: tirx.Expr) -> tirx.Stmt:
    return tirx.BufferStore(buffer, value, list(map(_index, position)))


def by_loops(
    body: Callable[..., tirx.Stmt], operands: Sequence[te.Tensor], result: Type, *spare: Type
) -> te.Tensor:
    """`body` takes the buffers of the operands, of the result and of the spare tensors."""
    outputs = [
        tirx.decl_buffer(list(map(_index, each.shape)), each.dtype, f"output{number}")
        for number, each in enumerate((result, *spare))
    ]
    inputs = [
        tirx.decl_buffer(each.shape, each.dtype, f"input{number}") for number, each in enumerate(operands)
    ]
    shapes = [list(buffer.shape) for buffer in outputs]
    tensors = te.extern(shapes, operands, lambda ins, outs: body(*ins, *outs), "loops", None, inputs, outputs)
    return tensors[0] if spare else tensors


def _index(value: Any) -> tirx.Expr:
    if isinstance(value, int):
        return tirx.IntImm("int64", value)
    return (value.asobject() if isinstance(value, Size) else value).astype("int64")
