"""The two sides. Each block is padded to whole pieces, and the left side's padding is zero."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import HALF_DTYPES, numpy_dtype, size_of, stored_as
from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device import ptx, runs
from bridge.targets.cuda.device.formulas import ROUNDER, ROUNDER_BITS, held_as, number
from bridge.targets.cuda.device.grid import VECTOR, Pointer, int32
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.product.microkernel import ONES
from bridge.targets.cuda.product.operands import Matrix, Source
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, modulo, round_up
from bridge.targets.kernel.problems import BlockMatmul, problem_of
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span

_SIGNS = -0x7F7F7F80
"""The high bit of each byte."""


@dataclass(frozen=True)
class BlockForm:
    """How a product is computed."""

    dtype: str
    """Of both sides as they are multiplied. Codes become floats if the weights, less their zero points, pass a byte."""
    blocks: int
    pitch: int
    """The length of a block with its padding."""

    @staticmethod
    def of(product: Node) -> "BlockForm":
        problem, dense = problem_of(product), product.qnn
        assert isinstance(problem, BlockMatmul) and isinstance(dense, qnn.BlockDense)
        dtype, kernel, size = problem.dtypes[0], dense.kernel, problem.block_size
        if dtype == "int8" and not _centers_in_a_byte(product, problem):
            dtype = "float32"
        return BlockForm(dtype, kernel.scale.shape[1], round_up(size, 2 * VECTOR) if size % VECTOR else size)

    @property
    def depth(self) -> int:
        return self.blocks * self.pitch


def _centers_in_a_byte(product: Node, problem: BlockMatmul) -> bool:
    assert isinstance(product.qnn, qnn.BlockDense)
    kernel, codes = product.qnn.kernel, product.inputs[1].data
    low, high = (kernel.low, kernel.low + 15) if problem.bits == 4 else (int(codes.min()), int(codes.max()))
    return bool(low - kernel.zero_point.max() >= -128 and high - kernel.zero_point.min() <= 127)


class _Numbers:
    """One for each block and column, in the narrowest type that holds them exactly. They are read as float32."""

    def __init__(self, writer: CudaWriter, values: np.ndarray, choices: tuple[str, ...]) -> None:
        self.writer, self.columns = writer, len(values) if values.ndim else 0
        with np.errstate(all="ignore"):
            narrowed = ((dtype, values.T.astype(numpy_dtype(dtype))) for dtype in (*choices, "float32"))
            self.dtype, array = next(
                pair for pair in narrowed if np.array_equal(pair[1], values.T, equal_nan=True)
            )
        self.start = writer.constant(array.view(stored_as(self.dtype)))

    def run(self, block: Index, column: Index, count: int = 1) -> runs.Run:
        if not self.columns:
            value = self.writer.code.let(self._as_float(self.start[0]))
            return lambda i: value
        found = runs.load(self.start + (block * self.columns + column), stored_as(self.dtype), count, count)
        return lambda i: self._as_float(found(i))

    def _as_float(self, value: Expr) -> Expr:
        return (
            ptx.widen(self.dtype, value.astype("int32"))
            if self.dtype in HALF_DTYPES
            else value.astype("float32")
        )


class BlockWeights:
    """A row of codes for each column, counted from the least. A word of nibbles has four codes low, then four high."""

    def __init__(self, writer: CudaWriter, product: Node, form: BlockForm) -> None:
        problem, dense = problem_of(product), product.qnn
        assert isinstance(problem, BlockMatmul) and isinstance(dense, qnn.BlockDense)
        self.writer, self.code, self.form, self.bits = writer, writer.code, form, problem.bits
        kernel, codes = dense.kernel, product.inputs[1].data
        self.is_whole = kernel.zero_point.dtype == "int32"
        self.low = kernel.low if self.bits == 4 else int(codes.min())
        if self.bits == 8 and self.is_whole and not kernel.zero_point.ndim and form.dtype == "int8":
            self.low = int(kernel.zero_point) - 128
        stored = np.zeros((problem.n, form.blocks, form.pitch), "uint8")
        counted = codes.view("uint8") - np.uint8(self.low % 256)
        padded = np.pad(counted, ((0, 0), (0, form.blocks * problem.block_size - problem.k)))
        stored[..., : problem.block_size] = padded.reshape(problem.n, form.blocks, -1)
        if self.bits == 4:
            halves = stored.reshape(-1, 2, 4)
            stored = halves[:, 0] | halves[:, 1] << 4
        self.words = writer.constant(stored.reshape(-1).view("int32"))
        self.scales = _Numbers(writer, kernel.scale, HALF_DTYPES)
        zeros = kernel.zero_point - self.low if self.is_whole else kernel.zero_point
        self.zeros = _Numbers(writer, zeros, ("uint8",) if self.is_whole and zeros.ndim else ())
        self.base = writer.constant(np.array(ROUNDER - self.low, "float32"))

    @property
    def in_word(self) -> int:
        return 32 // self.bits

    def word_at(self, column: Index, k: Index) -> Pointer:
        return self.words + (column * (self.form.depth // self.in_word) + divide(k, self.in_word))

    def four(self, words: Pointer, number: Index) -> Expr:
        """The next four codes in some words, as bytes."""
        if self.bits == 8:
            return words[number]
        return self.code.let(words[divide(number, 2)] >> int32(4 * modulo(number, 2)) & 0x0F0F0F0F)

    def as_bytes(self, four: Expr, zero: Expr) -> Expr:
        """Less their zero point. No byte carries into the next."""
        return (four + (128 + ROUNDER_BITS - ptx.bits_as("int32", zero + number(ROUNDER))) * ONES) ^ _SIGNS

    def as_float(self, four: Expr, i: Index, zero: Expr) -> Expr:
        """One of them, less its zero point."""
        counted = ptx.bits_as("float32", ptx.pick_bytes(four, int32(ROUNDER_BITS), int32(0x7650 + i)))
        return counted - (zero + number(ROUNDER)) if self.is_whole else counted - self.base[0] - zero


class Unpacked(Source):
    """The weights as the right side of a tile. 16-bit floats take their scales too, as their source's do."""

    def __init__(self, weights: BlockWeights) -> None:
        self.weights, self.writer, self.form = weights, weights.writer, weights.form
        self.dtype, self.depth = stored_as(self.form.dtype), self.form.depth
        self.count = VECTOR // size_of(self.dtype)
        self.raw = ceil_div(self.count, weights.in_word)
        self.held_words = round_up(self.raw + 2, self.raw)

    def compute(self, words: Pointer, batch: Index, row: Index, k: Index) -> None:
        weights, block = self.weights, divide(k, self.form.pitch)
        if self.count < weights.in_word:
            words[0] = weights.word_at(row, k)[0] >> int32(modulo(k, weights.in_word))
        else:
            words.copy_from(weights.word_at(row, k), 4 * self.raw)
        words[self.raw] = ptx.bits_as("int32", weights.zeros.run(block, row)(0))
        if self.form.dtype in HALF_DTYPES:
            words[self.raw + 1] = ptx.bits_as("int32", weights.scales.run(block, row)(0))

    def finish(self, held: Pointer) -> Pointer:
        weights, code, dtype = self.weights, self.writer.code, self.form.dtype
        words, zero = code.array(4, "int32", "unpacked"), code.let(ptx.bits_as("float32", held[self.raw]))

        def real(i: Index) -> Expr:
            return weights.as_float(weights.four(held, divide(i, 4)), modulo(i, 4), zero)

        with code.unrolled(4, "word") as word:
            if dtype == "int8":
                words[word] = weights.as_bytes(weights.four(held, word), zero)
            elif dtype == "float32":
                words[word] = ptx.bits_as("int32", real(word))
            else:
                scale = ptx.bits_as("float32", held[self.raw + 1])
                words[word] = ptx.narrow_pair(dtype, real(2 * word) * scale, real(2 * word + 1) * scale)
        return words


