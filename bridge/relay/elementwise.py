"""Any elementwise op, from the scalar formula that TVM lowers it to."""

import numpy as np

from bridge.relay.program import Expr, call, cast, constant
from bridge.relay.writing import NoRelayFormError, RelayWriter, writes
from bridge.relay_ops import qnn
from bridge.relay_ops.formula import Step
from bridge.relay_ops.ir.elementwise import relax_formula
from bridge.relay_ops.ir.graph import Node

_SAME_NAME = """
    acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isnan log log10 log2 rsqrt sigmoid sin sinh
    sqrt tan tanh trunc
"""
_RELAY_NAMES = {name: name for name in _SAME_NAME.split()} | {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Mod": "mod",
    "FloorDiv": "floor_divide",
    "FloorMod": "floor_mod",
    "Min": "minimum",
    "Max": "maximum",
    "EQ": "equal",
    "NE": "not_equal",
    "LT": "less",
    "LE": "less_equal",
    "GT": "greater",
    "GE": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Not": "logical_not",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "BitwiseNot": "bitwise_not",
    "LShift": "left_shift",
    "RShift": "right_shift",
    "Select": "where",
    "fabs": "abs",
    "fmod": "mod",
    "pow": "power",
}


def round_to_even(value: Expr, dtype: str = "float32") -> Expr:
    """Relay's own `round` takes ties away from zero."""
    half, rounded = constant(0.5, dtype), call("round", value)
    is_tie = call("equal", call("abs", call("subtract", value, rounded)), half)
    halved = call("round", call("multiply", value, half))
    return call("where", is_tie, call("add", halved, halved), rounded)


def _step(step: Step, values: list[Expr]) -> Expr:
    if step.kind == "number":
        return constant(step.value, step.dtype)
    if step.kind == "Cast":
        return cast(values[0], step.dtype)
    if step.kind == "reinterpret":
        return call("reinterpret", values[0], dtype=step.dtype)
    if step.kind == "nearbyint":
        return round_to_even(values[0], step.dtype)
    if step.kind not in _RELAY_NAMES:
        raise NoRelayFormError(f"Relay has no {step.kind}")
    name = _RELAY_NAMES[step.kind]
    return call(name.replace("bitwise", "logical") if step.dtype == "bool" else name, *values)


def by_formula(node: Node, writer: RelayWriter) -> Expr:
    formula = relax_formula(node)
    if formula is None:
        raise NoRelayFormError("it has no Relay form")
    result = formula.evaluate(writer.operands(node), [], _step)
    shapes = [node.inputs[step.value].shape for step in formula.steps if step.kind == "operand"]
    return (
        result
        if np.broadcast_shapes(*shapes) == node.shape
        else call("broadcast_to", result, shape=node.shape)
    )


@writes(qnn.Widen.name, qnn.Narrow.name)
def _half_cast(node: Node, writer: RelayWriter) -> Expr:
    """bfloat16 keeps its integer steps, which need no support for the type. A table is held as bits."""
    op, (source,) = node.qnn, node.inputs
    assert isinstance(op, qnn.Widen | qnn.Narrow)
    if op.dtype == "bfloat16":
        return op.traced([qnn.Type(source.shape, source.dtype)]).evaluate([writer[source]], [], _step)
    data = writer[source]
    return cast(call("reinterpret", data, dtype=op.dtype) if source.dtype == "uint16" else data, node.dtype)


# Toolchains match these two by name.


@writes("nn.relu")
def _relu(node: Node, writer: RelayWriter) -> Expr:
    return call("nn.relu", *writer.operands(node))


@writes("clip")
def _clip(node: Node, writer: RelayWriter) -> Expr:
    low, high = (float(argument.value) for argument in node.call.args[1:])
    if not -(2**31) < low <= high < 2**31:
        return by_formula(node, writer)
    return call("clip", *writer.operands(node), a_min=low, a_max=high)
