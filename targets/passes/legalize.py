"""Have TVM lower the ops that got no kernel of ours, so that `main` only calls functions."""

from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import relax, tirx

from bridge.relay_ops.ir.axes import example_sizes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.products import multiply_adds
from bridge.relay_ops.sizes import substitute
from bridge.targets.backend import Backend
from bridge.targets.kernel.writer import FINISHED
from bridge.targets.launch import Launch
from bridge.targets.passes.write_kernels import BY_TVM, Origin, Written
from bridge.targets.weights import WeightStore


@dataclass(frozen=True)
class Lowered:
    mod: tvm.IRModule
    launches: tuple[Launch, ...]
    """One for each call, in order."""
    weights: WeightStore = field(default_factory=WeightStore)

    def script(self) -> str:
        return str(self.mod.script())


def legalize(written: Written, backend: Backend) -> Lowered:
    # TVM's scans for a card are unsafe. There, only an empty one is left to it.
    with backend.target.host or backend.target:
        mod = relax.backend.DispatchSortScan()(written.mod)
    with backend.target:
        mod = relax.transform.LegalizeOps(skip_ops=["relax.reshape"])(mod)
        mod = relax.transform.DeadCodeElimination()(mod)
        for name, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and FINISHED not in function.attrs:
                mod[name] = backend.schedule(tvm_ffi.structural_map(function, (tirx.AttrStmt, _quiet)))
    graph, sizes = Graph(mod), example_sizes(mod)
    launches = tuple(_launch(node, graph, written, sizes) for node in graph.nodes if node.op == "call_tir")
    return Lowered(mod, launches, written.weights)


def _quiet(statement: tirx.AttrStmt) -> tirx.Stmt:
    """TVM's scatters leave a pragma that its own code generator warns of."""
    return statement.body if statement.attr_key == "pragma_scope" else statement


def _launch(call: Node, graph: Graph, written: Written, sizes: dict[str, int]) -> Launch:
    last = call
    while last.expr not in written.origins and graph.users[last]:
        last = graph.users[last][0]  # Where one op became several calls, the last keeps its variable.
    origin = written.origins.get(last.expr, Origin([call], BY_TVM))
    return Launch(
        symbol=str(call.call.args[0].name_hint),
        layers=tuple(dict.fromkeys(node.layer for node in origin.nodes)),
        ops=tuple(node.op for node in origin.nodes),
        kernel=origin.kernel,
        multiply_adds=substitute(sum(map(multiply_adds, origin.nodes)), sizes),
    )
