"""Find the quantized ops that a captured graph spells out in arithmetic, and put the ops themselves there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from bridge.frontend.pytorch.primitives import aten, decomposed

Constants = Mapping[str, Tensor]
_SHIFT = 128


def respell(graph: fx.Graph, constants: Constants) -> None:
    """Each match changes its last node in place, and leaves the others dead."""
    for node in list(graph.nodes):
        if node.target is aten.sub.Tensor:
            _unshift_product(node, constants)
        elif node.target is aten.mul.Tensor:
            _round_trip_by_token(node, constants)


def _unshift_product(node: fx.Node, constants: Constants) -> None:
    """(a + 128) @ b - 128 * sum(b) is a @ b. torchao computes the first on some CPUs."""
    product, excess = node.args
    shifted, weights = _operands(product, aten._int_mm.default, 2)
    (total,) = _operands(shifted, aten._to_copy.default, 1)
    widened, shift = _operands(total, aten.add.Tensor, 2)
    (codes,) = _operands(widened, aten._to_copy.default, 1)
    if codes is None or list(map(_dtype, (codes, widened, shifted))) != [
        torch.int8,
        torch.int32,
        torch.uint8,
    ]:
        return
    matrix, sums = _constant(weights, constants), _constant(excess, constants)
    if matrix is None or sums is None or not _is_number(shift, _SHIFT, constants):
        return
    if torch.equal(sums, _SHIFT * matrix.sum(0, keepdim=True, dtype=torch.int32)):
        node.target, node.args = product.target, (codes, weights)


def _round_trip_by_token(node: fx.Node, constants: Constants) -> None:
    """(clamp(round(x * (1 / s)) + z) - z) * s, as torchao's QAT and its ops' decompositions have it."""
    centered, scale = node.args
    clamped, zero = _operands(centered, aten.sub.Tensor, 2)
    casts = set()
    while clamped is not None and clamped.target is aten._to_copy.default:
        casts.add(_dtype(clamped))
        clamped = clamped.args[0]
    steps, low, high = _operands(clamped, aten.hardtanh.default, 3)
    rounded, added = _operands(steps, aten.add.Tensor, 2)
    (scaled,) = _operands(rounded, aten.round.default, 1)
    x, inverse = _operands(scaled, aten.mul.Tensor, 2)
    reciprocal, one = _operands(inverse, aten.mul.Tensor, 2)
    (divisor,) = _operands(reciprocal, aten.reciprocal.default, 1)
    if divisor is None or not _is_number(one, 1, constants) or not _shape(x):
        return
    if {_shape(parameter) for parameter in (scale, divisor, zero, added)} != {(*_shape(x)[:-1], 1)}:
        return
    (whole,), (also,) = (_operands(parameter, aten._to_copy.default, 1) for parameter in (zero, added))
    if whole is None or also is None or _dtype(whole).is_floating_point:
        return
    dtype, codes = (torch.int8, range(-128, 128)) if low < 0 else (torch.uint8, range(256))
    agree = _unshaped(scale) is _unshaped(divisor) and _unshaped(whole) is _unshaped(also)
    is_exact = _dtype(x) == _dtype(node) == torch.float32 and casts <= {dtype, torch.int32, torch.float32}
    if agree and is_exact and low in codes and high in codes:
        parameters = (scale, zero, int(low), int(high), dtype)
        with node.graph.inserting_before(node):
            quantize = node.graph.call_function(decomposed.quantize_per_token.default, (x, *parameters))
        quantize.meta = node.meta | {"val": node.meta["val"].to(dtype)}
        node.target = decomposed.dequantize_per_token.default
        node.args = (quantize, *parameters, torch.float32)


def _operands(node: fx.Node | None, op: Any, count: int) -> tuple[Any, ...]:
    """None for each, if the node is missing or is another op."""
    return node.args if node is not None and node.target is op else (None,) * count


def _unshaped(node: fx.Node) -> fx.Node:
    while node.target is aten.reshape.default:
        node = node.args[0]
    return node


def _constant(node: fx.Node, constants: Constants) -> Tensor | None:
    if node.target is aten.permute.default and node.args[0].op == "get_attr":
        return constants[node.args[0].target].permute(node.args[1])
    return constants[node.target] if node.op == "get_attr" else None


def _is_number(node: fx.Node, number: int, constants: Constants) -> bool:
    found = _constant(node, constants)
    return found is not None and not found.ndim and found.item() == number


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(node.meta.get("extents") or node.meta["val"].shape)
