"""Write each planned kernel, and a `main` that calls them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.ir.elementwise import may_trap
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.ir.state import ends_of
from bridge.relay_ops.sizes import is_open
from bridge.targets.backend import Backend, Plan
from bridge.targets.kernel.checks import NO_ZERO_DIVISOR, Check, bag_within, index_into
from bridge.targets.kernel.code import MAX_ELEMENTS, axes_of
from bridge.targets.kernel.group import Group, Partition
from bridge.targets.kernel.terms import Load
from bridge.targets.passes.plan_kernels import reported_for
from bridge.targets.weights import WeightStore


@dataclass(frozen=True)
class Origin:
    """The ops behind a value, and the description of the kernel that computes it."""

    nodes: list[Node]
    kernel: str


@dataclass(frozen=True)
class Written:
    mod: tvm.IRModule
    """Calls of our kernels, among the ops that are left to TVM."""
    origins: Mapping[relax.Var, Origin]
    weights: WeightStore

    def script(self) -> str:
        return str(self.mod.script())


SIZE_LIMIT = "the limit on a tensor's elements"
BY_TVM = "TVM's own loops"
IN_PLACE = "bridge.in_place"
"""Marks a function of a tensor, positions, new slices and the old ones, whose result is in the tensor's memory."""
_STORED, _APPENDED = "bridge.stored", "bridge.appended"


def is_appended(node: Node) -> bool:
    """Whether it stands for a `qnn.Append`, which takes no kernel."""
    return node.op == "call_pure_packed" and node.call.args[0].global_symbol == _APPENDED


def stored_at(node: Node) -> int | None:
    """The offset among the weights, if the node stands for a kernel's constants."""
    is_stored = node.op == "call_pure_packed" and node.call.args[0].global_symbol == _STORED
    return int(node.call.args[1]) if is_stored else None


def write_kernels(planned: Partition[Plan], backend: Backend, weights: WeightStore) -> Written:
    """Each kernel's constants go to `weights` at once, so that memory never holds all of them."""
    writer = _ModuleWriter(planned.graph, backend, weights)
    for size in dict.fromkeys(
        node.size for node in planned.graph.users if node.is_tensor and is_open(node.size)
    ):
        writer.builder.require(at_least(MAX_ELEMENTS, size)._replace(reason=SIZE_LIMIT))
    for step in planned.steps:
        with reported_for(step if isinstance(step, Node) else step.group.nodes[0]):
            writer.add(step)
    return writer.finish()


