"""Linear and cubic resizing of images, with channels first or last."""

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent
from bridge.targets.cpu.kernels.elementwise import instructions
from bridge.targets.cpu.kernels.interpolation import blend
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import cast, concat, splat, unary
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Code, Expr, Index, ceil_div, index, least, round_up
from bridge.targets.kernel.interpolation import as_real, taps

_BLOCK_ROWS = 32


def _taps(code: Code, resize: Node, at: Expr, old: Extent, new: Extent) -> tuple[list[Expr], list[Expr]]:
    return taps(code, resize, at, old, new, lambda x: unary("floor", x))


def write_resize(writer: CpuWriter, anchor: Node) -> str:
    _Resize(writer, anchor).write()
    return f"{anchor.attrs.method} resize"


class _Resize:
    """Rows of the source are resized across, and kept while the rows of the result that blend them go by."""

    def __init__(self, writer: CpuWriter, anchor: Node) -> None:
        self.writer, self.code, self.anchor = writer, writer.code, anchor
        self.source, self.result = (
            (a, b, c, d) if anchor.attrs.layout == "NHWC" else (a * b, c, d, 1)
            for a, b, c, d in (anchor.inputs[0].shape, anchor.shape)
        )
        self.taps, self.channels = 4 if anchor.attrs.method == "cubic" else 2, self.source[3]

    def write(self) -> None:
        writer, code, lanes = self.writer, self.code, self.writer.isa.lanes
        planes, height, width, channels = self.result
        pitch, self.table_pitch = (
            4 * round_up(count, lanes) + 4 * lanes for count in (width * channels, width)
        )
        with writer.threads(instructions(writer, self.taps * self.anchor.size)):
            self.line = writer.scratch(4 * self.source[2] * channels)
            rows, kept = writer.scratch(self.taps * pitch), writer.scratch(8 * self.taps)
            self._tabulate_columns()
            for slot in range(self.taps):
                (kept + 8 * slot).store(index(-1))
            with writer.tasks(planes, ceil_div(height, _BLOCK_ROWS)) as (plane, block):
                first = code.let(block * _BLOCK_ROWS)
                with code.loop(least(height - first, _BLOCK_ROWS), "row") as row:
                    y = code.let(first + row)
                    sources, weights = _taps(code, self.anchor, as_real(y), self.source[1], height)
                    # Neighbouring rows never share a slot.
                    with code.loop(cast("int64", sources[-1] - sources[0]) + 1, "tap") as tap:
                        wanted = code.let(cast("int64", sources[0]) + tap)
                        slot, key = (
                            code.let(wanted & index(self.taps - 1)),
                            code.let(plane * self.source[1] + wanted),
                        )
                        with code.when(tirx.NE((kept + 8 * slot).load("int64"), key)):
                            (kept + 8 * slot).store(key)
                            self._resize_across(plane, wanted, (rows + slot * pitch).pinned())
                    starts = [(rows + cast("int64", at & (self.taps - 1)) * pitch).pinned() for at in sources]
                    self._blend_rows(plane, y, starts, [code.let(splat(weight, lanes)) for weight in weights])

    def _tabulate_columns(self) -> None:
        """For each tap, a row of offsets in `line` and one of weights."""
        code, lanes, width = self.code, self.writer.isa.lanes, self.result[2]
        self.table = self.writer.scratch(2 * self.taps * self.table_pitch)
        with code.loop(ceil_div(width, lanes), "vector") as number:
            at = cast(
                "float32", tirx.Ramp(index(number * lanes).astype("int32"), tirx.const(1, "int32"), lanes)
            )
            sources, weights = _taps(code, self.anchor, code.let(at), self.source[2], width)
            for tap, vector in enumerate([*sources, *weights]):
                (self.table + (tap * self.table_pitch + 4 * number * lanes)).store(vector)

    def _resize_across(self, plane: Index, y: Index, to: Pointer) -> None:
        writer, code, lanes, channels = self.writer, self.code, self.writer.isa.lanes, self.channels
        for span in writer.spans((*self.source[:2], self.source[2] * channels), (plane, y)):
            writer.evaluate(writer.group.operands[0], span).store(self.line + 4 * span.position[-1])

        def pixel(tap: int, x: Index) -> Pointer:
            column = (self.table + (tap * self.table_pitch + 4 * x)).load("int32")
            return (self.line + cast("int64", column) * (4 * channels)).pinned()

        def weights(x: Index, count: int) -> list[Expr]:
            starts = (
                self.table + (tap * self.table_pitch + 4 * x) for tap in range(self.taps, 2 * self.taps)
            )
            return [start.load("float32", count) for start in starts]

        if channels == 1:
            with code.loop(ceil_div(self.result[2], lanes), "vector") as number:
                x = code.let(number * lanes)
                values = [
                    concat([pixel(tap, x + i).load("float32") for i in range(lanes)])
                    for tap in range(self.taps)
                ]
                (to + 4 * x).store(blend(weights(x, lanes), values))
            return
        # A pixel's last vector spills into the next, which comes later.
        with code.loop(self.result[2], "x") as x:
            starts = [pixel(tap, x) for tap in range(self.taps)]
            spread = [code.let(splat(weight, lanes)) for weight in weights(x, 1)]
            with code.loop(ceil_div(channels, lanes), "vector") as number:
                values = [(start + 4 * number * lanes).load("float32", lanes) for start in starts]
                (to + 4 * (x * channels + number * lanes)).store(blend(spread, values))

    def _blend_rows(self, plane: Index, y: Index, starts: list[Pointer], weights: list[Expr]) -> None:
        writer, count, (planes, height, width, channels) = self.writer, self.writer.isa.lanes, self.result
        for span in writer.spans((planes, height, width * channels), (plane, y)):
            offsets = (4 * (span.position[-1] + first) for first in range(0, span.count, count))
            blends = [
                blend(weights, [(start + at).load("float32", count) for start in starts]) for at in offsets
            ]
            writer.emit(span, Vectors(writer.lanes(span), "float32", list(map(self.code.let, blends))))
