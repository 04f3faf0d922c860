"""The run of keys that a block of queries attends to. Those outside it are masked, and cost no product."""

import functools
from collections.abc import Iterator

from tvm import tirx

from bridge.relay_ops.sizes import Shape
from bridge.targets.cpu.vector.expressions import any_set, first_lanes, like
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, divide, index, least
from bridge.targets.kernel.masks import CLOSED, OPEN
from bridge.targets.kernel.terms import Term, loads
from bridge.targets.kernel.writer import Span


class KeyRange:
    """Keys `start` to `end` of scores that are (batch, query, key). Each is a multiple of a chunk, or the last."""

    def __init__(self, writer: CpuWriter, shape: Shape, start: Index = 0, end: Index | None = None) -> None:
        self.writer, self.shape, self.is_whole = writer, shape, end is None
        self.start, self.end = start, shape[2] if end is None else end

    @property
    def bounds(self) -> tuple[Index, Index] | None:
        return None if self.is_whole else (self.start, self.end)

    def spans(self, batch: Index, row: Index) -> Iterator[Span]:
        writer, outer = self.writer, (batch, row)
        if self.is_whole:
            return writer.spans(self.shape, outer)
        return writer.stretch(self.shape, outer, self.start, self.end - self.start, writer.isa.width)

    def runs(self, length: int | None) -> Iterator[tuple[Index, "KeyRange"]]:
        """Loop over it in numbered runs of at most so many keys."""
        code = self.writer.code
        if length is None or (isinstance(self.shape[2], int) and self.shape[2] <= length):
            yield 0, self
            return
        with code.loop(divide(index(self.end - self.start + (length - 1)), length), "run") as number:
            start = code.let(self.start + number * length)
            yield number, KeyRange(self.writer, self.shape, start, code.let(least(start + length, self.end)))


def attended(
    writer: CpuWriter, mask: Term, shape: Shape, batch: Index, first: Index, count: Index
) -> KeyRange:
    """Drop chunks of keys from both ends while they are closed to all of `count` queries from `first`."""
    code, width = writer.code, writer.isa.width
    strides = (load.layout.split(shape) for load in loads(mask))
    if all(axes is not None and not any(stride for _, stride in axes[1].modes) for axes in strides):
        count = 1  # Every query has the same mask.
    chunks = code.let(divide(index(shape[2] + (width - 1)), width))
    low, high = code.register(0), code.register(chunks)

    def any_above(limit: float, row: Index, chunk: Index) -> Expr:
        found = code.register(0)
        for span in writer.span(shape, (batch, first + row), chunk, width):
            values = writer.evaluate(mask, span)
            flags = []
            for vector, used in zip(values.vectors(), values.lanes.counts, strict=True):
                flag = code.let(tirx.Select(vector <= like(vector, limit), like(vector, 0), like(vector, 1)))
                if span.tail or used < writer.isa.lanes:
                    live = first_lanes(span.tail.live if span.tail else index(used), writer.isa.lanes)
                    flag = code.let(tirx.Select(live, flag, like(flag, 0)))
                flags.append(flag)
            found.set(found.value + any_set(code.let(functools.reduce(tirx.Add, flags))).astype("int64"))
        return found.value > 0

    # Each end moves in by a chunk whenever all the rows are through with it.
    end, row = code.register(0), code.register(0)
    with code.as_long_as(tirx.And(end.value < 2, high.value - low.value > 1)):
        is_high = code.let(tirx.EQ(end.value, index(0)))
        chunk = code.let(tirx.Select(is_high, high.value - 1, low.value))
        is_open = code.let(any_above(CLOSED, code.let(row.value), chunk))
        is_through = code.let(tirx.And(tirx.Not(is_open), row.value + 1 >= index(count)))
        high.set(high.value - tirx.And(is_through, is_high).astype("int64"))
        low.set(low.value + tirx.And(is_through, tirx.Not(is_high)).astype("int64"))
        row.set(tirx.Select(tirx.Or(is_open, is_through), index(0), row.value + 1))
        end.set(end.value + is_open.astype("int64"))

    # A query with no open key at all weighs the closed ones too.
    chunk = code.register(low.value)
    row.set(index(0))
    with code.as_long_as(tirx.And(row.value < index(count), high.value - low.value < chunks)):
        is_open = code.let(any_above(OPEN, code.let(row.value), code.let(chunk.value)))
        row.set(row.value + is_open.astype("int64"))
        chunk.set(tirx.Select(is_open, low.value, chunk.value + 1))
        with code.when(chunk.value >= high.value):
            low.set(index(0))
            high.set(chunks)
    return KeyRange(writer, shape, code.let(low.value * width), code.let(least(high.value * width, shape[2])))
