"""Byte products on CPUs with no VNNI, exact and as fast as the libraries' inexact ones.

pmaddubsw adds two neighbouring products in 16 bits. It cannot saturate while the two activations add up to 256 or
less. Each staged block is checked, and is treated by how many larger pairs it has:

- None, as is usual for codes calibrated to 0..127: it stays as it is.
- A few: their excess moves to a second plane, whose loop skips the words that are zero.
- Many: its even and its odd codes are widened into a plane each, and take the 16-bit dot.
"""

import functools
import operator
from dataclasses import replace

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import input_zero_point
from bridge.relay_ops.ir.views import behind_views
from bridge.targets.cpu.isa.x86 import X86
from bridge.targets.cpu.product.lhs.base import Lhs
from bridge.targets.cpu.product.microkernels.base import Accumulators, Microkernel, Run
from bridge.targets.cpu.product.panels import Panels
from bridge.targets.cpu.vector.expressions import bits_as, cast, filled, intrinsic, like, splat
from bridge.targets.cpu.vector.isa import Dot
from bridge.targets.kernel.code import Expr, Index, divide, index, least

_HALF_A_PAIR = 128
_USUAL_DEVIATION = 24
"""How far above the zero point a pair's mean often lies."""
_MARKED_WORDS = 32
_MOST_COUNTED = 3000
"""Each of 16 lanes counts up to 255."""


def may_have_small_pairs(product: Node) -> bool:
    """Whether few pairs will saturate, judged by the zero point. If not, the 16-bit dot is faster."""
    codes = behind_views(product.inputs[0])
    if isinstance(codes.qnn, qnn.DynamicQuantize):
        params = behind_views(codes.inputs[1]).qnn
        return codes.dtype == "uint8" and isinstance(params, qnn.ChooseParams) and params.high <= _HALF_A_PAIR
    return input_zero_point(product) + 128 * (codes.dtype == "int8") < _HALF_A_PAIR - _USUAL_DEVIATION


class GuardedBytes(Microkernel):
    """pmaddubsw, with something that keeps it from saturating."""

    element = "uint8"
    isa: X86

    @classmethod
    def widest_tile(cls, usual: int, words: int, vectors: int, packs_rhs: bool) -> int:
        """With a short K the time goes to the epilogue, which is faster on long rows."""
        if not usual < 4 <= vectors:
            return usual
        return 8 if packs_rhs and words <= 8 else 4 if words <= 2 else usual

    @property
    def is_widened(self) -> Expr:
        """Whether the block takes the 16-bit dot instead."""
        return tirx.const(False)

    def multiply_bytes(self, accumulators: Accumulators, run: Run) -> None:
        """Multiply the part in which no pair can saturate."""
        Microkernel.multiply(self, accumulators, run)


