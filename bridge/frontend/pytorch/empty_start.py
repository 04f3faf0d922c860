"""Find out whether a model's first call is a later one on empty state. A decoder then needs only one function."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
import tvm
from torch import fx

from bridge.frontend.pytorch.capture import Capture
from bridge.frontend.pytorch.primitives import aten
from bridge.frontend.pytorch.repetition import EMPTY_STATE
from bridge.frontend.pytorch.schemas import map_each
from bridge.frontend.pytorch.values import bits
from bridge.relay_ops import sizes
from bridge.relay_ops.ir.attributes import AXES, CONDITIONS
from bridge.relay_ops.ir.axes import conditions_of, example_sizes
from bridge.relay_ops.sizes import Extent, Shape

_KEEP_ELEMENTS = (aten.reshape.default, aten.expand.default, aten.slice.Tensor)
_MOST_FOLDED = 2**12
"""Elements of a constant that is compared by its values. Larger ones are the same object in both graphs."""


def starting_empty(first: Capture, later: Capture, mod: tvm.IRModule) -> tvm.IRModule | None:
    """`mod`, the module of `later`, with conditions that let it start. None if it is not right for the first call."""
    assert later.state is not None
    if not (count := later.state.reads):
        return None
    slots = later.module.graph.find_nodes(op="placeholder")[-count:]
    # An axis that was tied to an input's is as the first call left it. A session starts the others at 0.
    start: dict[str, Extent] = {
        str(axis): 0 if str(axis) in example_sizes(mod) else extent
        for slot, left in zip(slots, first.module.graph.output_node().args[0][-count:], strict=True)
        for axis, extent in zip(_extents(slot, {}), _extents(left, {}), strict=True)
        if sizes.is_open(axis)
    }
    if not all(0 in _extents(slot, start) for slot in slots):
        return None
    own = {each.violation for each in later.axes.conditions if each.reason != EMPTY_STATE}
    needs = {sizes.substitute(violation, start) for violation in own} - {0}
    numbers: dict[Hashable, int] = {}
    if needs != {each.violation for each in first.axes.conditions} - {0}:
        return None
    if _numbered(first, {}, numbers) != _numbered(later, start, numbers):
        return None
    kept = [each for each in conditions_of(mod) if each.reason != EMPTY_STATE]
    if any(not sizes.is_open(at := sizes.substitute(each.violation, start)) and at for each in kept):
        return None
    mod = mod.clone()
    CONDITIONS.set(mod, [each.to_json() for each in kept])
    AXES.set(mod, {name: first.axes.examples.get(name, 0) for name in example_sizes(mod)})
    return mod


def _extents(node: fx.Node, values: Mapping[str, Extent]) -> Shape:
    own = node.meta.get("extents") or getattr(node.meta["val"], "shape", ())
    return tuple(sizes.substitute(extent, values) if sizes.is_open(extent) else extent for extent in own)


def _numbered(captured: Capture, values: Mapping[str, Extent], numbers: dict[Hashable, int]) -> list[int]:
    """A number for each output, which is equal for two that are computed alike when the axes have these values."""
    found: dict[fx.Node, int] = {}
    constants: dict[fx.Node, torch.Tensor] = {}

    def key_of(node: fx.Node) -> Hashable:
        shape, args = (
            _extents(node, values),
            map_each(sizes.Size, lambda n: sizes.substitute(n, values), node.args),
        )
        if node.op == "placeholder":
            return node.meta["layer"]
        if node.op == "get_attr":
            constants[node] = getattr(captured.module, node.target)
        elif 0 in shape:
            return shape, node.meta["val"].dtype
        elif _is_small(shape) and _is_known(args, constants):
            constants[node] = node.target(*map_each(fx.Node, constants.__getitem__, args), **node.kwargs)
        if isinstance(known := constants.get(node), torch.Tensor):
            elements = bits(known).flatten().tolist() if _is_small(shape) else [known.data_ptr()]
            return shape, known.dtype, *elements
        if node.target is aten.cat.default:
            args = [part for part in args[0] if 0 not in _extents(part, values)], args[1]
            if len(args[0]) == 1:
                return args[0][0]
        if node.target in _KEEP_ELEMENTS and shape == _extents(args[0], values):
            return args[0]
        return node.target, repr((map_each(fx.Node, lambda each: f"#{found[each]}", args), dict(node.kwargs)))

    *nodes, output = captured.module.graph.nodes
    for node in nodes:
        key = key_of(node)
        found[node] = found[key] if isinstance(key, fx.Node) else numbers.setdefault(key, len(numbers))
    return [found[node] for node in output.args[0]]


def _is_small(shape: Shape) -> bool:
    return not sizes.is_open(*shape) and torch.Size(shape).numel() <= _MOST_FOLDED


def _is_known(args: Any, constants: Mapping[fx.Node, torch.Tensor]) -> bool:
    unknown: list[Any] = []
    map_each((fx.Node, sizes.Size), unknown.append, args)
    return all(isinstance(constants.get(each), torch.Tensor) for each in unknown)
