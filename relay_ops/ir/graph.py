"""Read the `main` function of a Relax module: straight-line dataflow, whose shapes are known.

A `Node` is a cached view of one Relax value. A binding's variable is named after the layer that it came from.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.sizes import Extent, Shape
from bridge.relay_ops.traits import TRAITS, Trait

Fact = TypeVar("Fact")
_SAMPLED = 256
"""Bytes that tell most constants apart."""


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
            return next(supply) if is_operand(arg) else arg

        value = self.call
        if isinstance(value, relax.Call):
            return relax.Call(value.op, [substitute(arg) for arg in value.args], value.attrs, value.ty_args)
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(inputs[0], value.index)
        return substitute(value)

    def copied(self, value: relax.Expr, inputs: Iterable[Node]) -> Node:
        """The same op and variable on other inputs, with what is already known of it."""
        node = copy.copy(self)
        node.value, node.inputs = value, list(inputs)
        return node

    def __repr__(self) -> str:
        return f"<{self.op} {self.layer!r} {self.expr.ty}>"


def is_operand(arg: relax.Expr) -> bool:
    return isinstance(arg.ty, relax.TensorType | relax.TupleType)


def options_of(value: relax.Expr) -> Hashable:
    """All of a call but its op and its operands."""
    if not isinstance(value, relax.Call):
        return getattr(value, "index", None)
    others = [arg for arg in value.args if not is_operand(arg) or not operands_of(relax.Tuple([arg]))]
    return tvm_ffi.StructuralKey([value.attrs, *others, *value.ty_args])


def operands_of(value: relax.Expr) -> list[relax.Expr]:
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    found = []
    for arg in value.args if isinstance(value, relax.Call) else value.fields:
        if isinstance(arg, relax.Tuple):
            found += operands_of(arg)
        elif is_operand(arg):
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


def _bytes(constant: Node) -> np.ndarray:
    return constant.data.reshape(-1).view("uint8")


def _same_call(node: Node, earlier: list[Node]) -> Node | None:
    """Among the earlier calls of its op on its inputs, which it joins if it is like none."""
    same = next((each for each in earlier if options_of(each.call) == options_of(node.call)), None)
    earlier += [node] * (same is None)
    return same


class Graph:
    """The live bindings of `main`, in order, with aliases and tuples seen through."""

    def __init__(self, mod: tvm.IRModule, *, keeps_unused: bool = False, merges: bool = False) -> None:
        """With `merges`, equal constants are one node, and so are equal calls on the same nodes."""
        self.mod = mod
        function = mod["main"]
        self.parameters = [Node(parameter) for parameter in function.params]
        known = {node.expr: node for node in self.parameters}
        constants: dict[Hashable, list[Node]] = {}
        calls: dict[Hashable, list[Node]] = {}

        def find(expr: relax.Expr) -> Node:
            if expr not in known:
                known[expr] = node = Node(expr)
                if merges and node.is_constant:
                    alike = constants.setdefault(
                        (node.shape, node.dtype, _bytes(node)[:_SAMPLED].tobytes()), []
                    )
                    alike.append(node)
                    known[expr] = next(
                        each for each in alike if each is node or np.array_equal(_bytes(each), _bytes(node))
                    )
            return known[expr]

        nodes = []
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            value = binding.value
            if not isinstance(value, relax.Call | relax.Tuple | relax.TupleGetItem):
                known[binding.var] = find(value)
                continue
            node = Node(binding.var, value, [find(argument) for argument in operands_of(value)])
            if node.op == "item" and node.inputs[0].op == "tuple":
                node = node.inputs[0].inputs[value.index]
            elif merges and (same := _same_call(node, calls.setdefault((node.op, *node.inputs), []))):
                node = same
            else:
                nodes.append(node)
            known[binding.var] = node

        result = function.body.body
        last = (
            Node(result, result, map(find, operands_of(result)))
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
