"""Undo the shift of int8 codes to uint8 that torchao makes on some CPUs, so that a model imports alike on all.

(a + 128) @ b - 128 * sum(b) is a @ b.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from bridge.frontend.pytorch.primitives import aten

_SHIFT = 128


def unshift_products(graph: fx.Graph, constants: Mapping[str, Tensor]) -> None:
    def constant(node: fx.Node) -> Tensor | None:
        if node.target is aten.permute.default and (source := constant(node.args[0])) is not None:
            return source.permute(node.args[1])
        return constants[node.target] if node.op == "get_attr" else None

    for node in graph.find_nodes(op="call_function", target=aten.sub.Tensor):
        product, excess = node.args
        if product.target is not aten._int_mm.default:
            continue
        shifted = _operands(product.args[0], aten._to_copy.default, torch.uint8)
        terms = shifted and _operands(shifted[0], aten.add.Tensor, torch.int32)
        widened = terms and _operands(terms[0], aten._to_copy.default, torch.int32)
        if not widened or widened[0].meta["val"].dtype != torch.int8:
            continue
        shift, weights, sums = map(constant, (terms[1], product.args[1], excess))
        if shift is None or weights is None or sums is None or shift.ndim or shift != _SHIFT:
            continue
        if torch.equal(sums, _SHIFT * weights.sum(0, keepdim=True, dtype=torch.int32)):
            node.target, node.args = product.target, (widened[0], product.args[1])


def _operands(node: fx.Node, op: Any, dtype: torch.dtype) -> Any:
    return node.args if node.target is op and node.meta["val"].dtype == dtype else None
