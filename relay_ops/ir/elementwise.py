"""The formula of any elementwise op. That of one of Relax's own is read from TVM's lowering of it.

There is no list of elementwise ops. An op is one if the code that TVM writes for it reads each tensor at
the position that it writes, and uses that position for nothing else.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.formula import Formula, Step
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.scalar import in_numpy, numpy_function
from bridge.relay_ops.sizes import broadcast_shapes


class _NotElementwiseError(Exception):
    pass


_PROBE_SHAPE = (2, 3, 5)
_formulas: dict[tuple[Any, ...], Formula | None] = {}


def formula_of(node: Node) -> Formula | None:
    """None if the op is not elementwise."""
    if isinstance(node.qnn, qnn.PointwiseOp):
        return node.qnn.traced([qnn.Type(operand.shape, operand.dtype) for operand in node.inputs])
    return relax_formula(node)


def relax_formula(node: Node) -> Formula | None:
    """None unless the node is a call to one of Relax's own elementwise ops."""
    call = node.value
    if not isinstance(call, relax.Call) or node.qnn or not node.is_tensor or not node.inputs:
        return None
    if not all(operand.is_tensor for operand in node.inputs) or not _broadcasts(node):
        return None
    options = [call.attrs, *(arg for arg in call.args if not isinstance(arg.ty, relax.TensorType))]
    key = (node.op, tvm_ffi.StructuralKey(options), *(operand.dtype for operand in node.inputs))
    if key not in _formulas:
        _formulas[key] = _probe(node)
    return _formulas[key]


def _broadcasts(node: Node) -> bool:
    try:
        return broadcast_shapes(*(operand.shape for operand in node.inputs)) == node.shape
    except ValueError:
        return False


def _probe(node: Node) -> Formula | None:
    """Lower the op for a shape of our own, on which no layout change can pass for the identity."""
    if _names_an_axis(node.call):
        return None
    operands = [
        relax.Var("operand", relax.TensorType(_PROBE_SHAPE, operand.dtype)) for operand in node.inputs
    ]
    builder = relax.BlockBuilder()
    try:
        call = builder.normalize(node.on(*operands))
        lowered = call.op.get_attr("FLegalize")(builder, call)
    except (tvm.error.InternalError, ValueError, TypeError, AssertionError):
        return None  # The op has no lowering for this shape; an elementwise one takes any.
    if not isinstance(lowered, relax.Call) or str(lowered.op.name) != "relax.call_tir":
        return None
    function = builder.get()[lowered.args[0]]
    arguments = dict(zip(lowered.args[1].fields, function.params, strict=False))
    try:
        return _read(function, [arguments.get(argument) for argument in operands])
    except _NotElementwiseError:
        return None


def _names_an_axis(call: relax.Call) -> bool:
    """Such an op may do nothing to the probe's shape and yet move the elements of the real one."""
    shaped = any(isinstance(arg, relax.ShapeExpr | relax.Tuple) for arg in call.args)
    return shaped or any(hasattr(call.attrs, name) for name in ("axis", "axes", "layout", "repeats"))


def _read(function: tirx.PrimFunc, operands: list[tirx.Var | None]) -> Formula:
    stored: dict[tirx.Var, Step] = {}

    def require_position(buffer: tirx.Var, indices: Sequence[tirx.Expr], position: list[tirx.Var]) -> None:
        in_place = len(indices) == len(position) and all(
            a.same_as(b) for a, b in zip(indices, position, strict=True)
        )
        if not in_place or tuple(map(int, buffer.shape)) != _PROBE_SHAPE:
            raise _NotElementwiseError

    def visit(expr: tirx.Expr, position: list[tirx.Var]) -> Step:
        kind, dtype = type(expr).__name__, str(expr.ty)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return Step("number", dtype, value=expr.value)
        if isinstance(expr, tvm.ir.TensorLoad):
            require_position(expr.source, expr.indices, position)
            return stored[expr.source]
        if isinstance(expr, tvm.ir.Call):
            kind, parts = str(expr.op.name).split(".")[-1].replace("if_then_else", "Select"), list(expr.args)
        else:
            fields = {"Select": ("condition", "true_value", "false_value"), "Cast": ("value",)}.get(
                kind, "ab"
            )
            parts = [getattr(expr, field) for field in fields if hasattr(expr, field)]
        if numpy_function(kind) is None:
            raise _NotElementwiseError
        return Step(kind, dtype, tuple(visit(part, position) for part in parts))

    for index, buffer in enumerate(operands):
        if buffer is not None:
            stored[buffer] = Step("operand", str(buffer.dtype), value=index)
    body = function.body.block.body
    for statement in body if isinstance(body, tirx.SeqStmt) else [body]:
        while isinstance(statement, tirx.For):
            statement = statement.body
        store = getattr(getattr(statement, "block", None), "body", None)
        if not isinstance(store, tirx.BufferStore):
            raise _NotElementwiseError
        position = [axis.var for axis in statement.block.iter_vars]
        require_position(store.buffer, store.indices, position)
        stored[store.buffer] = visit(store.value, position)
    return Formula.of(stored[function.params[-1]])


def divides_integers(node: Node) -> bool:
    return node.op in ("divide", "floor_divide", "mod", "floor_mod") and "int" in node.dtype


def may_trap(node: Node) -> bool:
    """A processor traps on an integer division by zero, and on that of the least integer by -1."""
    if not divides_integers(node):
        return False
    divisor = node.inputs[1]
    return not divisor.is_constant or bool(np.isin(divisor.data, (0, -1)).any())


def is_pointwise(node: Node) -> bool:
    return isinstance(node.qnn, qnn.PointwiseOp) or relax_formula(node) is not None


def evaluate(node: Node, *operands: np.ndarray) -> np.ndarray:
    """A QNN op or an elementwise op, on arrays."""
    if node.qnn:
        return node.qnn.reference(*operands)
    formula = relax_formula(node)
    assert formula is not None
    return in_numpy(formula, *operands)
