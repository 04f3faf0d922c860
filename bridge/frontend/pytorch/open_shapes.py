"""The shape of each primitive's result, where operands have open axes. Whether they agree is for the importer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch._ops import OpOverload

from bridge.frontend.pytorch.schemas import find_each
from bridge.frontend.pytorch.values import Value
from bridge.relay_ops.ir.agreement import common_shape
from bridge.relay_ops.qnn.bag import ROW_PARAMETERS
from bridge.relay_ops.sizes import Shape
from bridge.relay_ops.window import Window

_REDUCTIONS = ("mean", "sum", "amax", "amin", "argmax", "argmin", "prod")


def result_extents(op: OpOverload, args: Sequence[Any]) -> Shape:
    name = op.overloadpacket.__name__
    operands: list[Any] = [arg.extents if isinstance(arg, Value) else arg for arg in args]
    first, *rest = operands
    if "quantize" in name or name in ("layer_norm", "index_copy"):
        return tuple(first)
    if name in _REDUCTIONS:
        axes = {axis % len(first) for axis in ([rest[0]] if isinstance(rest[0], int) else rest[0])}
        return tuple(1 if at in axes else n for at, n in enumerate(first) if rest[1] or at not in axes)
    if "pool" in name:
        return (*first[:2], *(rest[0] if "adaptive" in name else pool_window(name, *rest).output(first[2:])))
    match name, rest:
        case "choose_qparams", _:
            return (1,)
        case "recurrence", [state, *_]:
            return (first[0] + state[0], *common_shape(first[1:2], state[1:2]), state[2])
        case "bag" | "bag_of_codes", [_, (bags,), *_]:
            return (bags, first[1] - ROW_PARAMETERS * (name == "bag_of_codes"))
        case "arange", _:
            return (rest[0] - first,)
        case "reshape" | "expand", [shape]:
            return tuple(shape)
        case "permute", [order]:
            return tuple(first[axis] for axis in order)
        case "slice", [axis, start, stop, step]:
            return _with(first, axis, -((start - stop) // step))
        case "index_select", [axis, (count,)]:
            return _with(first, axis, count)
        case "topk", [count, axis, *_]:
            return _with(first, axis, count)
        case "cat", [axis]:
            shapes = [part.extents for part in first]
            return _with(
                common_shape(*(_with(shape, axis, 1) for shape in shapes)), axis, sum(s[axis] for s in shapes)
            )
        case "constant_pad_nd", [amounts, *_]:
            added = [before + after for before, after in zip(amounts[::2], amounts[1::2], strict=True)]
            return tuple(
                n + more for n, more in zip(first, [0] * (len(first) - len(added)) + added[::-1], strict=True)
            )
        case "linear", [weight, *_]:
            return (*first[:-1], weight[0])
        case "matmul" | "_int_mm", [other]:
            return (*common_shape(first[:-2], other[:-2]), first[-2], other[-1])
        case "convolution", [weight, _, strides, padding, dilation, is_transposed, extra, groups]:
            window = Window(weight[2:], tuple(strides), (*padding, *padding), tuple(dilation))
            if not is_transposed:
                return (first[0], weight[0], *window.output(first[2:]))
            each = zip(first[2:], strides, padding, window.spans, extra, strict=True)
            return (
                first[0],
                weight[1] * groups,
                *((n - 1) * s - 2 * p + span + e for n, s, p, span, e in each),
            )
        case "upsample_nearest2d" | "upsample_bilinear2d" | "upsample_bicubic2d", [size, *_]:
            return (*first[:2], *size)
        case "grid_sampler_2d", [grid, *_]:
            return (*common_shape(first[:1], grid[:1]), first[1], *grid[1:3])
    return common_shape(*(value.extents for value in find_each(Value, args)))


def pool_window(name: str, kernel: Any, strides: Any, padding: Any, *options: Any) -> Window:
    """With `ceil_mode` as padding."""
    window = Window(tuple(kernel), tuple(strides), (*padding, *padding), (1,) * len(kernel))
    if name.startswith("max"):
        window, options = replace(window, dilation=tuple(options[0])), options[1:]
    return window.rounding_up() if options[0] else window


def _with(shape: Shape, axis: int, extent: Any) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])
