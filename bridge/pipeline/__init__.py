"""The whole compiler, as a list of named stages. The API, `tvmc`, `compare` and `tune` all run these."""

from collections.abc import Callable, Mapping, Sequence

import tvm

from bridge.linker import link
from bridge.linker.build import Build
from bridge.passes.canonicalize import canonicalize
from bridge.passes.fold_constants import fold_constants, fold_weights
from bridge.passes.fold_tables import fold_float_tables, fold_tables
from bridge.passes.form_batch_matmul import form_batch_matmul
from bridge.passes.form_block_dense import form_block_dense
from bridge.passes.form_conv import form_conv
from bridge.passes.form_dense import form_dense
from bridge.passes.form_embedding import form_embedding
from bridge.passes.form_epilogue import fold_clamp_after, fold_clamp_before, form_binary, form_requantize
from bridge.passes.form_halves import form_half_casts, narrow_tables
from bridge.passes.form_layer_norm import form_layer_norm
from bridge.passes.form_softmax import form_softmax
from bridge.passes.hoist_pointwise import hoist_pointwise
from bridge.passes.mend_edges import mend_edges
from bridge.passes.reduce_conv import reduce_conv
from bridge.passes.sink_dequantize import sink_dequantize
from bridge.passes.unroll import unroll_recurrence
from bridge.pipeline import rules
from bridge.pipeline.stage import Stage
from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.axes import (
    conditions_of,
    example_sizes,
    require_optional_axes,
    with_own_variables,
    with_sizes,
)
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.rewriting import Rule, rewrite
from bridge.relay_ops.ir.state import State, on_each_phase, phases_of
from bridge.relay_ops.ir.views import simplify_views
from bridge.relay_ops.sizes import is_open
from bridge.targets.backend import Backend, Plan
from bridge.targets.kernel.group import Partition
from bridge.targets.kernel.patterns import Pattern
from bridge.targets.passes.flatten_conv3d import flatten_conv3d, is_conv3d
from bridge.targets.passes.fuse import fuse
from bridge.targets.passes.fuse_attention import fuse_attention
from bridge.targets.passes.generate_code import generate_code, generated_source
from bridge.targets.passes.legalize import Lowered, legalize
from bridge.targets.passes.narrow_products import narrow_products
from bridge.targets.passes.plan_kernels import ChooseTiling, plan_kernels
from bridge.targets.passes.plan_memory import plan_memory
from bridge.targets.passes.put_channels_last import put_channels_last
from bridge.targets.passes.share_kernels import share_kernels
from bridge.targets.passes.shorten_gates import shorten_gates
from bridge.targets.passes.skip_rows import skip_rows
from bridge.targets.passes.update_in_place import update_in_place
from bridge.targets.passes.write_kernels import write_kernels
from bridge.targets.weights import WeightStore


def _sweep(*own: Rule) -> Callable[[tvm.IRModule], tvm.IRModule]:
    """One pass over the graph. Every rule may count on shared subexpressions, plain views and folded constants."""
    return lambda mod: rewrite(mod, simplify_views, fold_constants, *own, merges=True)


def _read(frontend: Callable[[], tvm.IRModule]) -> tvm.IRModule:
    return frontend()


def _unroll(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, simplify_views, unroll_recurrence)


def _flatten_conv3d(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, simplify_views, flatten_conv3d) if any(map(is_conv3d, Graph(mod).nodes)) else mod


# For every target: from float ops between quantize and dequantize to qnn ops.
IMPORT = Stage("import", _read, rules.known_shapes, task="import this model")
TO_QNN = (
    Stage("canonicalize", _sweep(canonicalize, mend_edges, form_half_casts), rules.canonical),
    Stage("form_layer_norm", _sweep(form_layer_norm, form_softmax), rules.whole_layer_norms),
    Stage("sink_dequantize", _sweep(form_embedding, sink_dequantize), rules.selections_on_codes),
    Stage(
        "form_products",
        _sweep(reduce_conv, form_conv, form_block_dense, form_dense, form_batch_matmul, sink_dequantize),
        rules.products_formed_or_declined,
    ),
    Stage(
        "form_epilogues",
        _sweep(
            fold_clamp_before, hoist_pointwise, form_requantize, fold_tables, form_binary, sink_dequantize
        ),
        rules.clamps_in_epilogues,
    ),
    Stage(
        "fold_weights",
        _sweep(fold_clamp_after, fold_weights, fold_float_tables, narrow_tables),
        rules.folded_weights,
    ),
)
# For one backend: from qnn ops to a library.
UPDATE_IN_PLACE = Stage("update_in_place", update_in_place, rules.updates_of_state)
SKIP_ROWS = Stage("skip_rows", skip_rows, rules.known_shapes)
UNROLL = Stage("unroll", _unroll, rules.no_recurrence)
PUT_CHANNELS_LAST = Stage("put_channels_last", put_channels_last, rules.channels_last)
FLATTEN_CONV3D = Stage("flatten_conv3d", _flatten_conv3d, rules.no_conv3d)
NARROW_PRODUCTS = Stage("narrow_products", narrow_products, rules.known_shapes)
FUSE = Stage("fuse", fuse, rules.ordered_groups)
FUSE_ATTENTION = Stage("fuse_attention", fuse_attention, rules.ordered_groups)
SHORTEN_GATES = Stage("shorten_gates", shorten_gates, rules.ordered_groups)
PLAN_KERNELS = Stage("plan_kernels", plan_kernels, rules.admitted_tilings)
WRITE_KERNELS = Stage("write_kernels", write_kernels, rules.traceable_calls)
LEGALIZE = Stage("legalize", legalize, rules.only_calls)
PLAN_MEMORY = Stage("plan_memory", plan_memory, rules.disjoint_buffers)
GENERATE_CODE = Stage("generate_code", generate_code, rules.machine_code, generated_source)
LINK = Stage("link", link, rules.shared_library, lambda library: f"{len(library):,} bytes\n")


