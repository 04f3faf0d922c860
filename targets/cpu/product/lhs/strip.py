"""The band of a convolution along one open axis, of which a block needs only a part."""

from bridge.relay_ops.sizes import Shape, divides
from bridge.relay_ops.window import Window
from bridge.targets.cpu.product.lhs.image import Band
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.kernel.code import Index, divide, least, most
from bridge.targets.kernel.terms import loads


class Strip(Band):
    """An image of one row, taken as one column. Its pixels then lie as before, and each is a line."""

    def __init__(self, operand: Operand, dot: Dot, shape: Shape, window: Window) -> None:
        batches, _, length, channels = shape
        padding = (window.before[1], 0, window.after[1], 0)
        upright = Window(window.kernel[::-1], (window.strides[1], 1), padding, (window.dilation[1], 1))
        super().__init__(operand, dot, (batches, length, 1, channels), upright)
        self.given_window = window

    def stage(self, first_line: Index, last_line: Index) -> Index:
        code, length = self.writer.code, self.shape[1]
        first, end = code.let(self.top(first_line)), code.let(self.top(last_line) + self.window.spans[0])
        first_image = code.let(divide(first, self.padded_height))
        with code.loop(divide(end - 1, self.padded_height) + 1 - first_image, "image") as number:
            image = code.let(first_image + number)
            origin = code.let(image * self.padded_height + self.window.before[0])
            start = code.let(most(image * self.padded_height, first))
            stop = code.let(least((image + 1) * self.padded_height, end))
            begin, finish = (code.let(least(most(at, start), stop)) for at in (origin, origin + length))
            for low, high in ((start, begin), (finish, stop)):
                with code.loop(high - low, "pixel") as pixel:
                    self._pad(self.start + (low + pixel - first) * self.pitch, self.pitch)
            self._copy(
                image, code.let(begin - origin), finish - begin, self.start + (begin - first) * self.pitch
            )
        return (end - first) * self.pitch

    def _copy(self, image: Index, x: Index, count: Index, to: Pointer) -> None:
        writer, (batches, length, _, channels), size = self.writer, self.shape, self.dot.element_size
        modes = (load.layout.innermost for load in loads(self.operand.term) if load.layout.modes)
        if channels < writer.isa.lanes and all(divides(length * channels, extent) for extent, _ in modes):
            shape, first = (batches, length * channels), x * channels
            for span in writer.stretch(
                shape, (image,), first, count * channels, writer.isa.width, ends_anywhere=True
            ):
                self.operand.read(span).store(to + (span.position[-1] - first) * size)
            return
        with writer.code.loop(count, "x") as pixel:
            for span in writer.spans((batches, length, channels), (image, x + pixel)):
                self.operand.read(span).store(to + (pixel * channels + span.position[-1]) * size)
