"""Which axes of a call's inputs are open: from `dynamic_shapes`, or from an exported program's own."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from bridge.frontend.pytorch.inputs import Call, key_name
from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.sizes import Extent, Shape

_ASKED = "dynamic_shapes"


@dataclass
class OpenAxes:
    shapes: dict[str, Shape] = field(default_factory=dict)
    """Of the inputs that have any."""
    examples: dict[str, int] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    may_fix: list[str] = field(default_factory=list)
    """Those that are open only if the model allows it."""
    of_state: list[str] = field(default_factory=list)
    """Those whose sizes an earlier call left."""
    counts: set[str] = field(default_factory=set)
    """Those of them that are no tensor's extent."""
    _roots: dict[Any, Extent] = field(default_factory=dict)

    def add(self, name: str, size: int, where: str, low: Any, high: Any, reason: str) -> Extent:
        if not size:
            raise InputError(f"{where} is open, so its example needs a size of 1 or more")
        if self.examples.setdefault(name, size) != size:
            raise InputError(
                f"{name!r} is both {self.examples[name]} and {size} in the example, the latter on {where}"
            )
        extent = sizes.axis(name)
        if low:
            self.require(conditions.at_least(extent, int(low)), reason)
        if high is not None and high < sys.maxsize - 1:
            self.require(conditions.at_least(int(high), extent), reason)
        return extent

    def add_of_state(self, name: str, size: int, is_count: bool) -> None:
        if name not in self.of_state:
            self.examples[name] = size
            self.of_state.append(name)
            self.may_fix.append(name)
            self.counts.add(name)
        if not is_count:
            self.counts.discard(name)

    def derive(self, extent: Extent, root: Any, times: int, plus: int, reason: str) -> None:
        """The extent is `times * root + plus`."""
        self.require(conditions.equal((extent - plus) % times, 0), reason)
        own = (extent - plus) // times
        self.require(conditions.equal(self._roots.setdefault(root, own), own), reason)

    def require(self, condition: Condition, reason: str) -> None:
        if not condition.holds_at(self.examples):
            raise InputError(
                f"{reason} needs {condition.text}, and the example has {self.examples}; give one that fits"
            )
        self.conditions.append(condition._replace(reason=reason))


def asked_axes(model: nn.Module, call: Call, dynamic_shapes: Any) -> OpenAxes:
    """As `torch.export` takes them, but an argument may be left out."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection, or AdditionalInputs.
        args, kwargs = call.split(call.arguments)
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(call.arguments):
        dynamic_shapes = dict(zip(call.arguments, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping) or not set(dynamic_shapes) <= set(call.arguments):
        raise InputError(
            f"dynamic_shapes must be a tuple with an entry for each argument, or a dict by their names, which are "
            f'{list(call.arguments)}: as in ({{0: Dim("batch")}},). It is {dynamic_shapes!r:.80}'
        )
    axes = OpenAxes()
    for keys, leaf in pytree.tree_leaves_with_path(call.arguments):
        name = "_".join(map(key_name, keys))
        stated = _entry(dynamic_shapes, keys, name)
        if stated is not None and not isinstance(leaf, torch.Tensor):
            raise InputError(f"dynamic_shapes has an entry for {name!r}, which is no tensor; give None")
        if stated is not None:
            dims = _by_axis(stated, leaf.ndim, name)
            shape = tuple(_extent(axes, dims.get(at), size, name, at) for at, size in enumerate(leaf.shape))
            axes.shapes |= {name: shape} if sizes.is_open(*shape) else {}
    return axes


def _entry(stated: Any, keys: Any, name: str) -> Any:
    for key in keys:
        step = getattr(key, "key", getattr(key, "idx", getattr(key, "name", None)))
        if isinstance(stated, Mapping):
            stated = stated.get(step)
        elif isinstance(stated, tuple | list) and isinstance(step, int):
            stated = stated[step] if step < len(stated) else None
        elif stated is not None:
            raise InputError(f"dynamic_shapes must nest as the arguments do, and does not for {name!r}")
    return stated


def _by_axis(stated: Any, rank: int, name: str) -> dict[int, Any]:
    if isinstance(stated, tuple | list) and len(stated) == rank:
        return dict(enumerate(stated))
    if isinstance(stated, Mapping) and all(type(at) is int and -rank <= at < rank for at in stated):
        return {at % rank: dim for at, dim in stated.items()}
    raise InputError(
        f"input {name!r} has {rank} axes, so dynamic_shapes needs a dict by their numbers or a tuple of {rank} for it, "
        f"not {stated!r:.80}"
    )


def _extent(axes: OpenAxes, dim: Any, size: int, name: str, at: int) -> Extent:
    hint, where = getattr(getattr(dim, "type", None), "name", ""), f"axis {at} of input {name!r}"
    if dim is None or hint == "STATIC" or (type(dim) is int and dim == size):
        return size
    if hint:
        axes.may_fix += [f"{name}[{at}]"] * (hint == "AUTO")
        return axes.add(f"{name}[{at}]", size, where, dim.min, dim.max, _ASKED)
    if not isinstance(dim, torch.export.Dim):
        raise InputError(
            f"dynamic_shapes gives {where}, of size {size}, {dim!r:.40}; give a torch.export.Dim, or None"
        )
    extent = axes.add(dim.__name__, size, where, dim.min, dim.max, _ASKED)
    of_root = getattr(dim, "fn", lambda root: root)
    axes.derive(extent, getattr(dim, "root", dim).__name__, of_root(1) - of_root(0), of_root(0), _ASKED)
    return extent


def exported_axes(model: nn.Module, call: Call) -> OpenAxes:
    """Each is named after the first place where it appears, since a saved program keeps no names."""
    axes, names, reason = OpenAxes(), dict[Any, str](), "the exported program"
    if not isinstance(model, fx.GraphModule) or getattr(model, "_in_spec", None) is None:
        return axes
    declared = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
    tensors = [value for value in declared if isinstance(value, torch.Tensor)]
    for (name, example), tensor in zip(call.inputs.items(), tensors, strict=False):
        shape = list(example.shape)
        for at, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and len(symbols := (expr := size.node.expr).free_symbols) == 1:
                (root,), limits = symbols, size.node.shape_env.bound_sympy(expr)
                low = limits.lower if limits.lower > 2 else 0  # As PyTorch does, which lets 0 and 1 through.
                own = names.setdefault(expr, f"{name}[{at}]")
                shape[at] = axes.add(
                    own, shape[at], f"axis {at} of input {name!r}", low, limits.upper, reason
                )
                axes.derive(shape[at], root, int(expr.coeff(root)), int(expr.subs(root, 0)), reason)
        axes.shapes |= {name: tuple(shape)} if sizes.is_open(*shape) else {}
    axes.may_fix = list(axes.examples)
    return axes
