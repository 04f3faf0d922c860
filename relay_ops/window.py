"""The geometry of a window that slides over spatial axes, as in convolution and pooling."""

from dataclasses import dataclass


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

    def output(self, image: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(image, self.before, self.after, self.spans, self.strides, strict=True)
        return tuple(
            (size + before + after - span) // stride + 1 for size, before, after, span, stride in axes
        )
