"""Compute sizes from Dynamo's symbols, so that reading one does not need its tensor to exist in PyTorch."""

from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def fix_settings(graph: fx.Graph) -> None:
    """`dynamic=True` makes even a layer's epsilon an input. Have Dynamo guard each float that is no argument."""
    if torch._dynamo.config.assume_static_by_default:
        return  # Then a float is an input only because it has changed.
    for node in graph.find_nodes(op="call_method"):
        value = node.meta.get("example_value")
        if node.target == "item" and isinstance(value, torch.SymFloat) and value.node.has_hint():
            given = node.args[0].meta.get("grapharg")
            if given is not None and not isinstance(getattr(given.source, "base", given.source), LocalSource):
                guard_scalar(value)


def size_symbols(graph: fx.Graph) -> set[sympy.Symbol]:
    """Those in the shapes of inputs and of data-dependent results. Any other integer may be negative, or huge."""
    sources = (node for node in graph.nodes if node.op == "placeholder" or node.meta.get("unbacked_bindings"))
    values = tree_leaves([node.meta.get("example_value") for node in sources])
    return set(free_symbols([x.shape for x in values if torch.is_tensor(x)]))


def detach_sizes(graph: fx.Graph) -> None:
    """Replace each read of a tensor's sizes by a formula, and each number that Dynamo has fixed by its value."""
    symbols: dict[sympy.Symbol, fx.Proxy] = {}
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def spelled(number: Any) -> Any:
        if isinstance(number, int):
            return number
        result = sympy_interp(PythonReferenceAnalysis, symbols, number.node.expr)
        return result.node if isinstance(result, fx.Proxy) else result

    for node in list(graph.nodes):
        value = node.meta.get("example_value")
        numbers = list(value) if isinstance(value, tuple) else [value]
        if not numbers or not all(isinstance(number, (int, *SYMBOLIC)) for number in numbers):
            continue
        formulas = [number.node.expr for number in numbers if isinstance(number, SYMBOLIC)]
        used = set().union(*(formula.free_symbols for formula in formulas))
        reads_tensor = any(torch.is_tensor(arg.meta.get("example_value")) for arg in node.all_input_nodes)
        if formulas and used <= symbols.keys() and (reads_tensor or not used) and _is_pure(node):
            with graph.inserting_before(node):
                results = [spelled(number) for number in numbers]
                result = results[0]
                if isinstance(value, tuple):
                    result = graph.call_function(type(value), (results,))
            _replace(node, result)
        elif isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
            symbols.setdefault(value.node.expr, fx.Proxy(node, tracer))


def _is_pure(node: fx.Node) -> bool:
    return not node.meta.get("unbacked_bindings") and not isinstance(
        node.target, torch._ops.HigherOrderOperator
    )


def _replace(node: fx.Node, result: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda arg: result if arg is node else arg
        )
    if node.op != "placeholder":
        node.graph.erase_node(node)
