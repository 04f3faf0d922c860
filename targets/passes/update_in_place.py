"""Update a session's state where it lies, wherever a call only adds to a tensor or puts a few slices into it.

A tensor that grows is stored with the growing axis first. Appending then writes past its end and moves nothing, so
a call that fails has changed nothing that counts.
"""

import tvm
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.rewriting import Builder, empty_module
from bridge.relay_ops.ir.state import NO_STATE, State, ends_of, joined, phases_of
from bridge.relay_ops.ir.views import inverse, simplify_views

Order = tuple[int, ...]


def update_in_place(mod: tvm.IRModule) -> tvm.IRModule:
    graphs = list(map(Graph, phases_of(mod)))
    orders: dict[tuple[str, int], Order] = {}
    for graph in graphs:
        for old, new in _updates(graph).items():
            if new.op == "concat":
                axes = range(rank := len(old.shape))
                orders[old.layer, rank] = tuple(sorted(axes, key=lambda at: at != axes[int(new.attrs.axis)]))
    return joined([_rewritten(graph, orders) for graph in graphs])


def _state_of(graph: Graph) -> tuple[State, list[Node], list[Node]]:
    _, reads, _, leaves = ends_of(graph)
    return State.of(graph.mod) or NO_STATE, reads, leaves


def _updates(graph: Graph) -> dict[Node, Node]:
    """By a parameter, the op on it that gives the same tensor of the next state."""
    state, reads, leaves = _state_of(graph)
    return {
        old: new
        for old, name, new in zip(reads, state.leaves, leaves, strict=False)
        if old.layer == name
        and new.inputs[:1] == [old]
        and (
            new.op == "concat"
            or (isinstance(new.qnn, qnn.Put) and old.uses == 1 and old not in new.inputs[1:])
        )
    }


def _rewritten(graph: Graph, orders: dict[tuple[str, int], Order]) -> tvm.IRModule:
    state, reads, leaves = _state_of(graph)
    updates = {new: old for old, new in _updates(graph).items()}
    moved = {node: order for node in reads if (order := orders.get((node.layer, len(node.shape))))}
    parameters = [
        relax.Var(node.layer, relax.TensorType([node.shape[at] for at in moved[node]], node.dtype))
        if node in moved
        else node.expr
        for node in graph.parameters
    ]
    empty = empty_module(parameters, returns_tuple=True, attrs=graph.mod["main"].attrs)
    builder = Builder(Graph(empty), [simplify_views])
    stored = dict(zip(graph.parameters, builder.parameters, strict=True))

    def permuted(value: relax.Expr, order: Order | None) -> Node:
        return builder.emit(relax.op.permute_dims(value, order) if order else value)

    def find(node: Node) -> Node:
        return builder.emit(node.expr) if node.is_constant else new[node]

    new = {node: permuted(own.expr, inverse(moved.get(node, ()))) for node, own in stored.items()}
    for node in graph.nodes:
        builder.layer, old, inputs = node.layer, updates.get(node), list(map(find, node.inputs))
        if old is not None and isinstance(node.qnn, qnn.Put) and old not in moved:
            new[node] = builder.emit(qnn.PutInPlace(node.qnn.axis)(*(each.expr for each in inputs)))
        elif old in moved and node.op == "concat" and int(node.attrs.axis) % len(node.shape) == moved[old][0]:
            parts = [each.expr for each in inputs[1:]]
            more = permuted(
                parts[0] if len(parts) == 1 else relax.op.concat(parts, moved[old][0]), moved[old]
            )
            new[node] = permuted(qnn.Append()(stored[old].expr, more.expr), inverse(moved[old]))
        else:
            new[node] = builder.copy(node, inputs)
    outputs = list(map(find, graph.outputs))
    for at, name in enumerate(state.leaves, len(outputs) - len(leaves)):
        outputs[at] = permuted(outputs[at].expr, orders.get((name, len(outputs[at].shape))))
    return builder.finish(outputs)
