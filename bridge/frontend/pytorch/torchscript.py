"""Run a TorchScript module so that the recorder sees each op, and the module path that it belongs to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch

from bridge.frontend.pytorch.refusals import KEEPS_STATE, READS_VALUE
from bridge.refusals import Refusal, refuse_all

# TorchScript calls no hooks, so this op tells the recorder which layer runs next.
# Conservative alias analysis keeps it from being removed as dead code.
_LIBRARY = torch.library.Library("tvm_qnn_bridge", "FRAGMENT")
_LIBRARY.define("enter_layer(str path) -> ()", alias_analysis="CONSERVATIVE")
_LIBRARY.impl("enter_layer", lambda _path: None, "CompositeExplicitAutograd")
_SETTABLE = torch.Tensor | bool | tuple | None
ENTER_LAYER = torch.ops.tvm_qnn_bridge.enter_layer.default


def is_script(model: object) -> bool:
    return isinstance(getattr(model, "_c", None), torch._C.ScriptModule)


def with_markers(script: Any, path: str) -> Callable[..., Any]:
    """The module's `forward`, as a new function: no fused plan from an earlier call can hide its ops."""
    graph = _marked_graph(script._c, "forward", path)
    torch._C._jit_pass_inline(graph)
    refuse_all(_static_refusals(graph, path))
    return partial(_call, torch._C._create_function_from_graph("forward", graph), script)


def _static_refusals(graph: torch._C.Graph, path: str) -> Iterator[Refusal]:
    """Find value reads and state changes that happen inside TorchScript, where the recorder is blind."""
    for node in _nodes(graph):
        if node.kind() == "prim::tolist":
            yield Refusal(path, "tolist", READS_VALUE)
        elif node.kind() == "prim::SetAttr" and not _is_made_of_tensors(node.inputsAt(1).type()):
            yield Refusal(path, f"self.{node.s('name')}", KEEPS_STATE)
        elif node.kind().startswith("aten::") and _changes_container(node):
            source = node.inputsAt(0).node()
            while source.kind() in ("aten::__getitem__", "prim::unchecked_cast", "prim::TupleIndex"):
                source = source.inputsAt(0).node()
            if source.kind() == "prim::GetAttr":
                yield Refusal(path, f"self.{source.s('name')}", KEEPS_STATE)


def _is_made_of_tensors(kind: Any) -> bool:
    if isinstance(kind, torch._C.OptionalType | torch._C.TupleType):
        return all(map(_is_made_of_tensors, kind.containedTypes()))
    return isinstance(kind, torch._C.TensorType | torch._C.NoneType)


def _changes_container(node: torch._C.Node) -> bool:
    if not node.inputsSize() or not isinstance(
        node.inputsAt(0).type(), torch._C.ListType | torch._C.DictType
    ):
        return False
    return node.schema().startswith("aten::") and torch._C.parse_schema(node.schema()).arguments[0].is_write


def read_attributes(script: Any) -> dict[str, Any]:
    """A module's own mode, tensors and children, which are not in its `vars`."""
    attributes = torch._C._jit_debug_module_iterators(script._c)["named_attributes"]
    kept = {name: value for name, value in attributes if isinstance(value, _SETTABLE | list | dict)}
    return kept | dict(script.named_children())


def write_attributes(script: Any, entries: dict[str, Any]) -> None:
    for name, value in entries.items():  # A script that changes a list or a dict is refused before it runs.
        if isinstance(value, _SETTABLE):
            script._c.setattr(name, value)


def _call(function: Callable[..., Any], script: Any, *args: Any, **kwargs: Any) -> Any:
    rest = parameters(script)[len(args) :]
    unknown = kwargs.keys() - {formal.name for formal in rest}
    missing = [formal.name for formal in rest if formal.name not in kwargs and not formal.has_default_value()]
    if unknown or missing:
        raise TypeError(f"forward takes ({', '.join(formal.name for formal in parameters(script))})")
    optimizing = torch._C._get_graph_executor_optimize(False)
    try:
        return function(script._c, *args, *(kwargs.get(formal.name, formal.default_value) for formal in rest))
    finally:
        torch._C._set_graph_executor_optimize(optimizing)


def parameters(script: Any) -> list[torch._C.Argument]:
    return script._c._get_method("forward").schema.arguments[1:]


def traced_inputs(script: Any) -> list[Any] | None:
    """The inputs that the module was traced with, or zeros of their types, if it kept either."""
    stored = dict(script._c._retrieve_traced_inputs().items()).get("forward")
    if stored and len(stored) == len(parameters(script)):
        return list(stored)
    types = [value.type() for value in script._c._get_method("forward").graph.inputs()][1:]
    if all(
        isinstance(input_type, torch._C.TensorType) and input_type.sizes() is not None for input_type in types
    ):
        return [torch.zeros(input_type.sizes(), dtype=input_type.dtype()) for input_type in types]
    return None


def _nodes(block: Any) -> Iterator[torch._C.Node]:
    for node in list(block.nodes()):
        for inner in node.blocks():
            yield from _nodes(inner)
        yield node


def _marked_graph(module: Any, method: str, path: str) -> torch._C.Graph:
    graph = module._get_method(method).graph.copy()

    def mark(layer: str) -> None:
        graph.insert(ENTER_LAYER.name(), [graph.insertConstant(layer)])

    for node in list(_nodes(graph)):
        names = _attribute_path(node.inputsAt(0), graph) if node.kind() == "prim::CallMethod" else None
        callee = None if names is None else reduce(lambda owner, name: owner.getattr(name), names, module)
        with graph.insert_point_guard(node):
            if isinstance(callee, torch._C.ScriptModule):
                inner = ".".join(filter(None, [path, *(names or ())]))
                mark(inner)
                body = _marked_graph(callee, node.s("name"), inner)
                for old, new in zip(
                    node.outputs(), graph.insertGraph(body, list(node.inputs())), strict=True
                ):
                    old.replaceAllUsesWith(new)
                mark(path)
            elif not node.kind().startswith("prim::") and not path:
                mark(_inlined_path(node))
        if isinstance(callee, torch._C.ScriptModule):
            node.destroy()
    return graph


def _attribute_path(value: torch._C.Value, graph: torch._C.Graph) -> list[str] | None:
    """The attribute names that lead from `self` to the value."""
    names: list[str] = []
    while value.node().kind() == "prim::GetAttr":
        names.insert(0, value.node().s("name"))
        value = value.node().inputsAt(0)
    return names if value.unique() == next(graph.inputs()).unique() else None


def _inlined_path(node: torch._C.Node) -> str:
    """The module path of an op that freezing has inlined, as far as its debug information has it."""
    scope = node.scopeName().rpartition("/")[2].removeprefix("__module").removeprefix(".")
    names = (part.partition("(")[0] for part in node.getModuleHierarchy().split("."))
    return scope or ".".join(name for name in names if name not in ("SELF", "UNKNOWN_INSTANCE", ""))
