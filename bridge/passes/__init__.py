"""From float ops between quantize and dequantize to `qnn.*` ops, once for every source."""

import tvm
from tvm import relax

from bridge.passes.canonicalize import canonicalize
from bridge.passes.fold_constants import fold_constants, fold_weights
from bridge.passes.fold_tables import fold_float_tables, fold_tables
from bridge.passes.form_batch_matmul import form_batch_matmul
from bridge.passes.form_conv import form_conv
from bridge.passes.form_dense import form_dense
from bridge.passes.form_epilogue import fold_clamp_after, fold_clamp_before, form_binary, form_requantize
from bridge.passes.form_layer_norm import form_layer_norm
from bridge.passes.hoist_pointwise import hoist_pointwise
from bridge.passes.mend_edges import mend_edges
from bridge.passes.operands import why_float
from bridge.passes.reduce_conv import reduce_conv
from bridge.passes.sink_dequantize import sink_dequantize
from bridge.relay_ops.errors import reported
from bridge.relay_ops.ir.graph import Rule, rewrite
from bridge.relay_ops.ir.views import simplify_views

__all__ = ["to_qnn", "why_float"]

# Each line is one sweep over the graph, and leaves a module that computes the same thing.
_SWEEPS: tuple[tuple[Rule, ...], ...] = (
    (canonicalize, mend_edges),
    (form_layer_norm, sink_dequantize),
    (reduce_conv, form_conv, form_dense, form_batch_matmul, sink_dequantize),
    (fold_clamp_before, hoist_pointwise, form_requantize, fold_tables, form_binary, sink_dequantize),
    (fold_clamp_after, fold_weights, fold_float_tables),
)


def to_qnn(mod: tvm.IRModule) -> tvm.IRModule:
    with reported("simplify this model"):
        for rules in _SWEEPS:
            mod = relax.transform.EliminateCommonSubexpr()(mod)
            mod = rewrite(mod, simplify_views, fold_constants, *rules)
    return mod
