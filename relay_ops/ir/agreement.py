"""Make a call's operands agree where their open extents must be equal, but are not spelled alike.

Equality becomes a condition of the model, and an operand is sliced to the other's extent. On a call that is allowed
the slice takes everything. So in a module, extents that must be equal always have one spelling.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.qnn import Type
from bridge.relay_ops.ranges import Range, take_ranges
from bridge.relay_ops.sizes import Extent, Shape, Size
from bridge.relay_ops.traits import TRAITS, Trait

Require = Callable[[Condition], None]

_NEED_FIXED_SHAPES = (
    *("einsum", "scatter_elements", "scatter_nd", "gather_nd", "split", "stack", "nn.pixel_shuffle"),
    "nn.attention",
)
_NEED_AN_ELEMENT = ("max", "min", "argmax", "argmin")
_NORMS = ("nn.layer_norm", "nn.rms_norm", "nn.batch_norm", "nn.group_norm", "nn.instance_norm")


def fitted(value: relax.Expr, shape: Shape, require: Require) -> relax.Expr:
    """The tensor, with these extents in place of its own. An axis of extent 1 stays so."""
    own = Type.of(value).shape
    wanted = [old if old == 1 else new for old, new in zip(own, shape[len(shape) - len(own) :], strict=True)]
    if wanted == list(own):
        return value
    for old, new in zip(own, wanted, strict=True):
        require(conditions.equal(old, new))
    return take_ranges(value, [Range(0, extent) for extent in wanted], is_open=True)


def common_shape(*shapes: Shape) -> Shape:
    """What they broadcast to. Of extents that must be equal, it has the simplest."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(_simplest([extent for extent in column if extent != 1] or [1]) for column in columns)


def broadcast_together(call: relax.Call, require: Require) -> relax.Call:
    shape = common_shape(*(Type.of(arg).shape for arg in call.args))
    return _on(call, [fitted(arg, shape, require) for arg in call.args])


def agreed(call: relax.Call, require: Require) -> relax.Expr:
    """For the ops whose types TVM would infer without proof. Gives the call itself if nothing is amiss."""
    name, first = str(call.op.name).removeprefix("relax."), call.args[0] if call.args else None
    if first is None or not isinstance(first.ty, relax.TensorType | relax.TupleType):
        return call
    operands = first.fields if isinstance(first, relax.Tuple) else call.args
    shapes = [Type.of(operand).shape for operand in operands if isinstance(operand.ty, relax.TensorType)]
    if name in ("reshape", "broadcast_to"):
        return _reshaped(call, name, tuple(map(sizes.from_tir, call.args[1].values)), require)
    if not (found := [extent for shape in shapes for extent in shape if isinstance(extent, Size)]):
        return call
    if name in _NEED_FIXED_SHAPES or (name == "nn.pad" and call.attrs.pad_mode != "constant"):
        found[0].refuse()
    if name == "concat":
        return _concatenated(call, shapes, require)
    if name == "matmul":
        return _multiplied(call, shapes[0], shapes[1], require)
    if name == "strided_slice" and not call.attrs.assume_inbound:
        ranges = [Range(0, extent) for extent in shapes[0]]
        for axis, *bounds in zip(*(map(sizes.from_tir, arg.fields) for arg in call.args[1:]), strict=True):
            ranges[axis] = Range.sliced(shapes[0][axis], *bounds)
        return take_ranges(first, ranges, is_open=True)
    for condition in _conditions(name, call, shapes):
        require(condition)
    return call