class BytePairs(GuardedBytes):
    name = "byte_pairs"
    rewrites_lhs = True

    def __init__(self, lhs: Lhs, rhs: Panels, vectors: int, unroll: int) -> None:
        super().__init__(lhs, rhs, vectors, unroll)
        self.can_widen = lhs.starts_are_even
        self.staged, self._plane = lhs.block[0], self.writer.scratch(lhs.block[1])
        self._large_pairs, self._few = self.code.register(0), self.code.register(0)

    @property
    def is_widened(self) -> Expr:
        return self._large_pairs.value > self._few.value if self.can_widen else tirx.const(False)

    @property
    def _is_split(self) -> Expr:
        return tirx.And(self._large_pairs.value > 0, tirx.Not(self.is_widened))

    def begin_block(self, size: Index) -> None:
        """Make the bytes that were just staged safe to multiply, wherever their pairs begin."""
        code, isa, width, staged = self.code, self.isa, self.isa.width, self.staged
        for offset in (0, width):  # What lies past the end must raise no alarm.
            (staged + (size + offset)).store(filled(0, "uint8", width))
        pieces, counts = code.let(divide(size, width) + 1), code.register(filled(0, "uint8", width))
        with code.loop(pieces, "piece") as number:
            mean = isa.call(
                "average_bytes", *((staged + (number * width + i)).load("uint8", width) for i in (0, 1))
            )
            if self.can_widen:  # Pairs then begin only at even bytes.
                mean = bits_as("uint8", bits_as("uint16", mean) & filled(255, "uint16", width // 2))
            over = code.let(intrinsic(str(mean.ty), "usub.sat", mean, like(mean, _HALF_A_PAIR)))
            counts.set(intrinsic(str(over.ty), "uadd.sat", counts.value, tirx.Min(over, like(over, 1))))
        self._large_pairs.set(
            cast("int64", intrinsic("int16", "vector.reduce.add", cast("int16", counts.value)))
        )
        # With more than one in a register, the second loop would cost more than widening.
        self._few.set(index(least(pieces, _MOST_COUNTED)))

        with code.when(self._is_split), code.loop(pieces, "piece") as number:
            # Only odd bytes give way, each to the larger of its neighbours. So the plane's pairs are safe too.
            here, ahead = ((staged + (number * width + i)).load("uint8", width) for i in (0, 2))
            neighbours = bits_as("uint16", here if self.can_widen else tirx.Max(here, ahead))
            kept = code.let(tirx.Min(here, bits_as("uint8", ~(neighbours << 8))))
            (staged + number * width).store(kept)
            (self._plane + number * width).store(here - kept)
        with code.when(self.is_widened), code.loop(pieces, "piece") as number:
            pairs = (staged + number * width).load("uint16", width // 2)
            (staged + number * width).store(pairs & like(pairs, 255))
            (self._plane + number * width).store(pairs >> 8)

    def multiply(self, accumulators: Accumulators, run: Run) -> None:
        with self.code.when(tirx.Not(self.is_widened)):
            self.multiply_bytes(accumulators, run)
            self._multiply_excess(accumulators, run)
        if self.can_widen:
            with self.code.when(self.is_widened):
                self._multiply_widened(accumulators, run)

    def _multiply_excess(self, accumulators: Accumulators, run: Run) -> None:
        """Multiply the second plane, but only the words in which some row of the tile has any of it."""
        code = self.code
        second_plane = replace(run, rows=[self._plane + row.offset for row in run.rows])

        def marks(word: Index) -> Expr:
            """A bit for each of eight words."""
            words = functools.reduce(
                operator.or_, [(row + 4 * word).load("int32", 8) for row in second_plane.rows]
            )
            signs = bits_as("float32", (words := code.let(words)) | (like(words, 0) - words))
            return cast("int64", intrinsic("int32", "x86.avx.movmsk.ps.256", signs))

        with code.when(self._is_split):
            for first, length in code.pieces(run.words, _MARKED_WORDS):
                found = functools.reduce(
                    operator.or_, [marks(first + at) << index(at) for at in range(0, length, 8)]
                )
                pending = code.register(found & index(2**length - 1))
                with code.as_long_as(tirx.NE(pending.value, index(0))):
                    word = code.let(first + intrinsic("int64", "cttz", pending.value, tirx.const(True)))
                    pending.set(pending.value & (pending.value - 1))
                    self.add_piece(accumulators, second_plane, word)

    def _multiply_widened(self, accumulators: Accumulators, run: Run) -> None:
        """Each plane of 16-bit codes meets the half of the weights that a multiply by (1, 0) or (0, 1) picks."""
        code, isa = self.code, self.isa
        for plane, pair in ((self.staged, 1), (self._plane, 256)):
            # Were they known, LLVM would spell the multiply as shifts, which are slower here.
            picker = splat(self.writer.scalar(pair * 0x10001, "int32").load("int32"), isa.lanes)
            picker = code.let(bits_as("uint8", picker))
            for word, _ in self.pieces(run, 1):
                weights = self.load_weights(run, word, len(accumulators[0]))
                halves = [code.let(isa.call("multiply_byte_pairs", picker, vector)) for vector in weights]
                words = [plane + row.offset + 4 * word for row in run.rows]
                self.outer_product(Dot(isa, "int16"), accumulators, words, halves)
