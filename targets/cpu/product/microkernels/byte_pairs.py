"""Byte products on CPUs with no VNNI, exact and as fast as the libraries' inexact ones.

pmaddubsw adds two neighbouring products in 16 bits. It cannot saturate while the two activations add up to 256 or
less. Each staged block is checked, and is treated by how many larger pairs it has:

- None, as is usual for codes calibrated to 0..127: it stays as it is.
- A few: their excess moves to a second plane, whose loop skips every stretch that is empty.
- Many: its even and its odd codes are widened into a plane each, and take the 16-bit dot.
"""

import functools
import operator
from collections.abc import Iterator

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import behind_views
from bridge.targets.cpu.vector.expressions import any_set, bits_as, cast, filled, intrinsic, like, splat
from bridge.targets.cpu.vector.memory import Pointer
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, divide, index
from bridge.targets.kernel.patterns import input_zero_point

_HALF_A_PAIR = 128
_REGISTERS_FOR_EACH_PAIR = 8
"""Large pairs any closer together would make the second loop cost more than widening."""


def may_have_small_pairs(product: Node) -> bool:
    """If not, the 16-bit dot is better from the start. Real zeros are common, and so is the code for them."""
    codes = behind_views(product.inputs[0])
    if isinstance(codes.qnn, qnn.DynamicQuantize):
        params = behind_views(codes.inputs[1]).qnn
        return codes.dtype == "uint8" and isinstance(params, qnn.ChooseParams) and params.high <= _HALF_A_PAIR
    return input_zero_point(product) + 128 * (codes.dtype == "int8") < 104


class Excess:
    def __init__(self, writer: CpuWriter, block: tuple[Pointer, int], can_widen: bool) -> None:
        """Widening needs every word to begin at an even byte."""
        self.writer, self.code, self.isa, self.can_widen = writer, writer.code, writer.isa, can_widen
        self._staged, self._plane = block[0], writer.scratch(block[1])
        self._large_pairs, self._few = self.code.register(0), self.code.register(0)

    @property
    def is_widened(self) -> Expr:
        return self._large_pairs.value > self._few.value if self.can_widen else tirx.const(False)

    @property
    def _is_split(self) -> Expr:
        return tirx.And(self._large_pairs.value > 0, tirx.Not(self.is_widened))

    def treat(self, size: Index) -> None:
        """Make the bytes that were just staged safe to multiply, wherever their pairs begin."""
        code, isa, width, staged = self.code, self.isa, self.isa.width, self._staged
        for offset in (0, width):  # What lies past the end must raise no alarm.
            (staged + (size + offset)).store(filled(0, "uint8", width))
        pieces, counts = code.let(divide(size, width) + 1), code.register(filled(0, "uint8", width))
        with code.loop(pieces, "piece") as number:
            mean = isa.call(
                "average_bytes", *((staged + (number * width + i)).load("uint8", width) for i in (0, 1))
            )
            over = code.let(intrinsic(str(mean.ty), "usub.sat", mean, like(mean, _HALF_A_PAIR)))
            counts.set(intrinsic(str(over.ty), "uadd.sat", counts.value, tirx.Min(over, like(over, 1))))
        self._large_pairs.set(
            cast("int64", intrinsic("int16", "vector.reduce.add", cast("int16", counts.value)))
        )
        self._few.set(index(divide(pieces, _REGISTERS_FOR_EACH_PAIR)))

        with code.when(self._is_split), code.loop(pieces, "piece") as number:
            # Only odd bytes give way, each to the larger of its neighbours. So the plane's pairs are safe too.
            here, ahead = ((staged + (number * width + i)).load("uint8", width) for i in (0, 2))
            neighbours = bits_as("uint16", tirx.Max(here, ahead))
            kept = code.let(tirx.Min(here, bits_as("uint8", ~(neighbours << 8))))
            (staged + number * width).store(kept)
            (self._plane + number * width).store(here - kept)
        with code.when(self.is_widened), code.loop(pieces, "piece") as number:
            pairs = (staged + number * width).load("uint16", width // 2)
            (staged + number * width).store(pairs & like(pairs, 255))
            (self._plane + number * width).store(pairs >> 8)

    def words(self, starts: list[Pointer], count: int) -> Iterator[tuple[Index, list[Pointer]]]:
        """Loop over those of a run's words that may have an excess. Gives each one's number, and its places."""
        code, lanes = self.code, self.isa.lanes
        rows = [self._plane + start.offset for start in starts]
        with code.when(self._is_split):
            for first, length in code.pieces(count, lanes):
                stretch = functools.reduce(
                    operator.or_, [(row + 4 * first).load("int32", lanes) for row in rows]
                )
                with code.when(any_set(stretch)), code.loop(self.writer.hidden(length), "word") as word:
                    yield first + word, [row + 4 * (first + word) for row in rows]

    def halves(self, starts: list[Pointer]) -> Iterator[tuple[list[Pointer], Expr]]:
        """For a widened block: the rows of each plane, and the multipliers that pick its weights from a word."""
        for plane, pair in ((self._staged, 1), (self._plane, 256)):
            # Were they known, LLVM would spell the multiply as shifts, which are slower here.
            picker = splat(self.writer.scalar(pair * 0x10001, "int32").load("int32"), self.isa.lanes)
            yield [plane + start.offset for start in starts], self.code.let(bits_as("uint8", picker))
