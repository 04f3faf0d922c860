"""Spell out the ops that hold a loop, for a target or an export that has none."""

import numpy as np
from tvm import relax

from bridge.passes.operands import dequantize_accumulators, uncenter
from bridge.relay_ops import qnn
from bridge.relay_ops.cells import MOST_GATES, VARIABLES
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.formula import Step
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.views import slice_axis
from bridge.relay_ops.qnn.recurrence import QUANTIZE_STATE

op = relax.op
MAX_STEPS = 4096
_OPS = {
    "Add": op.add,
    "Sub": op.subtract,
    "Mul": op.multiply,
    "Max": op.maximum,
    "sigmoid": op.sigmoid,
    "tanh": op.tanh,
}


def unroll_recurrence(node: Node, builder: Builder) -> relax.Expr | None:
    if not isinstance(layer := node.qnn, qnn.Recurrence):
        return None
    gates, state, weights, bias, *lengths = node.inputs
    (steps, batch, _), units = gates.shape, weights.shape[1]
    if steps > MAX_STEPS:
        raise UnsupportedModelError(
            f"{node.layer!r} has {steps:,} steps. Only a CPU runs them as a loop, and at most {MAX_STEPS:,} are "
            "unrolled; import the model for a part of the sequence"
        )

    def row(tensor: Node, at: int) -> Node:
        return builder.emit(op.reshape(slice_axis(tensor, 0, at, at + 1), tensor.shape[1:]))

    def apply(step: Step, sources: list[relax.Expr]) -> relax.Expr:
        if step.kind in ("number", "fence"):
            return sources[0] if sources else qnn.constant(np.float32(step.value))
        return builder.emit(_OPS[step.kind](*sources)).expr

    values = [row(state, min(at, state.shape[0] - 1)).expr for at in range(len(VARIABLES))]
    rows = [slice(stage.gates.start * units, stage.gates.stop * units) for stage in layer.cell.stages]
    owned = [
        [builder.emit(slice_axis(each, 0, own.start, own.stop)) for each in (weights, bias)] for own in rows
    ]
    sequence = {}
    for step in range(steps)[:: -1 if layer.is_reversed else 1]:
        from_input = row(gates, step)
        for stage, own, (matrix, shift) in zip(layer.cell.stages, rows, owned, strict=True):
            source = values[VARIABLES.index(stage.source)]
            product = builder.emit(op.add(_product(layer, source, matrix, own, builder), shift.expr))
            parts = [source] * (2 * MOST_GATES)
            for number, gate in enumerate(stage.gates):
                parts[gate] = slice_axis(from_input, 1, gate * units, (gate + 1) * units)
                parts[MOST_GATES + gate] = slice_axis(product, 1, number * units, (number + 1) * units)
            for name, formula in stage.assignments.items():
                at, new = VARIABLES.index(name), formula.evaluate([*parts, *values], [], apply)
                for each in lengths:
                    is_live = op.greater(
                        op.reshape(each.expr, (batch, 1)), qnn.constant(np.array(step, each.dtype))
                    )
                    new = builder.emit(op.where(is_live, new, values[at])).expr
                values[at] = new
        sequence[step] = values[0]
    results = [*(sequence[step] for step in range(steps)), *values[: state.shape[0]]]
    return op.reshape(op.concat(results), node.shape)


def _product(
    layer: qnn.Recurrence, source: relax.Expr, weights: Node, rows: slice, builder: Builder
) -> relax.Expr:
    if weights.dtype == "float32":
        return op.matmul(source, op.permute_dims(weights.expr))
    chosen = builder.emit(qnn.ChooseParams(0, layer.high)(source)).expr
    scale, zero = (builder.emit(each).expr for each in qnn.scale_and_zero_point(chosen))
    dense = qnn.Dense(0, layer.zero_point[rows, None])
    sums = qnn.constant(dense.centered_weights(weights.data).sum(1, dtype="int32"))
    accumulator = uncenter(dense(QUANTIZE_STATE(source, scale, zero), weights.expr), zero, sums)
    return op.multiply(dequantize_accumulators(accumulator, layer.scale[rows], 1), scale)


def unroll_bag(node: Node, builder: Builder) -> relax.Expr | None:
    """Every bag looks at every key, so the work grows with the product of their numbers."""
    if not isinstance(node.qnn, qnn.EmbeddingBag):
        return None
    table, keys, starts, lengths, *gains = node.inputs
    rows = op.take(table.expr, keys.expr, 0)
    if table.dtype == "uint8":
        codes, parameters = np.split(table.data, [node.shape[1]], 1)
        columns = (codes, *np.split(parameters.copy().view("float32"), 2, 1))
        taken, scale, offset = (op.take(qnn.constant(each), keys.expr, 0) for each in columns)
        rows = op.add(op.multiply(op.astype(taken, "float32"), scale), offset)
    for each in gains:
        rows = op.multiply(rows, op.reshape(each.expr, (-1, 1)))
    at = op.subtract(qnn.constant(np.arange(keys.size, dtype=starts.dtype)), op.reshape(starts.expr, (-1, 1)))
    at, counts = builder.emit(at).expr, builder.emit(op.reshape(lengths.expr, (-1, 1))).expr
    zero = qnn.constant(np.zeros((), starts.dtype))
    is_member = op.logical_and(op.greater_equal(at, zero), op.less(at, counts))
    if not node.qnn.takes_maximum:
        return op.matmul(op.astype(is_member, "float32"), rows)
    members = op.where(op.expand_dims(is_member, -1), rows, qnn.constant(np.float32(-np.inf)))
    return op.where(op.greater(counts, zero), op.max(members, [1]), qnn.constant(np.float32(0)))
