"""Any chain of elementwise ops on one 8-bit tensor becomes one qnn.lookup."""

from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from bridge.passes.fold_constants import scalar_value
from bridge.passes.form_epilogue import byte_output, clamp_bounds
from bridge.passes.sink_dequantize import only_selects
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import evaluate, may_trap, relax_formula
from bridge.relay_ops.ir.graph import Node, bottom_up
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.quantization import BYTE_DTYPES


@dataclass(frozen=True)
class _Table:
    """A value as a function of `source`, or of nothing if it is a scalar constant."""

    source: Node | None
    entries: np.ndarray
    layer: str | None = None
    """The first layer that does more than change the scale."""
    is_cheap: bool = True


def fold_tables(node: Node, builder: Builder) -> Node | None:
    if byte_output(node) is None or (table := _tabulate(node)) is None or table.source is None:
        return None
    source = table.source
    low, high = _code_range(source)
    codes = np.arange(low, high + 1)
    results = table.entries[codes]
    if node.dtype == source.dtype and np.array_equal(results, codes):
        return source
    if node.dtype == source.dtype and np.array_equal(results, np.clip(codes, results[0], results[-1])):
        return builder.emit(relax.op.clip(source.expr, int(results[0]), int(results[-1])), table.layer)
    return builder.emit(qnn.Lookup(table.entries)(source.expr), table.layer)


def fold_float_tables(node: Node, builder: Builder) -> Node | None:
    """Tabulate a function of codes whose result is float, unless a few multiplies and adds are as fast."""
    if not node.is_tensor or node.dtype != "float32" or (table := _tabulate(node)) is None:
        return None
    already = isinstance(node.qnn, qnn.Lookup) and node.inputs[0] is table.source
    if table.source is None or table.is_cheap or already:
        return None
    return builder.emit(qnn.Lookup(table.entries)(table.source.expr), table.layer)


def _operand(node: Node) -> _Table | None:
    if not node.is_tensor:
        return None
    if (value := scalar_value(node)) is not None:
        return _Table(None, value)
    if node.dtype not in BYTE_DTYPES:
        return _tabulate(node)
    # Codes that are themselves a table of other codes are seen through, so that tables compose.
    composed = _tabulate(node) if node.op in ("qnn.lookup", "clip") else None
    return replace(composed, is_cheap=True) if composed else _Table(node, qnn.all_codes(node.dtype))


def _is_uniform(node: Node) -> bool:
    if isinstance(node.qnn, qnn.PointwiseOp):
        return node.qnn.uniform
    return relax_formula(node) is not None and not may_trap(node)  # A table could not raise the error.


@bottom_up(lambda node: node.inputs if _is_uniform(node) else ())
def _tabulate(node: Node) -> _Table | None:
    if not _is_uniform(node):
        return None
    formula, operands = relax_formula(node), []
    for other in node.inputs:
        if (operand := _operand(other)) is None:
            return None
        operands.append(operand)
    sources = {operand.source for operand in operands} - {None}
    if len(sources) != 1 or (source := sources.pop()) is None or source.shape != node.shape:
        return None
    entries = np.broadcast_to(evaluate(node, *(operand.entries for operand in operands)), 256)
    rescales = isinstance(node.qnn, qnn.Quantize | qnn.Dequantize)
    layers = [operand.layer for operand in operands if operand.layer is not None] + (
        [] if rescales else [node.layer]
    )
    is_cheap = (formula.is_cheap if formula else rescales) and all(operand.is_cheap for operand in operands)
    return _Table(source, entries, layers[0] if layers else None, is_cheap)


@bottom_up(lambda node: node.inputs if node.op == "concat" else node.inputs[: only_selects(node)])
def _code_range(node: Node) -> tuple[int, int]:
    """Bounds on the codes that a node can hold."""
    limits = np.iinfo(node.dtype)
    if only_selects(node):
        return _code_range(node.inputs[0])
    if node.op == "concat":
        lows, highs = zip(*map(_code_range, node.inputs), strict=True)
        return min(lows), max(highs)
    if isinstance(node.qnn, qnn.Quantize | qnn.Requantize | qnn.Add | qnn.Mul):
        return node.qnn.output.low, node.qnn.output.high
    if isinstance(node.qnn, qnn.Lookup):
        return int(node.qnn.table.min()), int(node.qnn.table.max())
    low, high = np.clip(clamp_bounds(node) or (limits.min, limits.max), limits.min, limits.max)
    return int(low), int(high)
