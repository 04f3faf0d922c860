"""A program that times one kernel with its weights as cold as they are in the model.

There, the other layers push a layer's weights out of the cache between its turns, while its input has just been
written. Running the kernel on copies of its weights in rotation, as many as add up to the model's, does the same.
"""

from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax, tirx

from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.products import multiply_adds
from bridge.relay_ops.sizes import substitute
from bridge.targets.backend import Backend
from bridge.targets.kernel.code import axes_of, ceil_div
from bridge.targets.kernel.search_space import AnyTiling
from bridge.targets.tuning.tasks import Subgraph

_BEYOND_ANY_CACHE = 64 << 20
_MOST_COPIES = 64
_MOST_MULTIPLY_ADDS = 2 * 10**9
"""For all copies together. A kernel with this much work for its weights does not wait for them."""


@dataclass(frozen=True)
class Bench:
    lowered: tvm.IRModule
    """It takes the subgraph's inputs, and then the constants `copies` times."""
    constants: list[np.ndarray]
    copies: int


def weight_size(mod: tvm.IRModule) -> int:
    constants = {operand for node in Graph(mod).nodes for operand in node.inputs if operand.is_constant}
    return sum(constant.data.nbytes for constant in constants)


def write_bench(
    subgraph: Subgraph, backend: Backend, tiling: AnyTiling | None, model_weight_size: int
) -> Bench:
    """With no tiling, the layer gets its default. A kernel with open axes is called with the example's sizes."""
    group, kernel = (
        subgraph.plan.group,
        backend.write(replace(subgraph.plan, tiling=tiling or subgraph.plan.tiling)),
    )
    wanted = ceil_div(min(model_weight_size, _BEYOND_ANY_CACHE), max(weight_size(subgraph.mod), 1))
    work = substitute(multiply_adds(group.nodes[0]), subgraph.examples)
    copies = max(min(wanted, _MOST_COPIES, _MOST_MULTIPLY_ADDS // max(work, 1)), 1)
    graph = Graph(subgraph.mod)
    inputs = [relax.Var(f"input{i}", operand.expr.ty) for i, operand in enumerate(graph.parameters)]
    sizes = [tirx.IntImm("int64", subgraph.examples[axis.name]) for axis in axes_of(kernel.function)]
    types = [relax.TensorType(constant.shape, constant.dtype.name) for constant in kernel.constants]
    sets = [[relax.Var(f"weights{copy}_{i}", kind) for i, kind in enumerate(types)] for copy in range(copies)]
    builder = relax.BlockBuilder()
    name = builder.add_func(kernel.function, "kernel")
    with builder.function("main", [*inputs, *(weight for weights in sets for weight in weights)]):
        with builder.dataflow():
            for weights in sets:
                result = builder.emit(
                    relax.call_tir(name, [*inputs, *weights, *sizes], graph.outputs[0].expr.ty)
                )
            output = builder.emit_output(result)
        builder.emit_func_output(output)
    return Bench(builder.get(), kernel.constants, copies)
