"""From a module of ops to a module of kernel calls."""

import math

import numpy as np
import tvm
from tvm import relax, tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError, reported
from bridge.relay_ops.ir.elementwise import may_trap
from bridge.relay_ops.ir.graph import Builder, Graph, Node, rewrite
from bridge.relay_ops.ir.views import simplify_views
from bridge.targets.backend import Backend
from bridge.targets.cuda.kernels.loops import index_check_on_gpu
from bridge.targets.kernel.checks import NO_ZERO_DIVISOR, Check, index_into
from bridge.targets.kernel.code import MAX_ELEMENTS
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.terms import Load
from bridge.targets.kernel.writer import FINISHED
from bridge.targets.launch import Launch
from bridge.targets.passes.flatten_conv3d import flatten_conv3d
from bridge.targets.passes.fuse import fuse
from bridge.targets.passes.put_channels_last import put_channels_last
from bridge.targets.portable.loops import index_check, schedule_for_cpu


def steps_for(mod: tvm.IRModule, backend: Backend | None) -> tuple[Graph, list[Group | Node]]:
    """With no backend, every op takes its portable lowering."""
    if backend is not None:
        mod = put_channels_last(mod)
        if backend.target.kind.name == "llvm":  # A GPU's kernel takes any number of axes.
            mod = rewrite(mod, simplify_views, flatten_conv3d)
    graph = Graph(mod)
    for node in graph.nodes:
        if node.is_tensor and node.size > MAX_ELEMENTS:
            raise UnsupportedModelError(
                f"{node.layer or node.op} has {node.size:,} elements, and the limit is {MAX_ELEMENTS:,}; "
                "compile for a smaller batch"
            )
    return graph, list(graph.nodes) if backend is None else fuse(graph, backend)


def lower(mod: tvm.IRModule, backend: Backend | None) -> tuple[tvm.IRModule, tuple[Launch, ...]]:
    graph, steps = steps_for(mod, backend)
    lowering = _Lowering(graph, backend)
    for step in steps:
        node = step if isinstance(step, Node) else step.nodes[0]
        with reported(f"compile {node.op} in layer {node.layer!r}"):
            lowering.add(step)
    return lowering.finish()


