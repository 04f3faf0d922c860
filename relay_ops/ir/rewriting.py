"""Rewrite the `main` function of a Relax module by rules. Whatever replaces a binding inherits its name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import structural_equal

from bridge.relay_ops import conditions, qnn, sizes
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.ir.agreement import agreed, broadcast_together, stated_shape
from bridge.relay_ops.ir.attributes import AXES, CONDITIONS, DECLINED, MAY_FIX_AXES
from bridge.relay_ops.ir.graph import Graph, Node, ancestors, is_operand, operands_of
from bridge.relay_ops.sizes import OpenSizeError
from bridge.relay_ops.traits import TRAITS, Trait


@dataclass(frozen=True)
class Declined:
    """A rule's answer for a node that is of its kind, but that it cannot rewrite."""

    reason: str


Rule = Callable[[Node, "Builder"], "Node | relax.Expr | np.ndarray | Declined | None"]
"""Gives what should replace a node, or None if the node is not of its kind. An expression may nest calls."""

MAX_REWRITES = 16
"""How often a replacement may be replaced in turn, and how many ops a rule may look back along.

Rules only make a graph better, so stopping early is safe. It keeps a sweep linear in any graph.
"""


class Builder:
    """Builds a new `main` for a graph. Every call that it emits is offered to the rules first."""

    def __init__(self, source: Graph, rules: Sequence[Rule] = ()) -> None:
        self.source, self.rules = source, rules
        self.layer = ""
        """The name that new bindings get."""
        self.declined: dict[Node, Declined] = {}
        self.is_open = AXES.get(source.mod) is not None
        self._may_fix = MAY_FIX_AXES.get(source.mod, [])
        stated = map(Condition.from_json, CONDITIONS.get(source.mod, []))
        self._conditions = {condition.violation: condition for condition in stated}
        self._types = relax.BlockBuilder()
        self._depth = 0
        self._nodes: list[Node] = []
        self._known: dict[relax.Expr, Node] = {}
        self.parameters = [self.emit(parameter.expr) for parameter in source.parameters]

    def emit(self, value: Node | relax.Expr | np.ndarray | np.generic, layer: str | None = None) -> Node:
        if isinstance(value, Node):
            return value
        if isinstance(value, np.ndarray | np.generic):
            value = qnn.constant(value)
        if not isinstance(value, relax.Call | relax.Tuple | relax.TupleGetItem):
            if value not in self._known:
                self._known[value] = Node(value)
            return self._known[value]
        outer, self.layer = self.layer, self.layer if layer is None else layer
        try:
            inputs: list[Node] = []
            value = self._flatten(value, inputs)
            if self.is_open and not (other := self._agreed(value)).same_as(value):
                return self.emit(other)
            return self._bind(self._typed(value), inputs)
        finally:
            self.layer = outer

    def require(self, condition: Condition) -> None:
        """Have every call checked for this."""
        if condition.violation == 0 or condition.violation in self._conditions:
            return
        if not sizes.is_open(condition.violation):
            raise OpenSizeError(f"it needs {condition.text}, which never holds")
        condition.refuse_if_it_fixes(self._may_fix)
        self._conditions[condition.violation] = condition._replace(
            reason=condition.reason or f"layer {self.layer!r}"
        )

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        """Emit a node of the source graph on the given inputs."""
        self.layer = node.layer
        pairs = [(new.expr, old) for new, old in zip(inputs, operands_of(node.call), strict=True)]
        if all(new.same_as(old) for new, old in pairs):
            return self._bind(node.call, inputs, node)
        value = self._flatten(node.on(*(new for new, _ in pairs)), [])
        if not isinstance(value, relax.Call) or not all(
            structural_equal(new.ty, old.ty) for new, old in pairs
        ):
            return self._bind(self._typed(value), inputs, node)
        # Most nodes of a sweep are as they were, and finding their types again would be most of its time.
        value = relax.Call(value.op, value.args, value.attrs, value.ty_args, ret_ty=node.expr.ty)
        return self._bind(value, inputs, node)

    def finish(self, outputs: Sequence[Node]) -> tvm.IRModule:
        live = ancestors(outputs)
        result = (
            relax.Tuple([output.expr for output in outputs]) if self.source.returns_tuple else outputs[0].expr
        )
        result = self._types.normalize(result)
        output = relax.Var("output", result.ty)
        bindings = [relax.VarBinding(node.expr, node.value) for node in self._nodes if node in live]
        body = relax.SeqExpr([relax.DataflowBlock([*bindings, relax.VarBinding(output, result)])], output)
        body = self._types.normalize(body)
        old = self.source.mod["main"]
        mod = self.source.mod.clone()
        mod["main"] = relax.Function(old.params, body, result.ty, attrs=old.attrs)
        if reasons := {node.layer: answer.reason for node, answer in self.declined.items() if node in live}:
            DECLINED.set(mod, DECLINED.get(mod, {}) | reasons)
        if self._conditions:
            CONDITIONS.set(mod, [condition.to_json() for condition in self._conditions.values()])
        return mod

    def _agreed(self, call: relax.Expr) -> relax.Expr:
        if not isinstance(call, relax.Call):
            return call
        found = agreed(call, self.require)
        if (
            found.same_as(call)
            and len(call.args) > 1
            and all(isinstance(arg.ty, relax.TensorType) for arg in call.args)
        ):
            kind = self._types.normalize(relax.Call(call.op, call.args, call.attrs, call.ty_args)).ty
            if isinstance(kind, relax.TensorType) and kind.shape is None:
                return broadcast_together(call, self.require)
        return found

    def _typed(self, value: relax.Expr) -> relax.Expr:
        """With its type, in which open extents have their one spelling."""
        value = self._types.normalize(value)
        if not self.is_open or not isinstance(value, relax.Call):
            return value
        name = str(getattr(value.op, "name", "")).removeprefix("relax.")
        has_window = bool(TRAITS.get(name, Trait.NONE) & (Trait.CONVOLUTION | Trait.POOL))

        def respelled(kind: tvm.ir.Type) -> tvm.ir.Type:
            if isinstance(kind, relax.TupleType):
                return relax.TupleType(list(map(respelled, kind.fields)))
            if not isinstance(getattr(kind, "shape", None), relax.ShapeExpr):
                raise OpenSizeError(
                    "its result's shape cannot be found from open axes; give them fixed sizes"
                )
            shape = stated_shape(value, name) or tuple(map(sizes.from_tir, kind.shape))
            for axis, extent in enumerate(shape):
                self.require(conditions.at_least(extent, int(has_window and axis > 0)))
            return relax.TensorType(shape, kind.dtype)

        return relax.Call(value.op, value.args, value.attrs, value.ty_args, ret_ty=respelled(value.ty))

    def _flatten(self, value: relax.Expr, inputs: list[Node]) -> relax.Expr:
        def operand(arg: relax.Expr) -> relax.Expr:
            if isinstance(arg, relax.Tuple):
                return self._types.normalize(relax.Tuple([operand(field) for field in arg.fields]))
            if not isinstance(arg, relax.Call | relax.TupleGetItem) and not is_operand(arg):
                return arg
            inputs.append(self.emit(arg))
            return inputs[-1].expr

        if isinstance(value, relax.Call):
            return relax.Call(value.op, [operand(arg) for arg in value.args], value.attrs, value.ty_args)
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(operand(value.tuple_value), value.index)
        return operand(value)

    def _bind(self, value: relax.Expr, inputs: Sequence[Node], original: Node | None = None) -> Node:
        # A node that keeps its variable leaves its users as they are, and most nodes of a sweep do.
        keeps = (
            original is not None and value.ty.same_as(original.expr.ty) and original.expr not in self._known
        )
        if original is not None and keeps and isinstance(original.expr, relax.DataflowVar):
            node = original.copied(value, inputs)
        else:
            node = Node(relax.DataflowVar(self.layer, value.ty), value, inputs)
        if original is not None:
            node.uses = original.uses
        self._known[node.expr] = node
        self._nodes.append(node)
        if self._depth == MAX_REWRITES:
            return node
        self._depth += 1
        try:
            return self._apply_rules(node)
        finally:
            self._depth -= 1

    def _apply_rules(self, node: Node) -> Node:
        for rule in self.rules:
            first_new = len(self._nodes)
            replacement = rule(node, self)
            if isinstance(replacement, Declined):
                self.declined[node] = replacement
            elif replacement is not None:
                result = self.emit(replacement)
                is_new = result in self._nodes[first_new:]
                result.uses = node.uses if is_new else result.uses + node.uses - 1
                return result
        return node


