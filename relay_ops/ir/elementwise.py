"""The scalar formula of any elementwise Relax op, read from TVM's own lowering of it.

There is no list of elementwise ops. An op is one if the code that TVM writes for it reads each tensor at
the position that it writes, and uses that position for nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node

Value = TypeVar("Value")


class Step(NamedTuple):
    kind: str
    """Either "operand", "number", a TIR node such as "Add", or an intrinsic such as "exp"."""
    dtype: str
    sources: tuple[int, ...] = ()
    """Earlier steps."""
    number: Any = None
    """The value of a number, or the position of an operand."""


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]

    def evaluate(self, operands: Sequence[Value], apply: Callable[[Step, list[Value]], Value]) -> Value:
        values: list[Value] = []
        for step in self.steps:
            is_operand = step.kind == "operand"
            values.append(
                operands[step.number] if is_operand else apply(step, [values[i] for i in step.sources])
            )
        return values[-1]

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.evaluate(operands, _apply_numpy)

    def element(self, *operands: tirx.Expr) -> tirx.Expr:
        return self.evaluate(operands, apply_scalar)

    @property
    def is_cheap(self) -> bool:
        """Whether it calls no intrinsic and does not divide."""
        return all(step.kind in ("operand", "number") or step.kind in _CHEAP for step in self.steps)


_CHEAP = (
    "Add",
    "Sub",
    "Mul",
    "Min",
    "Max",
    "Cast",
    "Select",
    "EQ",
    "NE",
    "LT",
    "LE",
    "GT",
    "GE",
    "And",
    "Or",
    "Not",
)


def _truncated_division(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# TIR's names for what NumPy names otherwise.
_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _truncated_division,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert,
    "Select": np.where,
    "Cast": np.asarray,
    "nearbyint": np.rint,
    "erf": np.vectorize(math.erf, otypes=["float64"]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _numpy_function(kind: str) -> Callable[..., np.ndarray] | None:
    return _NUMPY.get(kind) or (getattr(np, kind) if isinstance(getattr(np, kind, None), np.ufunc) else None)


def _apply_numpy(step: Step, values: list[np.ndarray]) -> np.ndarray:
    function = _numpy_function(step.kind)
    return np.asarray(step.number if function is None else function(*values)).astype(step.dtype)


def apply_scalar(step: Step, values: list[tirx.Expr]) -> tirx.Expr:
    if step.kind == "number":
        return tirx.const(step.number, step.dtype)
    if step.kind == "Cast":
        return tirx.Cast(step.dtype, *values)
    return getattr(tirx, "abs" if step.kind == "fabs" else step.kind)(*values)


class _NotElementwiseError(Exception):
    pass


_PROBE_SHAPE = (2, 3, 5)
_formulas: dict[tuple[Any, ...], Formula | None] = {}


def formula_of(node: Node) -> Formula | None:
    """The formula of a call to one of Relax's own ops, or None if it is not elementwise."""
    call = node.value
    if not isinstance(call, relax.Call) or node.qnn or not node.is_tensor or not node.inputs:
        return None
    if not all(each.is_tensor for each in node.inputs) or not _broadcasts(node):
        return None
    options = [call.attrs, *(arg for arg in call.args if not isinstance(arg.ty, relax.TensorType))]
    key = (node.op, tvm_ffi.StructuralKey(options), *(each.dtype for each in node.inputs))
    if key not in _formulas:
        _formulas[key] = _probe(node)
    return _formulas[key]


def _broadcasts(node: Node) -> bool:
    try:
        return np.broadcast_shapes(*(each.shape for each in node.inputs)) == node.shape
    except ValueError:
        return False


def _probe(node: Node) -> Formula | None:
    """Lower the op for a shape of our own, on which no layout change can pass for the identity."""
    if _names_an_axis(node.call):
        return None
    operands = [relax.Var("operand", relax.TensorType(_PROBE_SHAPE, each.dtype)) for each in node.inputs]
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
        return _read(function, [arguments.get(each) for each in operands])
    except _NotElementwiseError:
        return None


def _names_an_axis(call: relax.Call) -> bool:
    """Such an op may do nothing to the probe's shape and yet move the elements of the real one."""
    shaped = any(isinstance(arg, relax.ShapeExpr | relax.Tuple) for arg in call.args)
    return shaped or any(hasattr(call.attrs, name) for name in ("axis", "axes", "layout", "repeats"))


def _read(function: tirx.PrimFunc, operands: list[tirx.Var | None]) -> Formula:
    steps: list[Step] = []
    stored: dict[tirx.Var, int] = {}

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def require_position(buffer: tirx.Var, indices: Sequence[tirx.Expr], position: list[tirx.Var]) -> None:
        in_place = len(indices) == len(position) and all(
            a.same_as(b) for a, b in zip(indices, position, strict=True)
        )
        if not in_place or tuple(map(int, buffer.shape)) != _PROBE_SHAPE:
            raise _NotElementwiseError

    def visit(expr: tirx.Expr, position: list[tirx.Var]) -> int:
        kind, dtype = type(expr).__name__, str(expr.ty)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return add(Step("number", dtype, number=expr.value))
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
        if _numpy_function(kind) is None:
            raise _NotElementwiseError
        return add(Step(kind, dtype, tuple(visit(part, position) for part in parts)))

    for index, buffer in enumerate(operands):
        if buffer is not None:
            stored[buffer] = add(Step("operand", str(buffer.dtype), number=index))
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
    return Formula(tuple(steps[: stored[function.params[-1]] + 1]))


def divides_integers(node: Node) -> bool:
    return node.op in ("divide", "floor_divide", "mod", "floor_mod") and "int" in node.dtype


def may_trap(node: Node) -> bool:
    """A processor traps on an integer division by zero, and on that of the least integer by -1."""
    if not divides_integers(node):
        return False
    divisor = node.inputs[1]
    return not divisor.is_constant or bool(np.isin(divisor.data, (0, -1)).any())


def is_pointwise(node: Node) -> bool:
    return isinstance(node.qnn, qnn.PointwiseOp) or formula_of(node) is not None


def evaluate(node: Node, *operands: np.ndarray) -> np.ndarray:
    """A QNN op or an elementwise op, on arrays."""
    definition = node.qnn or formula_of(node)
    assert definition is not None
    return definition.reference(*operands)