class _Lowering:
    def __init__(self, graph: Graph, backend: Backend | None) -> None:
        self.graph, self.backend = graph, backend
        self.is_cpu = backend is None or backend.target.kind.name == "llvm"
        self.builder, self.functions = Builder(graph), relax.BlockBuilder(graph.mod)
        self.values = dict(zip(graph.parameters, self.builder.parameters, strict=True))
        self.origins: list[tuple[list[Node], str]] = []
        """The ops and the kernel of each step. A call's variable is named by its place in this list."""

    def add(self, step: Group | Node) -> None:
        if isinstance(step, Node):
            self.values[step] = self._emit(self._by_tvm(step), [step], "TVM's own loops")
        elif step.is_reshape:
            self.values[step.root] = self.builder.emit(
                relax.op.reshape(self._value(*step.inputs), step.root.shape)
            )
        else:
            self.values[step.root] = self._call_kernel(step)

    def finish(self) -> tuple[tvm.IRModule, tuple[Launch, ...]]:
        mod = self.builder.finish([self._own_copy(node) for node in self.graph.outputs])
        for name, function in self.functions.get().functions_items():
            if isinstance(function, tirx.PrimFunc):
                mod[name] = function
        mod = tvm.transform.Sequential(
            [
                relax.backend.DispatchSortScan(),
                relax.transform.LegalizeOps(skip_ops=["relax.reshape"]),
                relax.transform.DeadCodeElimination(),
            ]
        )(mod)
        schedule = schedule_for_cpu if self.backend is None else self.backend.schedule
        for name, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and FINISHED not in function.attrs:
                mod[name] = schedule(function)
        return mod, self._launches(Graph(mod))

    def _value(self, node: Node) -> relax.Expr:
        if node.is_constant and not node.size:  # TVM would save it, and then fail to load it.
            return self._emit(relax.op.zeros(node.shape, node.dtype), [node], "empty").expr
        return node.expr if node.is_constant else self.values[node].expr

    def _emit(self, value: relax.Expr, nodes: list[Node], kernel: str) -> Node:
        self.origins.append((nodes, kernel))
        return self.builder.emit(value, f"step{len(self.origins) - 1}")

    def _call_kernel(self, group: Group) -> Node:
        assert self.backend is not None
        kernel = self.backend.kernel(group)
        # Named after ops alone, so no user's text reaches a symbol. Equal functions get one name.
        function = self.functions.add_func(kernel.function, group.nodes[0].op.replace(".", "_"))
        arguments = [*map(self._value, group.inputs), *map(qnn.constant, kernel.constants)]
        return self._emit(
            relax.call_tir(function, arguments, group.root.expr.ty), group.nodes, kernel.description
        )

    def _by_tvm(self, node: Node) -> relax.Expr:
        inputs = [self._value(each) for each in node.inputs]
        if node.op == "take" and node.attrs.mode == "fast":
            data, axis = node.inputs[0], node.attrs.axis
            check = index_into(data.size if axis is None else data.shape[int(axis)])
            return relax.op.take(inputs[0], self._checked(node, inputs[1], check), axis, "clip")
        return self._safe_division(node, *inputs) if may_trap(node) else node.on(*inputs)

    def _checked(self, node: Node, keys: relax.Expr, check: Check) -> relax.Expr:
        given = self.builder.emit(keys)
        write = index_check if self.is_cpu else index_check_on_gpu
        function = self.functions.add_func(
            write(Node(relax.Var("keys", given.expr.ty)), check), "check_indices"
        )
        return self._emit(relax.call_tir(function, [given.expr], given.expr.ty), [node], "index check").expr

    def _safe_division(self, node: Node, dividend: relax.Expr, divisor: relax.Expr) -> relax.Expr:
        """Zero is an error, and -1 becomes 1, with the sign on the dividend."""
        op, one = relax.op, qnn.constant(np.ones((), node.dtype))
        is_zero = op.equal(divisor, qnn.constant(np.zeros((), node.dtype)))
        is_replaced = op.astype(self._checked(node, op.astype(is_zero, "int32"), NO_ZERO_DIVISOR), "bool")
        if not node.dtype.startswith("u"):
            is_minus_one = self.builder.emit(op.equal(divisor, qnn.constant(np.array(-1, node.dtype)))).expr
            is_replaced = op.logical_or(is_replaced, is_minus_one)
            dividend = op.where(is_minus_one, op.negative(dividend), dividend)
        return node.on(dividend, op.where(is_replaced, one, divisor))

    def _own_copy(self, output: Node) -> Node:
        """A result must not share memory with an input or a constant."""
        value = behind = self.builder.emit(self._value(output))
        while behind.op == "reshape":
            behind = behind.inputs[0]
        if behind.op not in ("parameter", "constant"):
            return value
        if self.backend is not None and output.size:
            return self._call_kernel(Group(output, Load.whole(output)))
        return self._emit(relax.op.broadcast_to(value.expr, value.shape), [output], "copy")

    def _launches(self, lowered: Graph) -> tuple[Launch, ...]:
        launches = []
        for call in (node for node in lowered.nodes if node.op == "call_tir"):
            named = call
            while not named.layer.startswith("step") and lowered.users[named]:
                named = lowered.users[named][0]  # TVM lowered one op to several calls, and named the last.
            number = named.layer.removeprefix("step")
            nodes, kernel = self.origins[int(number)] if number.isdigit() else ([call], "TVM's own loops")
            layers = tuple(dict.fromkeys(node.layer for node in nodes))
            symbol = str(call.call.args[0].name_hint)
            launches.append(
                Launch(symbol, layers, tuple(n.op for n in nodes), kernel, multiply_adds(nodes[0]))
            )
        return tuple(launches)


def multiply_adds(node: Node) -> int:
    if node.op in ("qnn.dense", "qnn.batch_matmul", "matmul"):
        return node.size * node.inputs[0].shape[-1]
    if node.op.startswith(("qnn.conv", "nn.conv")):
        return node.size * math.prod(node.inputs[1].shape[1:])
    return 0