def import_model(frontend: Callable[[], tvm.IRModule]) -> tvm.IRModule:
    """`frontend` reads the source, and gives float ops between quantize and dequantize."""
    return on_each_phase(to_qnn, IMPORT(frontend))


def to_qnn(mod: tvm.IRModule) -> tvm.IRModule:
    for stage in TO_QNN:
        mod = stage(mod)
    return mod


def fix_sizes(mod: tvm.IRModule, sizes: Mapping[str, int]) -> tvm.IRModule:
    """With what then depends on no input folded."""
    return TO_QNN[0](with_sizes(mod, sizes))


def settle_axes(mod: tvm.IRModule) -> tvm.IRModule:
    """Fix the axes that were open only if the model allowed it, and that it leaves one size."""
    return on_each_phase(_settle_axes, mod)


def _settle_axes(mod: tvm.IRModule) -> tvm.IRModule:
    examples, conditions = example_sizes(mod), conditions_of(mod)
    if broken := next((each for each in conditions if each.is_plain and not each.holds_at(examples)), None):
        raise UnsupportedModelError(
            f"{broken.reason} needs {broken.text}, which the example does not meet; fix those axes"
        )
    names = {name for condition in conditions if (name := condition.fixed_axis)}
    return fix_sizes(mod, {name: examples[name] for name in names}) if names else mod


def fixed(mod: tvm.IRModule, task: str) -> tvm.IRModule:
    """For a task that takes no open axes."""
    require_optional_axes(mod, task)
    return fix_sizes(mod, sizes) if (sizes := example_sizes(mod)) else mod


def phases(mod: tvm.IRModule, backend: Backend) -> list[tvm.IRModule]:
    """The functions to lower. A model with no state is one."""
    if State.of(mod) is None:
        return [mod]
    return phases_of(UPDATE_IN_PLACE(on_each_phase(with_own_variables, mod)))


def plan(mod: tvm.IRModule, backend: Backend, choose: ChooseTiling | None = None) -> Partition[Plan]:
    mod = SKIP_ROWS(with_own_variables(mod))
    nodes = () if backend.runs_loops else Graph(mod).nodes
    if loops := [
        node for node in nodes if isinstance(node.qnn, qnn.Recurrence) and not backend.anchors(node)
    ]:
        if any(is_open(node.shape[0]) for node in loops):
            mod = fixed(mod, "On a card, a recurrent layer whose weights are not constant")
        mod = UNROLL(mod)
    if backend.wants_channels_last:
        mod = PUT_CHANNELS_LAST(mod, backend.writes(Pattern.GRID_SAMPLE))
    if backend.wants_2d_convolutions:
        mod = FLATTEN_CONV3D(mod)
    if backend.wants_half_products:
        mod = NARROW_PRODUCTS(mod, backend)
    fused = FUSE(mod, backend)
    if backend.writes(Pattern.ATTENTION):
        fused = FUSE_ATTENTION(fused)
    if backend.wants_short_gates:
        fused = SHORTEN_GATES(fused)
    return PLAN_KERNELS(fused, backend, choose)


def lower(
    mod: tvm.IRModule,
    backend: Backend,
    choose: ChooseTiling | None = None,
    weights: WeightStore | None = None,
) -> Lowered:
    """The targets of one artifact share their `weights`."""
    return LEGALIZE(WRITE_KERNELS(plan(mod, backend, choose), backend, weights or WeightStore()), backend)


def build(lowered: Lowered, backend: Backend, prefix: str = "", later: Sequence[Lowered] = ()) -> Build:
    """`later` are the phases after the first."""
    kernels, every = share_kernels([lowered, *later])
    (lowered, memory), *others = ((each, PLAN_MEMORY(each.mod, each.weights)) for each in every)
    return Build(
        backend.target, lowered, memory, GENERATE_CODE(kernels, backend, prefix), prefix, tuple(others)
    )
