"""Write a QNN module as a Relay program, for toolchains on TVM 0.19 or older. No old TVM is needed."""

import tvm

from bridge.passes.fold_constants import fold_constants
from bridge.passes.unroll import unroll_bag, unroll_recurrence
from bridge.refusals import Refusal, refuse_all
from bridge.relay import elementwise, products, quantized, tensors  # noqa: F401  (They fill WRITERS.)
from bridge.relay.program import Expr, constant
from bridge.relay.text import program_text
from bridge.relay.writing import WRITERS, NoRelayFormError, RelayWriter
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.ir.axes import example_sizes, require_optional_axes, with_sizes
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.rewriting import rewrite
from bridge.relay_ops.ir.state import require_stateless
from bridge.relay_ops.ir.views import simplify_views

__all__ = ["to_relay"]


def to_relay(mod: tvm.IRModule) -> str:
    """The module as Relay text, with every constant in its `#[metadata]` section."""
    if not isinstance(mod, tvm.IRModule) or "main" not in mod:
        raise InputError(
            "bridge.to_relay takes the IRModule that from_pytorch_quantized or from_onnx_quantized returns, "
            f"not this {type(mod).__name__}."
        )
    require_stateless(mod, "Relay export")
    require_optional_axes(mod, "Relay export")
    if sizes := example_sizes(mod):
        mod = rewrite(with_sizes(mod, sizes), simplify_views, fold_constants)
    graph = Graph(rewrite(mod, simplify_views, unroll_recurrence, unroll_bag))
    writer, refused = RelayWriter(graph), []
    writer.values |= {node: constant(node.data) for node in graph.users if node.is_constant}
    writer.values |= {node: Expr("parameter") for node in graph.parameters}
    for node in graph.nodes:
        try:
            result = WRITERS.get(node.op, elementwise.by_formula)(node, writer)
        except NoRelayFormError as reason:
            refused.append(Refusal(node.layer, node.op, str(reason)))
            result = Expr("refused")
        writer.values[node] = result
        writer.layers.setdefault(result, node.layer)
    refuse_all(
        refused,
        "cannot be written as Relay; compile this model with bridge.compile, or export it without them",
    )
    outputs = [writer[node] for node in graph.outputs]
    result = Expr("tuple", tuple(outputs)) if graph.returns_tuple else outputs[0]
    return program_text({writer[node]: node for node in graph.parameters}, result, writer.layers)
