"""Read and rewrite the `main` function of a Relax module: straight-line dataflow, whose shapes are known.

A `Node` is a cached view of one Relax value. A binding's variable is named after the layer that it
came from, and whatever replaces the binding inherits that name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import tvm
from tvm import relax

from bridge.relay_ops import conditions, qnn, sizes
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.ir.agreement import agreed, broadcast_together, stated_shape
from bridge.relay_ops.ir.attributes import AXES, CONDITIONS, DECLINED, MAY_FIX_AXES
from bridge.relay_ops.sizes import Extent, OpenSizeError, Shape
from bridge.relay_ops.traits import TRAITS, Trait

Fact = TypeVar("Fact")


class Node:
    """A parameter, a constant, a tuple, or the result of one call."""

    def __init__(
        self, expr: relax.Expr, value: relax.Expr | None = None, inputs: Iterable[Node] = ()
    ) -> None:
        self.expr = expr
        """What other calls use to refer to this value."""
        self.value = value
        """What the variable is bound to."""
        self.inputs = list(inputs)
        """The tensor arguments in order, with those inside tuples spliced in."""
        self.uses = 1
        """How many nodes and outputs read this. While rewriting, it is the count before the rewrite."""

    @cached_property
    def op(self) -> str:
        """The op's name without "relax.", or "parameter", "constant", "tuple" or "item"."""
        if self.value is None:
            return "parameter" if isinstance(self.expr, relax.Var) else "constant"
        if isinstance(self.value, relax.Call):
            return str(self.value.op.name).removeprefix("relax.")
        return "item" if isinstance(self.value, relax.TupleGetItem) else "tuple"

    @cached_property
    def qnn(self) -> qnn.QnnOp | None:
        return qnn.OPS[self.op].from_call(self.value) if self.op in qnn.OPS else None

    def has(self, traits: Trait) -> bool:
        """Whether the op has any of these traits."""
        return bool(TRAITS.get(self.op, Trait.NONE) & traits)

    @property
    def call(self) -> relax.Call:
        assert self.value is not None
        return self.value

    @property
    def attrs(self) -> Any:
        return self.call.attrs

    @property
    def layer(self) -> str:
        return str(self.expr.name) if isinstance(self.expr, relax.Var) else ""

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.expr.ty, relax.TensorType)

    @cached_property
    def shape(self) -> Shape:
        return qnn.Type.of(self.expr).shape

    @cached_property
    def dtype(self) -> str:
        return str(self.expr.ty.dtype)

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def data(self) -> np.ndarray:
        """A constant's elements, without a copy."""
        if self.dtype == "bfloat16":  # NumPy cannot import it.
            return self.expr.value.numpy()
        return np.from_dlpack(self.expr.value)

    def on(self, *inputs: relax.Expr) -> relax.Expr:
        """This node's operation, on other inputs."""
        supply = iter(inputs)

        def substitute(arg: relax.Expr) -> relax.Expr:
            if isinstance(arg, relax.Tuple):
                return relax.Tuple([substitute(field) for field in arg.fields])
            return next(supply) if _is_operand(arg) else arg

        value = self.call
        if isinstance(value, relax.Call):
            return relax.Call(value.op, [substitute(arg) for arg in value.args], value.attrs, value.ty_args)
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(inputs[0], value.index)
        return substitute(value)

    def __repr__(self) -> str:
        return f"<{self.op} {self.layer!r} {self.expr.ty}>"


def _is_operand(arg: relax.Expr) -> bool:
    return isinstance(arg.ty, relax.TensorType | relax.TupleType)


def _operands(value: relax.Expr) -> list[relax.Expr]:
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    found = []
    for arg in value.args if isinstance(value, relax.Call) else value.fields:
        if isinstance(arg, relax.Tuple):
            found += _operands(arg)
        elif _is_operand(arg):
            found.append(arg)
    return found


def ancestors(outputs: Iterable[Node]) -> set[Node]:
    """The nodes and all that they depend on."""
    seen, pending = set(), list(outputs)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.inputs
    return seen


