"""Embedding bags. A bag's sums stay in registers, while the rows of later keys are fetched."""

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.qnn.bag import ROW_PARAMETERS
from bridge.targets.cpu.vector.chunks import Vectors
from bridge.targets.cpu.vector.expressions import bits_as, cast, filled, fma, part, splat
from bridge.targets.cpu.vector.memory import CACHE_LINE
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.checks import bag_within, index_into
from bridge.targets.kernel.code import Expr, Index, Register, ceil_div, index, least
from bridge.targets.kernel.terms import Load
from bridge.targets.kernel.writer import Span

_KEYS_AHEAD = 16


def write_bag(writer: CpuWriter, anchor: Node) -> str:
    assert isinstance(anchor.qnn, qnn.EmbeddingBag)
    code, isa, (table, keys, starts, lengths, *gains) = writer.code, writer.isa, writer.group.operands
    shape, count, (bags, width) = anchor.inputs[0].shape, anchor.inputs[1].size, anchor.shape
    takes_maximum, has_codes = anchor.qnn.takes_maximum, table.dtype == "uint8"

    def key_at(number: Index) -> Expr:
        return code.let(cast("int64", writer.element(keys, (count,), number)))

    def bounds(bag: Index) -> list[Expr]:
        return [code.let(cast("int64", writer.element(term, (bags,), bag))) for term in (starts, lengths)]

    def add_row(totals: list[Register], number: Expr, is_first: Expr, span: Span) -> None:
        key, column = key_at(number), span.position[-1]
        if isinstance(table, Load):
            ahead = writer.address(
                table, Span(shape, (key_at(least(number + _KEYS_AHEAD, count - 1)), column))
            ).pinned()
            size = span.count * size_of(table.dtype) + ROW_PARAMETERS * has_codes
            for line in (*range(0, size - 1, CACHE_LINE), size - 1):
                (ahead + line).prefetch()
        gain = writer.element(gains[0], (count,), number) if gains else tirx.const(1, "float32")
        shift = tirx.const(0, "float32")
        if has_codes:
            parameters = writer.evaluate(table, Span(shape, (key, width), ROW_PARAMETERS))
            both = bits_as("float32", part(parameters.packed(), 0, ROW_PARAMETERS))
            gain, shift = (code.let(part(both, at, 1) * gain) for at in (0, 1))
        pieces = (
            Span(shape, (key, column + at), min(span.count - at, isa.lanes), isa.lanes)
            for at in range(0, span.count, isa.lanes)
        )
        for total, piece in zip(totals, pieces, strict=True):
            chunk = writer.evaluate(table, piece)
            row = cast("float32", *chunk.ints()) if has_codes else chunk.vectors()[0]
            if takes_maximum:
                row = code.let(
                    fma(row, splat(gain, isa.lanes), splat(shift, isa.lanes)) if has_codes or gains else row
                )
                total.set(tirx.Select(is_first, row, tirx.Max(row, total.value)))
            else:
                so_far = total.value + splat(shift, isa.lanes) if has_codes else total.value
                total.set(fma(row, splat(gain, isa.lanes), so_far))

    with code.loop(bags, "bag") as bag:
        start, length = bounds(bag)
        for value in (start, length, start + length):
            code.require_index(value, bag_within(count))
    outside = code.register(0)
    with code.loop(count, "key") as number:  # With no exit in it, this loop becomes vector code.
        key = key_at(number)
        outside.set(outside.value | key | (index(shape[0] - 1) - key))
    code.require_index(outside.value >> index(63), index_into(shape[0])._replace(entries=1))

    with writer.threads(count * (ceil_div(width, isa.lanes) + 8)), writer.tasks(bags) as (bag,):
        start, length = bounds(bag)
        for column, columns in code.pieces(width, 2 * isa.width):
            totals = [code.register(filled(0, "float32", isa.lanes)) for _ in range(0, columns, isa.lanes)]
            with code.loop(length, "key") as at:
                add_row(
                    totals,
                    code.let(start + at),
                    tirx.EQ(at, index(0)),
                    Span(shape, (0, column), columns),
                )
            for first in range(0, columns, isa.width):
                span = Span((bags, width), (bag, column + first), min(columns - first, isa.width), isa.width)
                sums = [code.let(total.value) for total in totals[first // isa.lanes :][:4]]
                writer.emit(span, Vectors(writer.lanes(span), "float32", sums))
    return "embedding bag"
