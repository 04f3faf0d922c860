"""A module's open axes, and the same module with other sizes in their place."""

import itertools
from collections.abc import Mapping

import tvm
from tvm import relax

from bridge.relay_ops import sizes
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.errors import InputError, UnsupportedModelError
from bridge.relay_ops.ir.attributes import AXES, CONDITIONS, MAY_FIX_AXES
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.rewriting import Builder, empty_module


def example_sizes(mod: tvm.IRModule) -> dict[str, int]:
    """By the name of each open axis. It is empty for a module of fixed shapes."""
    return dict(AXES.get(mod) or {})


def conditions_of(mod: tvm.IRModule) -> list[Condition]:
    return list(map(Condition.from_json, CONDITIONS.get(mod, [])))


def usual_size(axis: int, rank: int) -> int:
    """For an open axis that has no example. A first axis of several is taken for a batch."""
    return 1 if axis == 0 and rank > 1 else 128


def with_allowed_examples(mod: tvm.IRModule) -> tvm.IRModule:
    """For a source that has no example: the first sizes near the stated ones that meet the conditions, if any do."""
    stated, conditions = example_sizes(mod), conditions_of(mod)
    for first, other in itertools.product(
        (1, 2, 4, 8), (128, 224, 256, 384, 512, *range(127, 0, -1), *range(129, 2049))
    ):
        values = {name: {0: 0, 1: first}.get(size, other) for name, size in stated.items()}
        if all(condition.holds_at(values) for condition in conditions):
            if values != stated:
                AXES.set(mod, values)
            break
    return mod


def require_optional_axes(mod: tvm.IRModule, task: str) -> None:
    """For what cannot be done with open axes. Those that nobody insisted on may be fixed instead."""
    if names := [name for name in example_sizes(mod) if name not in MAY_FIX_AXES.get(mod, [])]:
        raise UnsupportedModelError(
            f"{task} needs fixed shapes, and the model leaves {' and '.join(map(repr, names))} open. Import it "
            "without dynamic_shapes, or give every size in input_shapes or --input-shapes."
        )


def with_own_variables(mod: tvm.IRModule) -> tvm.IRModule:
    """A module that was pickled has copies of the variables that `sizes` keeps."""
    extents = (extent for parameter in mod["main"].params for extent in parameter.ty.shape)
    variables = [extent for extent in extents if isinstance(extent, tvm.tirx.Var)]
    return (
        mod
        if all(each.same_as(sizes.variable(str(each.name))) for each in variables)
        else with_sizes(mod, {})
    )


def with_sizes(mod: tvm.IRModule, values: Mapping[str, int]) -> tvm.IRModule:
    """The module with these axes fixed. Raises InputError if it does not allow their sizes."""
    kept = []
    for condition in conditions_of(mod):
        violation = sizes.substitute(condition.violation, values)
        if sizes.is_open(violation):
            kept.append(condition._replace(violation=violation).to_json())
        elif violation:
            given = ", ".join(
                f"{name} = {values[name]}" for name in sorted(sizes.axes_in(condition.violation))
            )
            raise InputError(
                f"With {given}, the model cannot run: {condition.reason} needs {condition.text}."
            )

    def fixed(arg: relax.Expr) -> relax.Expr:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple(list(map(fixed, arg.fields)))
        if isinstance(arg, relax.ShapeExpr):
            return relax.ShapeExpr(list(map(fixed, arg.values)))
        if isinstance(arg.ty, tvm.ir.PrimType) and str(arg.ty) == "int64":
            extent = sizes.substitute(sizes.from_tir(arg), values)
            return extent.asobject() if sizes.is_open(extent) else tvm.tirx.IntImm("int64", extent)
        return arg

    graph = Graph(mod)
    parameters = [
        relax.Var(node.layer, relax.TensorType(fixed(node.expr.ty.shape), node.dtype))
        for node in graph.parameters
    ]
    empty = empty_module(parameters, returns_tuple=graph.returns_tuple, attrs=mod["main"].attrs)
    AXES.set(empty, {name: size for name, size in example_sizes(mod).items() if name not in values} or None)
    CONDITIONS.set(empty, kept)
    builder = Builder(Graph(empty))
    new = dict(zip(graph.parameters, builder.parameters, strict=True))

    def find(node: Node) -> Node:
        return builder.emit(node.expr) if node.is_constant else new[node]

    for node in graph.nodes:
        value = node.on(*(find(operand).expr for operand in node.inputs))
        if isinstance(value, relax.Call):
            value = relax.Call(value.op, list(map(fixed, value.args)), value.attrs, value.ty_args)
        new[node] = builder.emit(value, node.layer)
    return builder.finish(list(map(find, graph.outputs)))
