"""Float operands as 16-bit integers, with a scale for each row or column. docs/arithmetic.md has the error bound."""

from tvm import tirx

from bridge.relay_ops.sizes import Extent, Shape, is_open
from bridge.targets.cpu.product.operands import Operand
from bridge.targets.cpu.vector.chunks import Chunk, Lanes, Words
from bridge.targets.cpu.vector.expressions import bits_as, filled, fma, like, splat, unary
from bridge.targets.cpu.vector.reduction import MAX, SUM, Running
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, divide, round_up
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span

LARGEST_CODE = 32767
SMALLEST_SIZE = 2.0**-60
"""Of what is rounded. Zeros have no size to divide by."""


def codes_of(lanes: Lanes, steps: list[Expr]) -> Chunk:
    return Words(lanes, lanes.map(lanes.isa.round_to_int32, steps))


class ScaledOperand(Operand):
    """A line is a row of a left operand or a column of a right one. Its size becomes the largest code."""

    def __init__(self, writer: CpuWriter, term: Term) -> None:
        super().__init__(writer, term, 0, "int16")

    def allocate(self, lines: Extent) -> None:
        size = 4 * round_up(lines, self.writer.isa.width)
        self.scales, self._inverses = self.writer.scratch(size), self.writer.scratch(size)

    def read(self, span: Span, term: Term | None = None) -> Chunk:
        """A view has the lines on its middle axis, and the operand itself on its last."""
        chunk, lanes = self.writer.evaluate(term or self.term, span), self.writer.isa.lanes
        values = chunk.vectors()
        if term is None:
            start = self._inverses + 4 * span.position[-1]
            factors = [(start + 4 * i * lanes).load("float32", lanes) for i in range(len(values))]
        else:
            factors = [splat((self._inverses + 4 * span.position[1]).load("float32"), lanes)] * len(values)
        return codes_of(chunk.lanes, chunk.lanes.map(tirx.Mul, values, factors))

    def measure_rows(
        self, term: Term, shape: Shape, batch: Index, first: Index, count: Index, by_norm: bool
    ) -> None:
        """Of a view as (batch, line, element). A line's size is its Euclidean norm, or else its largest magnitude."""
        writer, code = self.writer, self.writer.code
        with code.loop(count, "line") as number:
            running = Running(code, SUM if by_norm else MAX, writer.isa.lanes, is_open(shape[2]))
            for span in writer.spans(shape, (batch, first + number)):
                chunk = writer.evaluate(term, span)
                running.add(
                    chunk.lanes,
                    chunk.lanes.map(lambda x: x * x if by_norm else unary("fabs", x), chunk.vectors()),
                )
            (self.scales + 4 * (first + number)).store(running.scalar())
        self._finish(first, count, by_norm)

    def measure_columns(self, shape: Shape, batch: Index, by_norm: bool) -> None:
        """The same, of the operand as (batch, element, line)."""
        writer, code, lanes = self.writer, self.writer.code, self.writer.isa.lanes
        for span in writer.spans(shape, (batch, 0)):
            sizes = [code.register(filled(0, "float32", lanes)) for _ in writer.lanes(span).counts]
            with code.loop(shape[1], "element") as number:
                chunk = writer.evaluate(self.term, span.at(shape, batch, number, span.position[-1]))
                for size, vector in zip(sizes, chunk.vectors(), strict=True):
                    size.set(
                        fma(vector, vector, size.value)
                        if by_norm
                        else _larger(unary("fabs", vector), size.value)
                    )
            for i, size in enumerate(sizes):
                (self.scales + 4 * (span.position[-1] + i * lanes)).store(size.value)
        self._finish(0, shape[2], by_norm)

    def _finish(self, first: Index, count: Index, by_norm: bool) -> None:
        """A size that is NaN or infinite stays so in the scale, and thereby in all that the line is part of."""
        code, lanes = self.writer.code, self.writer.isa.lanes
        with code.loop(divide(count + (lanes - 1), lanes), "vector") as number:
            offset = code.let(4 * (first + number * lanes))
            size = (self.scales + offset).load("float32", lanes)
            size = unary("sqrt", size) if by_norm else size
            size = code.let(tirx.Max(like(size, SMALLEST_SIZE), size))
            (self.scales + offset).store(size * like(size, 1 / LARGEST_CODE))
            (self._inverses + offset).store(like(size, LARGEST_CODE) / size)


def _larger(a: Expr, b: Expr) -> Expr:
    """Magnitudes are in the order of their bits, among which NaN comes last."""
    return bits_as("float32", tirx.Max(bits_as("int32", a), bits_as("int32", b)))