class _ModuleWriter:
    def __init__(self, graph: Graph, backend: Backend, weights: WeightStore) -> None:
        self.graph, self.backend, self.weights = graph, backend, weights
        self.builder, self.functions = Builder(graph), relax.BlockBuilder(graph.mod)
        self.values = dict(zip(graph.parameters, self.builder.parameters, strict=True))
        self.origins: dict[relax.Var, Origin] = {}
        self.written: dict[Hashable, tuple[tvm.ir.GlobalVar, list[relax.Expr], str]] = {}
        """By a group's likeness: its kernel, the arguments after the inputs, and its description."""
        self.returned: set[object] = set()

    def add(self, step: Plan | Node) -> None:
        if isinstance(step, Node) and isinstance(step.qnn, qnn.Append):
            parts = self._value(step.inputs[0]), self._own_copy(step.inputs[1]).expr
            self.values[step] = self.builder.emit(
                relax.call_pure_packed(_APPENDED, *parts, ty_args=step.expr.ty)
            )
        elif isinstance(step, Node) and isinstance(step.qnn, qnn.PutInPlace):
            self.values[step] = self._put_in_place(step, step.qnn.axis)
        elif isinstance(step, Node):
            self.values[step] = self._sorted(step) or self._emit(self._by_tvm(step), [step], BY_TVM)
        elif step.group.is_reshape:
            root, source = step.group.root, self._value(*step.group.inputs)
            self.values[root] = self.builder.emit(relax.op.reshape(source, root.shape))
        else:
            self.values[step.group.root] = self._call_kernel(step)

    def finish(self) -> Written:
        _, reads, outputs, leaves = ends_of(self.graph)
        updates = [
            node.inputs[0] if isinstance(node.qnn, qnn.Append | qnn.PutInPlace) else node for node in leaves
        ]
        state = [
            self.values[node] if reads[at : at + 1] == [old] else self._own_copy(node)
            for at, (node, old) in enumerate(zip(leaves, updates, strict=True))
        ]
        mod = self.builder.finish([*map(self._own_copy, outputs), *state])
        for name, function in self.functions.get().functions_items():
            if isinstance(function, tirx.PrimFunc):
                mod[name] = function
        return Written(mod, self.origins, self.weights)

    def _value(self, node: Node) -> relax.Expr:
        return node.expr if node.is_constant else self.values[node].expr

    def _emit(self, value: relax.Expr, nodes: list[Node], kernel: str) -> Node:
        result = self.builder.emit(
            value, "value"
        )  # Not the layer's name, which TVM would copy into its code.
        self.origins[result.expr] = Origin(nodes, kernel)
        return result

    def _call_kernel(self, plan: Plan) -> Node:
        group, likeness = plan.group, plan.group.likeness if plan.space is None else None
        if likeness is None or likeness not in self.written:
            kernel = self.backend.write(plan)
            # Named after ops alone, so no user's text reaches a symbol. Equal functions get one name.
            name = self.functions.add_func(kernel.function, group.nodes[0].op.replace(".", "_"))
            self.written[likeness] = (
                name,
                [*map(self._stored, kernel.constants), *axes_of(kernel.function)],
                kernel.description,
            )
        name, others, description = self.written[likeness]
        call = relax.call_tir(name, [*map(self._value, group.inputs), *others], group.root.expr.ty)
        return self._emit(call, group.nodes, description)

    def _call(
        self, function: tirx.PrimFunc, name: str, arguments: list[relax.Expr], types: Any
    ) -> relax.Expr:
        return relax.call_tir(
            self.functions.add_func(function, name), [*arguments, *axes_of(function)], types
        )

    def _stored(self, array: np.ndarray) -> relax.Expr:
        offset, kind = (
            relax.prim_value(self.weights.add(array)),
            relax.TensorType(array.shape, array.dtype.name),
        )
        return self.builder.emit(relax.call_pure_packed(_STORED, offset, ty_args=kind), "constants").expr

    def _sorted(self, node: Node) -> Node | None:
        if node.op not in ("sort", "argsort", "topk"):
            return None
        types = node.expr.ty if node.is_tensor else list(node.expr.ty.fields)
        call = self._call(self.backend.sort(node), node.op, [self._value(node.inputs[0])], types)
        return self._emit(call, [node], "sort")

    def _by_tvm(self, node: Node) -> relax.Expr:
        inputs = [self._value(operand) for operand in node.inputs]
        if node.op == "take" and node.attrs.mode == "fast":
            data, axis = node.inputs[0], node.attrs.axis
            check = index_into(data.size if axis is None else data.shape[int(axis)])
            return relax.op.take(inputs[0], self._checked(node, inputs[1], check), axis, "clip")
        if isinstance(node.qnn, qnn.Put):
            inputs[1] = self._checked(node, inputs[1], index_into(node.shape[node.qnn.axis]))
        if isinstance(node.qnn, qnn.EmbeddingBag):
            table, keys, starts, lengths, *gains = inputs
            check = bag_within(node.inputs[1].size)
            starts, lengths = (self._checked(node, each, check) for each in (starts, lengths))
            lengths = relax.op.subtract(self._checked(node, relax.op.add(starts, lengths), check), starts)
            return node.on(
                table, self._checked(node, keys, index_into(node.inputs[0].shape[0])), starts, lengths, *gains
            )
        return self._safe_division(node, *inputs) if may_trap(node) else node.on(*inputs)

    def _put_in_place(self, node: Node, axis: int) -> Node:
        state, positions, slices = map(self._value, node.inputs)
        positions = self._checked(node, positions, index_into(node.shape[axis]))
        old = self._emit(relax.op.take(state, positions, axis, "clip"), [node], BY_TVM).expr
        function = self.backend.put(node.inputs, axis).with_attr(IN_PLACE, True)
        result = self._emit(
            self._call(function, "put", [state, positions, slices, old], node.expr.ty), [node], "put"
        )
        self.returned.add(result)
        return result

    def _checked(self, node: Node, keys: relax.Expr, check: Check) -> relax.Expr:
        given = self.builder.emit(keys)
        function = self.backend.index_check(Node(relax.Var("keys", given.expr.ty)), check)
        call = self._call(function, "check_indices", [given.expr], given.expr.ty)
        return self._emit(call, [node], "index check").expr

    def _safe_division(self, node: Node, dividend: relax.Expr, divisor: relax.Expr) -> relax.Expr:
        """Zero is an error, and -1 becomes 1, with the sign on the dividend."""
        op, one = relax.op, qnn.constant(np.ones((), node.dtype))
        is_zero = op.equal(divisor, qnn.constant(np.zeros((), node.dtype)))
        checked = self._checked(node, op.astype(is_zero, "int32"), NO_ZERO_DIVISOR)
        is_replaced = op.logical_or(
            is_zero, op.astype(checked, "bool")
        )  # A card goes on after a failed check.
        if not node.dtype.startswith("u"):
            is_minus_one = self.builder.emit(op.equal(divisor, qnn.constant(np.array(-1, node.dtype)))).expr
            is_replaced = op.logical_or(is_replaced, is_minus_one)
            dividend = op.where(is_minus_one, op.negative(dividend), dividend)
        return node.on(dividend, op.where(is_replaced, one, divisor))

    def _own_copy(self, output: Node) -> Node:
        """A result must not share memory with an input, a constant or another result."""
        value = behind = self.builder.emit(self._value(output))
        while behind.op == "reshape":
            behind = behind.inputs[0]
        memory = (behind.inputs[0], behind.call.index) if behind.op == "item" else behind
        if (
            behind.op not in ("parameter", "constant")
            and not is_appended(behind)
            and memory not in self.returned
        ):
            self.returned.add(memory)
            return value
        if output.size:
            return self._call_kernel(self.backend.plan(Group(output, Load.whole(output))))
        return self._emit(relax.op.broadcast_to(value.expr, value.shape), [output], "copy")
