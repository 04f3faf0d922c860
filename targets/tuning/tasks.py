"""Find what can be tuned in a model, and cut each such kernel out as a module of its own."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relay_ops.graph import Graph, Node
from targets.build import compile_lowered
from targets.code import ceil_div
from targets.compiled import Build
from targets.fusion import Group
from targets.lower import lower, multiply_adds, steps_for
from targets.tuning.records import key
from targets.tuning.space import Shape, Space, Tiling, key_of

_BEYOND_ANY_CACHE = 64 << 20
_MOST_COPIES = 64
_MOST_MULTIPLY_ADDS = 2 * 10**9
"""For all copies together. A kernel with this much work for its weights does not wait for them."""


@dataclass(frozen=True)
class Cut:
    """One fused kernel, with its prologue and its output stage."""

    mod: tvm.IRModule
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
        tasks[found].cuts.append(Cut(_between(graph, group.inputs, [group.root]), inputs, 1 + len(others)))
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


def weight_size(mod: tvm.IRModule) -> int:
    return sum(each.data.nbytes for each in _constants(Graph(mod)))


def _constants(graph: Graph) -> list[Node]:
    return list(dict.fromkeys(each for node in graph.nodes for each in node.inputs if each.is_constant))


def build_bench(
    cut: tvm.IRModule, space: Space, tiling: Tiling, model_weight_size: int
) -> tuple[Build, list[np.ndarray], int]:
    """A program that runs the kernel several times, each on another copy of its packed weights.

    In a model, the other layers push a layer's weights out of the cache between its turns, while its input has
    just been written. Copies that add up to the model's weights do the same. Returns the program,
    the constants that it takes after the cut's inputs, and how many times it takes them.
    """
    backend = space.backend(lambda shape: tiling)
    with backend.target:
        lowered, launches = lower(cut, backend)
    graph, work = Graph(lowered), sum(each.multiply_adds for each in launches)
    wanted = ceil_div(min(model_weight_size, _BEYOND_ANY_CACHE), max(weight_size(cut), 1))
    copies = max(min(wanted, _MOST_COPIES, _MOST_MULTIPLY_ADDS // max(work, 1)), 1)
    constants = _constants(graph)
    sets = [
        {each: relax.Var(f"weights{copy}_{i}", each.expr.ty) for i, each in enumerate(constants)}
        for copy in range(copies)
    ]
    inputs = {each: each.expr for each in graph.parameters}
    builder = relax.BlockBuilder(lowered)
    with builder.function("bench", [*inputs.values(), *(each for one in sets for each in one.values())]):
        with builder.dataflow():
            for weights in sets:
                values = inputs | weights
                for node in graph.nodes:
                    values[node] = builder.emit(node.on(*(values[each] for each in node.inputs)))
            result = builder.emit_output(values[graph.outputs[0]])
        builder.emit_func_output(result)
    bench = builder.get()
    bench["main"] = bench["bench"].with_attr("global_symbol", "main")
    del bench["bench"]
    built = Build(compile_lowered(bench, backend.target), launches, bench)
    return built, [each.data.copy() for each in constants], copies