def bottom_up(
    sources: Callable[[Node], Sequence[Node]],
) -> Callable[[Callable[[Node], Fact]], Callable[[Node], Fact]]:
    """Decorates a function that calls itself on a node's `sources`. It then runs once a node, and never deeply."""

    def decorate(function: Callable[[Node], Fact]) -> Callable[[Node], Fact]:
        known: WeakKeyDictionary[Node, Fact] = WeakKeyDictionary()

        @wraps(function)
        def fact(node: Node) -> Fact:
            pending = [node]
            while pending:
                last = pending.pop()
                if last not in known:
                    if missing := [operand for operand in sources(last) if operand not in known]:
                        pending += [last, *missing]
                    else:
                        known[last] = function(last)
            return known[node]

        return fact

    return decorate


class Graph:
    """The live bindings of `main`, in order, with aliases and tuples seen through."""

    def __init__(self, mod: tvm.IRModule, *, keeps_unused: bool = False) -> None:
        self.mod = mod
        function = mod["main"]
        self.parameters = [Node(parameter) for parameter in function.params]
        known = {node.expr: node for node in self.parameters}

        def find(expr: relax.Expr) -> Node:
            if expr not in known:
                known[expr] = Node(expr)
            return known[expr]

        nodes = []
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            value = binding.value
            if not isinstance(value, relax.Call | relax.Tuple | relax.TupleGetItem):
                known[binding.var] = find(value)
                continue
            node = Node(binding.var, value, [find(argument) for argument in _operands(value)])
            if node.op == "item" and node.inputs[0].op == "tuple":
                node = node.inputs[0].inputs[value.index]
            else:
                nodes.append(node)
            known[binding.var] = node

        result = function.body.body
        last = (
            Node(result, result, map(find, _operands(result)))
            if isinstance(result, relax.Tuple)
            else find(result)
        )
        self.returns_tuple = last.op == "tuple"
        self.outputs = last.inputs if self.returns_tuple else [last]
        live = ancestors([*self.outputs, *nodes] if keeps_unused else self.outputs)
        self.nodes = [node for node in nodes if node in live]
        self.users: dict[Node, list[Node]] = {node: [] for node in (*live, *self.parameters)}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                self.users[source].append(node)
        returned = set(self.outputs)
        for node, users in self.users.items():
            node.uses = len(users) + (node in returned)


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
        same = all(new.expr.same_as(old) for new, old in zip(inputs, _operands(node.call), strict=True))
        value = (
            node.call
            if same
            else self._typed(self._flatten(node.on(*(tensor.expr for tensor in inputs)), []))
        )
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
            if not isinstance(arg, relax.Call | relax.TupleGetItem) and not _is_operand(arg):
                return arg
            inputs.append(self.emit(arg))
            return inputs[-1].expr

        if isinstance(value, relax.Call):
            return relax.Call(value.op, [operand(arg) for arg in value.args], value.attrs, value.ty_args)
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(operand(value.tuple_value), value.index)
        return operand(value)

    def _bind(self, value: relax.Expr, inputs: Sequence[Node], original: Node | None = None) -> Node:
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


def empty_module(parameters: Sequence[relax.Var], *, returns_tuple: bool, attrs: Any = None) -> tvm.IRModule:
    """What a `Builder` starts from, where there is no module to rewrite."""
    body = relax.BlockBuilder().normalize(relax.Tuple([]) if returns_tuple else qnn.constant(np.float32(0)))
    return tvm.IRModule(
        {"main": relax.Function(parameters, body, attrs=attrs).with_attr("global_symbol", "main")}
    )


def rewrite(mod: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """One sweep from inputs to outputs. A rule sees inputs that are already rewritten."""
    graph = Graph(mod)
    builder = Builder(graph, rules)
    new = dict(zip(graph.parameters, builder.parameters, strict=True))

    def find(node: Node) -> Node:
        return builder.emit(node.expr) if node.is_constant else new[node]

    for old, parameter in new.items():
        parameter.uses = old.uses
    for node in graph.nodes:
        new[node] = builder.copy(node, [find(operand) for operand in node.inputs])
    return builder.finish([find(output) for output in graph.outputs])