def with_attrs(node: Node, inputs: list[relax.Expr], **changes: Any) -> relax.Call:
    call, attrs = node.on(*inputs), node.attrs
    fields = {field.name: getattr(attrs, field.name) for field in type(attrs).__tvm_ffi_type_info__.fields}
    key = type(attrs).__tvm_ffi_type_info__.type_key
    return relax.Call(call.op, call.args, tvm.ir.make_node(key, **fields | changes))


def empty_module(parameters: Sequence[relax.Var], *, returns_tuple: bool, attrs: Any = None) -> tvm.IRModule:
    """What a `Builder` starts from, where there is no module to rewrite."""
    body = relax.BlockBuilder().normalize(relax.Tuple([]) if returns_tuple else qnn.constant(np.float32(0)))
    return tvm.IRModule(
        {"main": relax.Function(parameters, body, attrs=attrs).with_attr("global_symbol", "main")}
    )


def rewrite(mod: tvm.IRModule, *rules: Rule, merges: bool = False) -> tvm.IRModule:
    """One sweep from inputs to outputs. A rule sees inputs that are already rewritten. `merges` is `Graph`'s."""
    graph = Graph(mod, merges=merges)
    builder = Builder(graph, rules)
    new = dict(zip(graph.parameters, builder.parameters, strict=True))

    def find(node: Node) -> Node:
        return builder.emit(node.expr) if node.is_constant else new[node]

    for old, parameter in new.items():
        parameter.uses = old.uses
    for node in graph.nodes:
        new[node] = builder.copy(node, [find(operand) for operand in node.inputs])
    return builder.finish([find(output) for output in graph.outputs])
