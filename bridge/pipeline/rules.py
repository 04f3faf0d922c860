"""What each stage must not leave behind. A rule yields a few words for each fault that it finds."""

from collections.abc import Callable, Iterator

import tvm
from tvm import relax

from bridge.passes.form_epilogue import byte_output, clamp_bounds
from bridge.passes.form_layer_norm import normalization
from bridge.passes.operands import activations, transposed_weights
from bridge.passes.sink_dequantize import only_selects
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.attributes import DECLINED
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.state import ends_of, phases_of
from bridge.relay_ops.traits import Trait
from bridge.targets.backend import Plan
from bridge.targets.kernel.group import Group, Partition
from bridge.targets.passes.flatten_conv3d import is_conv3d
from bridge.targets.passes.fuse import MAX_FUSED
from bridge.targets.passes.generate_code import Generated
from bridge.targets.passes.legalize import Lowered
from bridge.targets.passes.plan_memory import Buffer, Memory, MemoryPlan
from bridge.targets.passes.write_kernels import Written, is_appended, stored_at

GraphRule = Callable[[tvm.IRModule], Iterator[str]]


def _forbidding(what: str, is_faulty: Callable[[Node], object], *earlier: GraphRule) -> GraphRule:
    def rule(mod: tvm.IRModule) -> Iterator[str]:
        for other in earlier:
            yield from other(mod)
        nodes = (node for phase in phases_of(mod) for node in Graph(phase).nodes)
        yield from (f"{what}: {node.op} in {node.layer!r}" for node in nodes if is_faulty(node))

    return rule


def _has_unknown_shape(node: Node) -> bool:
    return node.is_tensor and not isinstance(node.expr.ty.shape, relax.ShapeExpr)


def _is_other_reshape(node: Node) -> bool:
    return node.has(Trait.RESHAPES) and not node.has(Trait.STRIDED)


def _selects_dequantized(node: Node) -> bool:
    return only_selects(node) and activations(node.inputs[0]) is not None and not transposed_weights(node)


def _quantizes_a_clamp(node: Node) -> bool:
    return bool(byte_output(node) and clamp_bounds(node.inputs[0]))


def _dequantizes_a_constant(node: Node) -> bool:
    return isinstance(node.qnn, qnn.Dequantize | qnn.BlockDequantize) and node.inputs[0].is_constant


def _has_channels_first(node: Node) -> bool:
    if node.has(Trait.POOL):
        return node.attrs.layout[-1] != "C"
    return isinstance(node.qnn, qnn.Conv) and not node.qnn.channels_last


known_shapes = _forbidding("a shape that is not known", _has_unknown_shape)
canonical = _forbidding("a reshape by another name", _is_other_reshape, known_shapes)
whole_layer_norms = _forbidding("a spelled-out layer norm", normalization, canonical)
selections_on_codes = _forbidding("a selection of dequantized values", _selects_dequantized, canonical)
clamps_in_epilogues = _forbidding("a clamp before a quantize", _quantizes_a_clamp, canonical)
folded_weights = _forbidding("a dequantized constant", _dequantizes_a_constant, canonical)
no_recurrence = _forbidding("a recurrent loop", lambda node: isinstance(node.qnn, qnn.Recurrence), canonical)
channels_last = _forbidding("channels first", _has_channels_first, canonical)
no_conv3d = _forbidding("a 3-D convolution", is_conv3d, channels_last)


def updates_of_state(mod: tvm.IRModule) -> Iterator[str]:
    for graph in map(Graph, phases_of(mod)):
        _, reads, _, leaves = ends_of(graph)
        for node in (each for each in graph.nodes if isinstance(each.qnn, qnn.Append | qnn.PutInPlace)):
            if (node.inputs[0], node) not in zip(reads, leaves, strict=False):
                yield f"an update in place that is no state's: {node.op} in {node.layer!r}"


def products_formed_or_declined(mod: tvm.IRModule) -> Iterator[str]:
    declined = DECLINED.get(mod, {})

    def is_unexplained(node: Node) -> bool:
        return node.has(Trait.PRODUCT) and node.qnn is None and node.layer not in declined

    return _forbidding("a float product with no reason", is_unexplained, canonical)(mod)


def ordered_groups(fused: Partition[Group]) -> Iterator[str]:
    stored = set(fused.graph.parameters)
    for step in fused.steps:
        if not all(source in stored or source.is_constant for source in step.inputs):
            yield f"a step before its input: {step}"
        if isinstance(step, Group) and len(step.nodes) > (MAX_FUSED + 1) * len(step.terms):
            yield f"a group that is too long: {step}"
        stored.add(step if isinstance(step, Node) else step.root)
    yield from (
        f"no step for {node}" for node in fused.graph.outputs if not (node in stored or node.is_constant)
    )


def admitted_tilings(planned: Partition[Plan]) -> Iterator[str]:
    for plan in planned.steps:
        if isinstance(plan, Plan) and plan.space and not plan.space.admits(plan.tiling):
            yield f"a tiling out of range: {plan}"


def traceable_calls(written: Written) -> Iterator[str]:
    def has_no_origin(node: Node) -> bool:
        return node.op == "call_tir" and node.expr not in written.origins

    return _forbidding("a kernel of unknown origin", has_no_origin)(written.mod)


def only_calls(lowered: Lowered) -> Iterator[str]:
    def has_no_kernel(node: Node) -> bool:
        is_placed = is_appended(node) or stored_at(node) is not None
        return node.op not in ("call_tir", "reshape", "tuple", "item") and not is_placed

    return _forbidding("an op with no kernel", has_no_kernel)(lowered.mod)


def disjoint_buffers(plan: MemoryPlan) -> Iterator[str]:
    live: list[Buffer] = []
    for number, call in enumerate(plan.calls):
        live = [buffer for buffer in live if buffer.last >= number]
        for new in (result.buffer for result in call.outputs if result.buffer.memory == Memory.ARENA):
            end = new.offset + new.size
            if end > plan.arena_size or any(
                max(new.offset, old.offset) < min(end, old.offset + old.size) for old in live
            ):
                yield f"a result on memory that is not free: {call}"
            live.append(new)


def machine_code(code: Generated) -> Iterator[str]:
    for module in code.modules:
        if not module.is_compilation_exportable():
            yield f"a module of the kind {module.kind}, which cannot be linked"


def shared_library(library: bytes) -> Iterator[str]:
    if not library.startswith(b"\x7fELF"):
        yield "a library that is not ELF"
