"""Byte products on CPUs with no VNNI, exact and as fast as the libraries' inexact ones.

pmaddubsw adds two products in 16 bits, and saturates if both activations are large. It cannot for activations
below 128, nor for activations that are 0 or 128. So a staged block is split into its low seven bits and its top
bits. The low bits take the usual loop. Top bits take a second one, which skips every stretch that has none.

PyTorch's x86 and fbgemm configurations calibrate activations to 0..127, so there top bits are rare.
"""

import functools
import operator
import statistics
from collections.abc import Iterator

from tvm import tirx

from relay_ops import qnn
from relay_ops.graph import Node, ancestors
from targets.code import Expr, Index, ceil_div
from targets.x86.memory import Pointer
from targets.x86.vector import bits_as, filled, intrinsic, like
from targets.x86.writer import Writer


def top_bits_are_rare(activations: Node) -> bool:
    """A guess, on which only speed depends: zero points lie about the middle of the calibrated range."""
    if isinstance(activations.qnn, qnn.Lookup) and activations.qnn.table[:128].max() > 127:
        return False
    roundings = (each.qnn for each in ancestors([activations]))
    outputs = [op.output for op in roundings if isinstance(op, qnn.Quantize | qnn.Requantize | qnn.Add)]
    zeros = [
        int(each.zero_point.max()) for each in outputs if each.dtype == "uint8" and each.zero_point.any()
    ]
    is_narrow = (
        isinstance(activations.qnn, qnn.Quantize | qnn.Requantize) and activations.qnn.output.high < 128
    )
    return activations.dtype == "uint8" and (
        is_narrow or (bool(zeros) and statistics.median_high(zeros) < 96)
    )


def _any_set(words: Expr) -> Expr:
    return tirx.NE(intrinsic("int32", "vector.reduce.or", words), tirx.const(0, "int32"))


class TopBits:
    def __init__(self, writer: Writer, staged: Pointer, size: int) -> None:
        self.code, self.isa, self.staged, self.size = writer.code, writer.isa, staged, size
        self._plane = writer.scratch(size)
        self._found = self.code.register(0)

    def split(self) -> None:
        """Move the top bits of the block that was just staged to a plane of their own."""
        code, isa = self.code, self.isa
        seen = code.register(filled(0, "uint8", isa.width))
        with code.loop(ceil_div(self.size, isa.width), "piece") as number:
            codes = (self.staged + number * isa.width).load("uint8", isa.width)
            top = code.let(codes & like(codes, 128))
            (self.staged + number * isa.width).store(codes ^ top)
            (self._plane + number * isa.width).store(top)
            seen.set(seen.value | top)
        self._found.set(tirx.Cast("int64", _any_set(bits_as("int32", seen.value))))

    def words(self, starts: list[Pointer], count: int) -> Iterator[tuple[Index, list[Pointer]]]:
        """Loop over those of a run's words that may have top bits. Gives each one's number, and its places."""
        code, lanes = self.code, self.isa.lanes
        rows = [self._plane + start.offset for start in starts]
        with code.when(self._found.value > 0):
            for first, length in code.pieces(count, lanes):
                stretch = functools.reduce(
                    operator.or_, [(row + 4 * first).load("int32", lanes) for row in rows]
                )
                with code.when(_any_set(stretch)), code.loop(length, "word") as word:
                    yield first + word, [row + 4 * (first + word) for row in rows]
