"""Find what can be tuned in a model, and cut each such kernel out."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from bridge.relay_ops.ir.axes import example_sizes, with_sizes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.products import multiply_adds
from bridge.relay_ops.sizes import substitute
from bridge.targets.backend import Plan
from bridge.targets.kernel.group import Partition
from bridge.targets.kernel.search_space import AnyTiling, SearchSpace
from bridge.targets.tuning.apply import shape_key
from bridge.targets.tuning.records import key


@dataclass(frozen=True)
class Subgraph:
    """One fused kernel, with its prologue and its epilogue."""

    plan: Plan
    """In the model's own graph, since a backend may look beyond a kernel's ops."""
    mod: tvm.IRModule
    """Those ops alone, at the example's sizes."""
    inputs: tuple[int, ...]
    """Which outputs of the model's probe it reads."""
    count: int
    """How many layers it stands for."""
    examples: Mapping[str, int]
    """The sizes of the model's open axes."""


@dataclass
class Task:
    """The layers that one record serves. Their weights may give them different defaults."""

    layers: list[str] = field(default_factory=list)
    spaces: list[SearchSpace[Any]] = field(default_factory=list)
    """One for each layer."""
    subgraphs: list[Subgraph] = field(default_factory=list)
    multiply_adds: int = 0

    @property
    def space(self) -> SearchSpace[Any]:
        return self.spaces[0]

    @property
    def op(self) -> str:
        return self.space.op

    @property
    def key(self) -> str:
        return key(self.op, shape_key(self.space))

    def admits(self, tiling: AnyTiling) -> bool:
        return all(space.admits(tiling) for space in self.spaces)

    def candidates(self) -> list[AnyTiling]:
        """The first layer's default, and then the tilings that every layer admits."""
        default, *others = self.space.candidates()
        return [default, *filter(self.admits, others)]


def find_tasks(planned: Partition[Plan]) -> tuple[list[Task], tvm.IRModule]:
    """The tasks in the model's order, and the probe: a model that returns what their kernels read."""
    graph, examples = planned.graph, example_sizes(planned.graph.mod)
    tasks = collections.defaultdict[Hashable, Task](Task)
    alike: dict[tuple[Hashable, ...], list[Plan]] = collections.defaultdict(list)
    for plan in planned.steps:
        if isinstance(plan, Plan) and plan.space:
            group, name = plan.group, (plan.space.op, plan.space.problem)
            tasks[name].layers.append(group.nodes[0].layer)
            tasks[name].spaces.append(plan.space)
            tasks[name].multiply_adds += substitute(multiply_adds(group.nodes[0]), examples)
            types = [(node.shape, node.dtype) for node in (*group.inputs, group.root)]
            alike[name, plan.tiling, *types, *(node.op for node in group.nodes)].append(plan)
    probed: dict[Node, int] = {}
    for (found, *_), (plan, *others) in alike.items():
        inputs = tuple(probed.setdefault(node, len(probed)) for node in plan.group.inputs)
        mod = _between(graph, plan.group.inputs, [plan.group.root])
        mod = with_sizes(mod, examples) if examples else mod
        tasks[found].subgraphs.append(Subgraph(plan, mod, inputs, 1 + len(others), examples))
    probe = _between(graph, graph.parameters, list(probed))
    return list(tasks.values()), with_sizes(probe, examples) if examples else probe


def _between(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> tvm.IRModule:
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in needed and node not in inputs:
            needed.update(node.inputs)
    values = {node: relax.Var(f"input{number}", node.expr.ty) for number, node in enumerate(inputs)}
    builder = relax.BlockBuilder(graph.mod.clone())
    with builder.function("subgraph", list(values.values())):
        with builder.dataflow():
            for node in graph.nodes:
                if node in needed and node not in values:
                    values[node] = builder.emit(
                        node.on(*(values.get(operand, operand.expr) for operand in node.inputs))
                    )
            result = builder.emit_output(relax.Tuple([values[output] for output in outputs]))
        builder.emit_func_output(result)
    return tvm.IRModule({"main": builder.get()["subgraph"].with_attr("global_symbol", "main")})
