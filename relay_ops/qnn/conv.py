"""Integer convolution. Padding is the input's zero point, which stands for a real zero."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
from tvm import te, tirx

from bridge.relay_ops.qnn.accumulation import exact_matmul
from bridge.relay_ops.qnn.base import QnnOp, Type, broadcast_load, extents, register
from bridge.relay_ops.quantization import BYTE_DTYPES, along
from bridge.relay_ops.scalar import centered
from bridge.relay_ops.sizes import is_open
from bridge.relay_ops.traits import Trait
from bridge.relay_ops.window import Window

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Conv(QnnOp):
    """Weights are (outputs, inputs of a group, *kernel), whichever way the data lies."""

    spatial_axes: ClassVar[int]
    traits = Trait.CONVOLUTION
    input_zero_point: int | np.ndarray
    """A depthwise convolution may have an int32 one for each channel."""
    kernel_zero_point: np.ndarray
    """int32: a scalar, or one for each output channel."""
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    channels_last: bool = False

    def window(self, weight_shape: tuple[int, ...]) -> Window:
        return Window(weight_shape[2:], self.strides, self.padding, self.dilation)

    def _parts(self, axes: tuple[Item, ...]) -> tuple[Item, Item, tuple[Item, ...]]:
        """Batch, channel and spatial parts of a shape or an index."""
        return (axes[0], axes[-1], axes[1:-1]) if self.channels_last else (axes[0], axes[1], axes[2:])

    def _whole(self, batch: Item, channel: Item, spatial: tuple[Item, ...]) -> tuple[Item, ...]:
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    def _result_shape(self, data: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        batch, _, image = self._parts(data)
        return self._whole(batch, weight[0], self.window(weight).output(image))

    def result_type(self, data: Type, weight: Type) -> Type:
        rank = self.spatial_axes + 2
        self.require(len(data.shape) == len(weight.shape) == rank, f"operands of rank {rank}")
        self.require(data.dtype in BYTE_DTYPES and weight.dtype in BYTE_DTYPES, "8-bit codes")
        grouped = self._parts(data.shape)[1] == weight.shape[1] * self.groups
        self.require(grouped and weight.shape[0] % self.groups == 0, "channels that divide into its groups")
        is_depthwise = weight.shape[:2] == (self.groups, 1) == (*np.shape(self.input_zero_point), 1)
        self.require(
            is_depthwise or not np.ndim(self.input_zero_point), "one zero point, unless it is depthwise"
        )
        shape = self._result_shape(data.shape, weight.shape)
        self.require(
            all(is_open(extent) or extent > 0 for extent in shape), "a kernel that fits in the padded image"
        )
        return Type(shape, "int32")

    def centered_weights(self, weight: np.ndarray) -> np.ndarray:
        return weight.astype("int16") - along(self.kernel_zero_point, 0, weight.ndim).astype("int16")

    def reference(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        window = self.window(weight.shape)
        image = (np.moveaxis(data, -1, 1) if self.channels_last else data).astype("int32")
        image -= along(np.asarray(self.input_zero_point), 1, image.ndim)
        size = window.output(image.shape[2:])
        image = np.pad(image, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
        filters = self.centered_weights(weight).reshape(self.groups, -1, *weight.shape[1:])
        accumulator = np.zeros((len(image), *filters.shape[:2], np.prod(size)), "int32")
        for tap in np.ndindex(*window.kernel):
            axes = zip(tap, window.dilation, size, window.strides, strict=True)
            seen = image[
                (
                    slice(None),
                    slice(None),
                    *(slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, n, step in axes),
                )
            ]
            accumulator += exact_matmul(
                filters[..., *tap], seen.reshape(len(image), self.groups, weight.shape[1], -1)
            )
        result = accumulator.reshape(len(image), -1, *size)
        return np.moveaxis(result, 1, -1) if self.channels_last else result

    def constants(self) -> list[np.ndarray]:
        return [np.array(self.input_zero_point, "int32"), self.kernel_zero_point.astype("int32")]

    def lower(self, data: te.Tensor, weight: te.Tensor, zero: te.Tensor, kernel_zero: te.Tensor) -> te.Tensor:
        window = self.window(extents(weight))
        outputs, depth = extents(weight)[:2]
        image = self._parts(extents(data))[2]
        k = te.reduce_axis((0, depth), "k")
        taps = [te.reduce_axis((0, count), f"tap{axis}") for axis, count in enumerate(window.kernel)]

        def accumulator(*index: tirx.Expr) -> tirx.Expr:
            batch, channel, pixel = self._parts(index)
            axes = zip(pixel, window.strides, taps, window.dilation, window.before, strict=True)
            source = tuple(at * stride + tap * gap - before for at, stride, tap, gap, before in axes)
            inside = tirx.all(*(tirx.all(at >= 0, at < size) for at, size in zip(source, image, strict=True)))
            code = data(*self._whole(batch, channel // (outputs // self.groups) * depth + k, source))
            factor = centered(weight(channel, k, *taps), broadcast_load(kernel_zero, (channel,)))
            return te.sum(
                tirx.if_then_else(inside, centered(code, broadcast_load(zero, (channel,))), 0) * factor,
                [k, *taps],
            )

        return te.compute(self._result_shape(extents(data), extents(weight)), accumulator, "conv")


@register
class Conv2d(Conv):
    """Convolution of codes over two axes, less their zero points, in int32."""

    name = "qnn.conv2d"
    spatial_axes = 2


@register
class Conv3d(Conv):
    """Convolution of codes over three axes, less their zero points, in int32."""

    name = "qnn.conv3d"
    spatial_axes = 3
