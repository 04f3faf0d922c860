"""Embedding bags, with a thread for each result."""

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent
from bridge.targets.cuda.device.formulas import fma, number
from bridge.targets.cuda.device.grid import int32, within
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.kernel.checks import bag_within, index_into
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.terms import Term
from bridge.targets.kernel.writer import Span


def write_bag(writer: CudaWriter, anchor: Node) -> str:
    assert isinstance(anchor.qnn, qnn.EmbeddingBag)
    code, (table, keys, starts, lengths, *gains) = writer.code, writer.group.operands
    shape, count, (bags, width) = anchor.inputs[0].shape, anchor.inputs[1].size, anchor.shape
    bad_offsets, bad_key = code.verdict(bag_within(count)), code.verdict(index_into(shape[0]))

    def read(term: Term, size: Extent, at: Index) -> Expr:
        return writer.read(term, Span((size,), (at,)))(0)

    def parameter(key: Expr, first: int) -> Expr:
        parts = [
            writer.read(table, Span(shape, (key, first + at)))(0).astype("int32") << int32(8 * at)
            for at in range(4)
        ]
        return tirx.reinterpret("float32", parts[0] | parts[1] | parts[2] | parts[3])

    with code.parallel(bags, width) as (bag, column):
        first, length = (code.let(read(term, bags, bag).astype("int64")) for term in (starts, lengths))
        is_bag = code.require(
            bad_offsets, tirx.all(*(within(each, count + 1) for each in (first, length, first + length)))
        )
        start, total = code.let(first.astype("int32")), code.filled(1, number(0), "total")
        with code.when(is_bag), code.repeat(length.astype("int32"), "key") as at:
            wide = code.let(read(keys, count, start + at).astype("int64"))
            with code.when(code.require(bad_key, within(wide, shape[0]))):
                key = code.let(wide.astype("int32"))
                value = writer.read(table, Span(shape, (key, column)))(0).astype("float32")
                if table.dtype == "uint8":
                    value = fma(value, parameter(key, width), parameter(key, width + 4))
                value = code.let(value * read(gains[0], count, start + at) if gains else value)
                larger = tirx.Select(tirx.any(at == 0, value > total[0]), value, total[0])
                total[0] = larger if anchor.qnn.takes_maximum else total[0] + value
        writer.emit(Span((bags, width), (bag, column)), lambda i: total[0])
    return "embedding bag"
