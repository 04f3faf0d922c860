"""Run a Dynamo graph on its fake tensors, and note what each node aliases, writes and depends on."""

import dataclasses
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, maybe_get_fake_mode
from torch.fx.experimental.symbolic_shapes import rebind_unbacked
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bridge.dynamo.facts import Extent, Facts, Layout, LeftWholeError, facts, inner_tensors, picked_from
from bridge.dynamo.sizes import SYMBOLIC, detach_sizes, fix_settings, size_symbols
from bridge.relay_ops.dtypes import DTYPES

_NUMBERS = (int, float, *SYMBOLIC)
_LIBRARIES = ("torch", "torchao", "_operator", "operator", "math", "builtins")
"""The cache's key covers the code of these, and of no other function."""
_TRANSFORMS = ("torch._C._functorch", "torch._functorch", "torch.autograd.forward_ad")
_NO_OPS = (torch._C._log_api_usage_once, torch.ops.aten._assert_tensor_metadata.default)
"""Dynamo's guards already cover what the second checks."""
_KEPT = ("facts", "nn_module_stack", "stack_trace")
"""Of a node's meta. The rest holds Dynamo's fake tensors."""
_ANY_SIZE = 8


def analyze(module: fx.GraphModule) -> tuple[fx.Graph, set[fx.Node]]:
    """A copy of the graph with `Facts` on each node, and the inputs that can be frozen into compiled parts."""
    _check_whole(module.graph)
    fix_settings(module.graph)
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    detach_sizes(graph)
    examples = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    fake_mode = next(filter(None, map(maybe_get_fake_mode, examples)), None)
    if fake_mode is None:
        raise LeftWholeError("it has no tensor input")
    fake_mode.epoch += 1  # Or an op with a data-dependent size would answer from its memo.
    survey, has_grad = _Survey(module, graph, fake_mode), torch.is_grad_enabled()
    # Outside inference mode, ops such as batch_norm reach the watcher in pieces that declare their writes.
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
        fake_mode,
        enable_python_dispatcher(),
        fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
    ):
        survey.run(*examples)
    survey.finish()
    written = {storage for node in graph.nodes for storage in facts(node).writes}
    return graph, {
        node for node in graph.nodes if facts(node).is_weight and not facts(node).storages & written
    }


def _check_whole(graph: fx.Graph) -> None:
    values = {node: node.meta.get("example_value") for node in graph.nodes}
    if any(x.is_quantized for x in _tensors(values.values())) or any(map(_makes_legacy_tensor, graph.nodes)):
        raise LeftWholeError(
            "it has the quantized tensors of torch.ao.quantization; use bridge.from_pytorch_quantized"
        )
    if not any(_is_quantized(node, [value]) for node, value in values.items()):
        raise LeftWholeError("nothing in it is quantized")
    for node in graph.nodes:
        if node.op == "call_module":
            raise LeftWholeError(f"Dynamo did not trace into the module {node.target}")
        if _module_of(node).startswith(_TRANSFORMS) or node.target is torch._C._enter_dual_level:
            raise LeftWholeError("it runs under a torch.func transform or forward-mode differentiation")


def _makes_legacy_tensor(node: fx.Node) -> bool:
    """Its fake result is a float tensor, so that says nothing."""
    return node.target in (
        torch.quantize_per_tensor,
        torch.quantize_per_channel,
        torch.quantize_per_tensor_dynamic,
    )


