"""The geometry of a window that slides over spatial axes, as in convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from bridge.relay_ops.sizes import Shape


@dataclass(frozen=True)
class Window:
    """One entry an axis; `padding` has all the leading amounts, then all the trailing ones."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def before(self) -> tuple[int, ...]:
        return self.padding[: len(self.kernel)]

    @property
    def after(self) -> tuple[int, ...]:
        return self.padding[len(self.kernel) :]

    @property
    def spans(self) -> tuple[int, ...]:
        """How far one window reaches, gaps included."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def output(self, image: Shape) -> Shape:
        axes = zip(image, self.before, self.after, self.spans, self.strides, strict=True)
        return tuple(
            (size + before + after - span) // stride + 1 for size, before, after, span, stride in axes
        )

    def rounding_up(self) -> Window:
        """A pool's `ceil_mode` as more padding at the end, but never so much that a window starts in it."""
        axes = zip(self.after, self.strides, self.spans, strict=True)
        after = (max(min(amount + stride, span) - 1, amount) for amount, stride, span in axes)
        return Window(self.kernel, self.strides, (*self.before, *after), self.dilation)

    def widened(self, rank: int) -> Window:
        """The same window on an image with more leading axes, each of extent 1."""
        ones, zeros = ((value,) * (rank - len(self.kernel)) for value in (1, 0))
        padding = zeros + self.before + zeros + self.after
        return Window(ones + self.kernel, ones + self.strides, padding, ones + self.dilation)


def window_of(attrs: Any, kernel: Iterable[int]) -> Window:
    """The window of a Relax convolution or pooling call."""
    return Window(
        *(tuple(map(int, sizes)) for sizes in (kernel, attrs.strides, attrs.padding, attrs.dilation))
    )


def transposed_convolution(
    data: relax.Expr, weight: relax.Expr, window: Window, extra: Sequence[int], groups: int
) -> relax.Expr:
    """Relax wants the `extra` outputs to be fewer than the stride. Any more come from cropping less."""
    within = [min(count, stride - 1) for count, stride in zip(extra, window.strides, strict=True)]
    after = [crop - (count - kept) for crop, count, kept in zip(window.after, extra, within, strict=True)]
    convolve = getattr(relax.op.nn, f"conv{len(within)}d_transpose")
    return convolve(data, weight, window.strides, [*window.before, *after], within, window.dilation, groups)