class _Padded(Source):
    """A left side whose blocks need padding, or whose codes become floats."""

    def __init__(self, writer: CudaWriter, term: Term, problem: BlockMatmul, form: BlockForm) -> None:
        self.writer, self.term, self.problem, self.form = writer, term, problem, form
        self.dtype, self.depth = stored_as(form.dtype), form.depth

    def compute(self, words: Pointer, batch: Index, row: Index, k: Index) -> None:
        code, problem = self.writer.code, self.problem
        block, first = code.digits(k, self.form.blocks, self.form.pitch)

        def element(i: Index) -> Expr:
            at = code.let(int32(block * problem.block_size + first + i))
            value = self.writer.read(
                self.term, Span((problem.m, problem.k), (row, tirx.min(at, problem.k - 1)))
            )(0)
            is_inside, kind = (
                tirx.all(int32(first + i) < problem.block_size, at < problem.k),
                held_as(self.dtype),
            )
            return tirx.Select(is_inside, value.astype(kind), tirx.const(0, kind))

        runs.pack(words, element, self.dtype, VECTOR // size_of(self.dtype))


def left_side(writer: CudaWriter, problem: BlockMatmul, form: BlockForm) -> Source:
    term = writer.group.operands[0]
    if (
        form.pitch == problem.block_size
        and form.dtype == problem.dtypes[0]
        and math.gcd(problem.k, VECTOR) == VECTOR
    ):
        matrix = Matrix(writer, term, (1, problem.m, problem.k))
        matrix.reach = form.depth
        if matrix.piece == VECTOR:
            return matrix
    return _Padded(writer, term, problem, form)