class _Watcher(TorchDispatchMode):
    """Notes the ops that one node comes to, and the storages that they write."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[OpOverload] = set()
        self.written: set[int] = set()

    def __torch_dispatch__(self, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "prim":  # Those only ask for a device or a layout.
            self.ops.add(op)
            given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs
            schema = torch._C._SchemaInfo(op._schema)  # It knows that a batch norm writes only in training.
            schema.add_argument_values({name: flag for name, flag in given.items() if type(flag) is bool})
            if schema.is_mutable():
                self.written |= _storages(value for name, value in given.items() if schema.is_mutable(name))
        return op(*args, **kwargs)


class _Survey(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, graph: fx.Graph, fake_mode: Any) -> None:
        super().__init__(module, garbage_collect_values=False, graph=graph)
        self._shape_env, self._sizes = fake_mode.shape_env, size_symbols(graph)
        self._reshaped: set[int] = set()
        """The storages of tensors whose sizes, strides or need for a gradient change in place."""

    def run_node(self, node: fx.Node) -> Any:
        operands = [self.env[source] for source in node.all_input_nodes]
        if node.op in ("placeholder", "get_attr", "output"):
            example = node.meta.get("example_value") if node.op == "get_attr" else None
            result = example if torch.is_tensor(example) else super().run_node(node)
            node.meta["facts"] = Facts() if node.op == "output" else _of_input(node, result, self._sizes)
            return result
        before, watcher = _metadata(operands), _Watcher()
        read, mode = _storages(operands), (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        is_autocast, is_opaque = torch.is_autocast_enabled("cpu"), _is_opaque(node)
        with nullcontext() if is_opaque else watcher:
            result = super().run_node(node)
        rebind_unbacked(self._shape_env, node, result)
        if _storages(operands) != read:
            raise LeftWholeError("it gives a tensor other memory, with set_ or .data")
        writes = read if is_opaque else read & watcher.written
        if _metadata(operands) != before or node.target in ("requires_grad_", "detach_"):
            self._reshaped |= read
            writes = read

        found = _of_value(result, self._sizes)
        is_pick = picked_from(node) is not None
        is_effect = not (found.storages or found.is_number or writes or is_pick)
        checks_numbers = bool(operands) and all(facts(source).is_number for source in node.all_input_nodes)
        is_quantized = _is_quantized(node, [*operands, result])
        is_view = bool(found.storages) and found.storages <= read and not writes and not is_pick
        stays = _reason(node, operands, result, watcher.ops)
        if is_opaque:
            stays = "Dynamo did not trace into it, or it has a graph of its own"
        elif is_effect:
            stays = "it has an effect, and no tensor as its result"
        elif is_autocast and not found.is_number:
            stays = "it runs under autocast"
        elif found.is_tuple and found.storages & read and not is_view:
            stays = "only some of its results are new tensors"
        node.meta["facts"] = dataclasses.replace(
            found,
            writes=frozenset(writes),
            is_view=is_view,
            grad_mode=mode,
            is_quantized=is_quantized,
            is_ordered=is_effect or any(_has_order(op) for op in watcher.ops),
            is_barrier=is_opaque or (is_effect and not watcher.ops and not checks_numbers),
            stays=stays,
        )
        return result

    def finish(self) -> None:
        """Add the facts that later nodes decide, and drop the nodes that nothing needs."""
        for node in self.graph.nodes:
            value, changes = self.env[node], dict[str, Any]()
            if node.op == "output":
                continue
            if facts(node).writes:  # Users take the tensor that was written, and the write gets none.
                same = (source for source in node.all_input_nodes if self.env[source] is value)
                if (target := next(same, None)) is not None:
                    node.replace_all_uses_with(target)
            if any(facts(each).storages & self._reshaped for each in (node, *node.all_input_nodes)):
                changes["stays"] = "one of its tensors is reshaped, detached or given a gradient in place"
            # A later write may be what makes it need one.
            changes["requires_grad"] = torch.is_tensor(value) and value.requires_grad
            node.meta["facts"] = dataclasses.replace(facts(node), **changes)
        for node in reversed(self.graph.nodes):
            if node.op.startswith("call") and not node.users and self._is_needless(node):
                self.graph.erase_node(node)
            else:
                node.meta = {key: node.meta[key] for key in _KEPT if key in node.meta}

    def _is_needless(self, node: fx.Node) -> bool:
        found = facts(node)
        if node.target in _NO_OPS:
            return True
        if found.writes or found.is_ordered or found.is_barrier:
            return False
        # An index or a divisor may raise, though nothing uses the result.
        operands = _tensors(self.env[source] for source in node.all_input_nodes)
        is_plain = found.is_view or found.is_number or picked_from(node) is not None
        return is_plain or not any(x.dtype in (torch.int32, torch.int64) for x in operands)


def _of_input(node: fx.Node, value: Any, sizes: set[Any]) -> Facts:
    found = _of_value(value, sizes)
    if found.layout is None:
        return found
    is_held = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    # The cache's key covers the code of no other subclass.
    is_weight = _is_torchao(value) if found.layout.is_subclass else is_held or node.op == "get_attr"
    is_fixed = all(isinstance(extent, int) for extent in found.layout.shape)
    return dataclasses.replace(
        found,
        is_weight=is_weight and is_fixed and all(map(_is_dense_cpu, inner_tensors(value).values())),
        is_quantized=_is_quantized(node, [value]),
    )


def _of_value(value: Any, sizes: set[Any]) -> Facts:
    if isinstance(value, torch.Tensor):
        layout = None
        if _is_dense_cpu(value):
            shape = tuple(map(_extent, value.shape))
            layout = Layout(value.dtype, shape, _memory_order(value), type(value) is not FakeTensor)
        return Facts(layout=layout, storages=_storages([value]))
    leaves = tree_leaves(tuple(value) if isinstance(value, torch.Size) else value)
    if (leaves or isinstance(value, torch.Size)) and all(isinstance(leaf, _NUMBERS) for leaf in leaves):
        is_size = isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= sizes
        return Facts(is_number=True, integer=_extent(value) if is_size else None)
    return Facts(is_tuple=isinstance(value, tuple | list), storages=_storages([value]))


def _reason(node: fx.Node, operands: list[Any], result: Any, ops: set[OpOverload]) -> str:
    """What keeps a node in PyTorch, whatever the importer would say of its op."""
    results = _tensors([result])
    for tensor in _tensors(operands) + results:
        if not _is_dense_cpu(tensor):
            return f"it has a tensor of layout {tensor.layout} on the device {tensor.device}"
        if str(tensor.dtype).removeprefix("torch.") not in DTYPES:
            return f"it has a {tensor.dtype} tensor"
    if node.meta.get("unbacked_bindings"):
        return "its result's size or value is known only when it runs"
    if _tensors(operands) and not results and result is not None:
        return "it reads a tensor into Python"
    if any(op._schema.name.startswith("aten::as_strided") for op in ops) and "as_strided" in str(node.target):
        return "it depends on where its operand lies in memory"
    if picked_from(node) is None:
        for source in node.all_input_nodes:
            if not (facts(source).layout or facts(source).is_number):
                return "it takes an object that is neither a tensor nor a number"
    if any(_storages([x]) - _storages(operands) and not _fills_its_memory(x) for x in results):
        return "its result has gaps in memory"
    return ""


def _is_quantized(node: fx.Node, values: list[Any]) -> bool:
    """Only a first sieve, which spares float graphs the importer."""
    if node.op.startswith("call") and "quantize" in str(getattr(node.target, "__name__", node.target)):
        return True
    return any(_is_torchao(x) or x.dtype == torch.int8 for x in _tensors(values))


def _is_torchao(tensor: torch.Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def _is_opaque(node: fx.Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, OpOverload | OpOverloadPacket):
        return False
    module = _module_of(node)
    is_known = module.partition(".")[0] in _LIBRARIES and not module.startswith("torch._dynamo")
    return isinstance(node.target, HigherOrderOperator) or not is_known


def _module_of(node: fx.Node) -> str:
    owner = getattr(node.target, "__objclass__", node.target)  # A method of Tensor has no module of its own.
    return getattr(owner, "__module__", None) or ""


def _has_order(op: OpOverload) -> bool:
    is_users = op.namespace not in ("aten", "prims", "quantized_decomposed", "torchao")
    return is_users or torch.Tag.nondeterministic_seeded in op.tags


def _is_dense_cpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.layout == torch.strided


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(list(values)) if isinstance(leaf, torch.Tensor)]


def _storages(values: Iterable[Any]) -> frozenset[int]:
    plain = (inner for tensor in _tensors(values) for inner in inner_tensors(tensor).values())
    return frozenset(x.untyped_storage()._cdata if x.layout == torch.strided else id(x) for x in plain)


def _metadata(values: Iterable[Any]) -> list[Any]:
    dense = (x for x in _tensors(values) if type(x) is FakeTensor and x.layout == torch.strided)
    return [[_formula(n) for n in (*x.shape, *x.stride(), x.storage_offset())] for x in dense]


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _extent(size: Any) -> Extent:
    formula = _formula(size)
    return str(formula) if getattr(formula, "free_symbols", None) else int(formula)


def _typical(size: Any) -> int:
    """Its value in the example, without the guard that `int` would add."""
    if not isinstance(size, torch.SymInt):
        return size
    formula, hint = size.node.expr, size.node.hint
    return int(formula.xreplace(dict.fromkeys(formula.free_symbols, _ANY_SIZE)) if hint is None else hint)


def _memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Axes of size 1, and broadcast ones, keep their places."""
    strides = [_typical(stride) for stride in tensor.stride()]
    moving = [axis for axis, size in enumerate(tensor.shape) if _formula(size) != 1 and strides[axis]]
    moved = dict(zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True))
    return tuple(moved.get(axis, axis) for axis in range(tensor.ndim))


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    if any(isinstance(size, torch.SymInt) and size.node.hint is None for size in tensor.shape):
        return True
    shape, expected = [_typical(size) for size in tensor.shape], 1
    for axis in reversed(_memory_order(tensor)):
        if shape[axis] != 1 and _typical(tensor.stride(axis)) != expected:
            return 0 in shape
        expected *= shape[axis]
    return True