def stated_shape(call: relax.Call, name: str) -> Shape | None:
    """Of a call whose open bounds give its extents. TVM would simplify those by what it assumes of other tensors."""
    if name == "arange" and all(str(arg.ty) == "int64" for arg in call.args):
        shape, bounds = [0], [(0, *map(sizes.from_tir, call.args))]
    elif name == "strided_slice" and call.attrs.assume_inbound:
        shape = list(Type.of(call.args[0]).shape)
        bounds = list(zip(*(map(sizes.from_tir, arg.fields) for arg in call.args[1:]), strict=True))
    else:
        return None
    for axis, start, stop, *step in bounds:
        shape[axis] = -((start - stop) // math.prod(step))
    return tuple(shape) if sizes.is_open(*shape) else None


def _conditions(name: str, call: relax.Call, shapes: list[Shape]) -> list[Condition]:
    data, attrs = shapes[0], call.attrs
    if TRAITS.get(name, Trait.NONE) & (Trait.CONVOLUTION | Trait.POOL) or name.startswith("image.resize"):
        if isinstance(weights := math.prod(map(math.prod, shapes[1:])), Size):
            weights.refuse()
        # Which axis has the channels makes no difference here.
        return [conditions.at_least(extent, 1) for extent in data[1:]]
    if name == "image.grid_sample":
        return [conditions.equal(data[0], shapes[1][0]), *(conditions.at_least(n, 1) for n in data[1:])]
    if name in _NEED_AN_ELEMENT:
        axes = range(len(data)) if attrs.axis is None else np.ravel(attrs.axis)
        return [conditions.at_least(data[int(axis)], 1) for axis in axes]
    if name == "topk":
        return [conditions.at_least(data[int(attrs.axis)], int(attrs.k))]
    if name == "take" and attrs.mode != "fast":
        return [conditions.at_least(math.prod(data) if attrs.axis is None else data[int(attrs.axis)], 1)]
    if name == "gather_elements":
        others = [axis for axis in range(len(data)) if axis != int(attrs.axis) % len(data)]
        return [conditions.at_least(data[axis], shapes[1][axis]) for axis in others]
    if name == "squeeze":
        if attrs.axis is None:
            return [conditions.unequal(extent, 1) for extent in data if isinstance(extent, Size)]
        return [conditions.equal(data[int(axis)], 1) for axis in attrs.axis]
    if name in _NORMS:
        along = (
            attrs.axes if name in _NORMS[:2] else [attrs.axis if name == _NORMS[2] else attrs.channel_axis]
        )
        return [conditions.equal(data[int(axis)], own) for axis, own in zip(along, shapes[1], strict=True)]
    return []


def _simplest(extents: Sequence[Extent]) -> Extent:
    return min(extents, key=lambda extent: (isinstance(extent, Size), len(str(extent))))


def _on(call: relax.Call, operands: Sequence[relax.Expr]) -> relax.Call:
    if all(new.same_as(old) for new, old in zip(operands, call.args, strict=True)):
        return call
    return relax.Call(call.op, operands, call.attrs, call.ty_args)


def _reshaped(call: relax.Call, name: str, shape: Shape, require: Require) -> relax.Expr:
    data = call.args[0]
    if name == "broadcast_to":
        return _on(call, [fitted(data, shape, require), call.args[1]])
    old, new = math.prod(Type.of(data).shape), math.prod(shape)
    if old == new or not sizes.is_open(old, new):
        return call
    require(conditions.equal(old, new))
    flat = take_ranges(relax.op.reshape(data, [old]), [Range(0, new)], is_open=True)
    return relax.Call(call.op, [flat, call.args[1]], call.attrs)


def _concatenated(call: relax.Call, shapes: list[Shape], require: Require) -> relax.Call:
    parts, axis = call.args[0].fields, int(call.attrs.axis) % len(shapes[0])
    common = [_simplest(extents) for extents in zip(*shapes, strict=True)]
    wanted = [(*common[:axis], shape[axis], *common[axis + 1 :]) for shape in shapes]
    if wanted == shapes:
        return call
    return relax.op.concat(
        [fitted(part, shape, require) for part, shape in zip(parts, wanted, strict=True)], axis
    )


def _multiplied(call: relax.Call, left: Shape, right: Shape, require: Require) -> relax.Call:
    batch, depth = common_shape(left[:-2], right[:-2]), _simplest([left[-1], right[-2:][0]])
    shapes = (*batch, *left[-2:-1], depth), (*batch, depth, *right[-2:][1:])
    return _on(call, [fitted(side, shape, require) for side, shape in zip(call.args, shapes, strict=True)])
