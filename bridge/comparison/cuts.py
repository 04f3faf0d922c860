"""Where a model is cut into layers, and the module that runs every layer on inputs of its own.

The cuts are made before `to_qnn`, where each value is still one that the source computes too.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import is_pointwise
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.traits import Trait


@dataclass(frozen=True)
class Cut:
    node: Node
    layer: str
    op: str
    expected: np.ndarray
    """The source's value."""
    is_native: bool = True
    """Whether the source computed it with the model's own op."""
    coarseness: int = 1
    """How many ordinary steps count as one, where the source itself rounds coarsely."""


@dataclass(frozen=True)
class Trace:
    """One run of the source."""

    source: str
    graph: Graph
    inputs: list[np.ndarray]
    cuts: list[Cut]
    outputs: list[np.ndarray]


def choose_cuts(graph: Graph, visible: Collection[relax.Expr]) -> dict[Node, Node]:
    """Each value that ends a layer, with the layer's main op. `visible` are those that the source can show.

    A layer ends in codes; or in float, at a dynamic quantization, an output or a product that stays float.
    """
    varying = set(graph.parameters)
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            varying.add(node)

    def can_end(node: Node) -> bool:
        return node.expr in visible and node in varying and node.is_tensor and node.op != "parameter"

    ends = {node for node in graph.outputs if node.dtype not in ("int64", "bool")}
    for node in graph.nodes:
        if isinstance(node.qnn, qnn.Quantize):
            ends.add(node)
        elif isinstance(node.qnn, qnn.ChooseParams | qnn.DynamicQuantize):
            ends.add(_before_moves(node.inputs[0]))
        elif _is_quantized_product(node):
            ends.update([last for last in _float_epilogue(graph, node, varying) if can_end(last)][-1:])
    chosen = [node for node in graph.nodes if node in ends and can_end(node)]
    boundary = {*chosen, *graph.parameters}
    return {node: _main_op(node, boundary, varying) for node in chosen}


def _before_moves(node: Node) -> Node:
    while node.has(Trait.VIEW) and node.inputs[0].is_tensor:
        node = node.inputs[0]
    return node


def _is_quantized_product(node: Node) -> bool:
    has_codes = any(_before_moves(operand).has(Trait.DEQUANTIZES) for operand in node.inputs)
    return node.has(Trait.PRODUCT) and (has_codes or node.qnn is not None)


def _float_epilogue(graph: Graph, product: Node, varying: set[Node]) -> list[Node]:
    """The product with its scales, bias and activation. Nothing, if these run on into a quantize."""
    stage, node, is_own = [product], product, True
    while node.uses == 1 and graph.users[node]:
        (user,) = graph.users[node]
        if isinstance(user.qnn, qnn.Quantize):
            return []
        if not user.has(Trait.VIEW) and not is_pointwise(user):
            break
        # A residual add belongs to the next layer. A zero point's correction, which is an integer, does not.
        others = [
            operand
            for operand in user.inputs
            if operand is not node and operand in varying and operand.dtype != "int32"
        ]
        is_own = is_own and user.qnn is None and all(operand.size < node.size for operand in others)
        stage += [user] * is_own
        node = user
    return stage


def _main_op(end: Node, boundary: set[Node], varying: set[Node]) -> Node:
    """The nearest product in the layer; else the nearest op that computes; else the nearest that moves."""
    inside, pending = {end: None}, deque([end])
    while pending:
        for source in pending.popleft().inputs:
            if source in varying and source not in boundary and source not in inside:
                inside[source] = None
                pending.append(source)

    def rank(node: Node) -> int:
        if node.has(Trait.PRODUCT):
            return 0
        return 3 if node.has(Trait.QUANTIZES | Trait.DEQUANTIZES) else 1 + node.has(Trait.VIEW)

    return min(inside, key=rank)


def cut_apart(trace: Trace) -> tvm.IRModule:
    """`main` takes the inputs and then the source's value at each cut, and returns its own value at each."""
    graph = trace.graph
    fed = {cut.node: relax.Var(f"layer {index}", cut.node.expr.ty) for index, cut in enumerate(trace.cuts)}
    parameters = [*(parameter.expr for parameter in graph.parameters), *fed.values()]
    empty = relax.Function(parameters, relax.BlockBuilder().normalize(relax.Tuple(parameters)))
    builder = Builder(Graph(tvm.IRModule({"main": empty.with_attr("global_symbol", "main")})))
    computed: dict[Node, Node] = {}
    for node in graph.nodes:
        sources = [
            fed[operand] if operand in fed else computed.get(operand, operand).expr for operand in node.inputs
        ]
        computed[node] = builder.emit(node.on(*sources), node.layer)
    return builder.finish([computed[node] for node in fed])
