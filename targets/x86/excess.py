"""Byte products on CPUs with no VNNI, exact and as fast as the libraries' inexact ones.

pmaddubsw adds two neighbouring products in 16 bits. It cannot saturate while the two activations add up to 256 or
less. Where a staged block has a larger pair, the excess moves to a plane of its own. That plane takes a second
loop, which skips every stretch that is empty.

PyTorch's x86 and fbgemm configurations calibrate activations to 0..127, so there an excess is very rare.
"""

import functools
import operator
import statistics
from collections.abc import Iterator

from tvm import tirx

from relay_ops import qnn
from relay_ops.graph import Node, ancestors
from relay_ops.views import behind_views
from targets.code import Index, divide
from targets.x86.memory import Pointer
from targets.x86.vector import any_set, bits_as, filled, intrinsic, like
from targets.x86.writer import Writer

_HALF_A_PAIR = 128


def excess_is_rare(activations: Node) -> bool:
    """A guess, on which only speed depends: zero points lie about the middle of the calibrated range."""
    activations = behind_views(activations)
    if activations.dtype != "uint8":
        return False
    match activations.qnn:
        case qnn.DynamicQuantize():
            params = behind_views(activations.inputs[1]).qnn
            return isinstance(params, qnn.ChooseParams) and params.high <= _HALF_A_PAIR
        case qnn.Quantize(output=output) | qnn.Requantize(output=output) if output.high <= _HALF_A_PAIR:
            return True
        case qnn.Lookup(table=table) if (table[:128] > _HALF_A_PAIR).mean() > 0.1:
            return False
    roundings = (each.qnn for each in ancestors([activations]))
    outputs = [op.output for op in roundings if isinstance(op, qnn.Quantize | qnn.Requantize | qnn.Add)]
    zeros = [
        int(each.zero_point.max()) for each in outputs if each.dtype == "uint8" and each.zero_point.any()
    ]
    return bool(zeros) and statistics.median_high(zeros) < 96


class Excess:
    def __init__(self, writer: Writer, staged: Pointer, capacity: int) -> None:
        self.writer, self.code, self.isa, self.staged = writer, writer.code, writer.isa, staged
        self._plane = writer.scratch(capacity)
        self._found = self.code.register(0)

    def split(self, size: Index) -> None:
        """Make the bytes that were just staged safe for pmaddubsw, wherever its pairs begin."""
        code, isa, width = self.code, self.isa, self.isa.width
        for offset in (0, width):  # What lies past the end must raise no alarm.
            (self.staged + (size + offset)).store(filled(0, "uint8", width))
        pieces, largest = code.let(divide(size, width) + 1), code.register(filled(0, "uint8", width))
        with code.loop(pieces, "piece") as number:
            pair = ((self.staged + (number * width + i)).load("uint8", width) for i in (0, 1))
            largest.set(tirx.Max(largest.value, isa.call("average_bytes", *pair)))
        over = intrinsic(f"uint8x{width}", "usub.sat", largest.value, like(largest.value, _HALF_A_PAIR))
        self._found.set(tirx.Cast("int64", any_set(over)))
        with code.when(self._found.value > 0), code.loop(pieces, "piece") as number:
            # Only odd bytes give way, each to the larger of its neighbours. So the plane's pairs are safe too.
            here, ahead = ((self.staged + (number * width + i)).load("uint8", width) for i in (0, 2))
            neighbours = bits_as("uint16", tirx.Max(here, ahead))
            kept = code.let(tirx.Min(here, bits_as("uint8", ~(neighbours << 8))))
            (self.staged + number * width).store(kept)
            (self._plane + number * width).store(here - kept)

    def words(self, starts: list[Pointer], count: int) -> Iterator[tuple[Index, list[Pointer]]]:
        """Loop over those of a run's words that may have an excess. Gives each one's number, and its places."""
        code, lanes = self.code, self.isa.lanes
        rows = [self._plane + start.offset for start in starts]
        with code.when(self._found.value > 0):
            for first, length in code.pieces(count, lanes):
                stretch = functools.reduce(
                    operator.or_, [(row + 4 * first).load("int32", lanes) for row in rows]
                )
                with code.when(any_set(stretch)), code.loop(self.writer.hidden(length), "word") as word:
                    yield first + word, [row + 4 * (first + word) for row in rows]
