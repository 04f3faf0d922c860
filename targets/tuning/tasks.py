"""Find what can be tuned in a model, and cut each such kernel out."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from bridge.relay_ops.ir.graph import Graph, Node
from bridge.targets.kernel.group import Group
from bridge.targets.passes.write_kernels import multiply_adds, steps_for
from bridge.targets.tuning.records import key
from bridge.targets.tuning.space import Shape, Space, Tiling, key_of


@dataclass(frozen=True)
class Cut:
    """One fused kernel, with its prologue and its output stage."""

    group: Group
    """In the model's own graph, since a backend may look beyond a kernel's ops when it writes it."""
    mod: tvm.IRModule
    """Those ops alone."""
    inputs: tuple[int, ...]
    """Which outputs of the model's probe it reads."""
    count: int
    """How many layers it stands for."""


@dataclass
class Task:
    """The layers that one record serves."""

    op: str
    shape: Shape
    layers: list[str] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    multiply_adds: int = 0

    @property
    def key(self) -> str:
        return key(self.op, key_of(self.shape))


class _ShapeFound(Exception):
    """Stops the writing of a kernel, once it has asked for its tiling."""


def _shape_of(group: Group, space: Space) -> Shape | None:
    def stop(shape: Shape) -> Tiling:
        raise _ShapeFound(shape)

    try:
        space.backend(stop).kernel(group)
    except _ShapeFound as found:
        return found.args[0]
    return None


def find_tasks(mod: tvm.IRModule, space: Space) -> tuple[list[Task], tvm.IRModule]:
    """The tasks in the model's order, and the probe: a model that returns what their kernels read."""
    backend = space.backend(space.default)
    alike: dict[tuple[Any, ...], list[Group]] = collections.defaultdict(list)
    tasks: dict[tuple[str, Shape], Task] = {}
    with backend.target:
        graph, steps = steps_for(mod, backend)
        for group in steps:
            if isinstance(group, Group) and group.anchor and (shape := _shape_of(group, space)):
                name = (group.anchor.op, shape)
                task = tasks.setdefault(name, Task(*name))
                task.layers.append(group.anchor.layer)
                task.multiply_adds += multiply_adds(group.anchor)
                types = [(each.shape, each.dtype) for each in (*group.inputs, group.root)]
                alike[name, *types, *(each.op for each in group.nodes)].append(group)
    probed: dict[Node, int] = {}
    for (found, *_), (group, *others) in alike.items():
        inputs = tuple(probed.setdefault(each, len(probed)) for each in group.inputs)
        tasks[found].cuts.append(
            Cut(group, _between(graph, group.inputs, [group.root]), inputs, 1 + len(others))
        )
    return list(tasks.values()), _between(graph, graph.parameters, list(probed))


def _between(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> tvm.IRModule:
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in needed and node not in inputs:
            needed.update(node.inputs)
    values = {node: relax.Var(f"input{number}", node.expr.ty) for number, node in enumerate(inputs)}
    builder = relax.BlockBuilder(graph.mod.clone())
    with builder.function("cut", list(values.values())):
        with builder.dataflow():
            for node in graph.nodes:
                if node in needed and node not in values:
                    values[node] = builder.emit(
                        node.on(*(values.get(each, each.expr) for each in node.inputs))
                    )
            result = builder.emit_output(relax.Tuple([values[each] for each in outputs]))
        builder.emit_func_output(result)
    return tvm.IRModule({"main": builder.get()["cut"].with_attr("global_symbol", "main")})
