"""Kernels that only move and map elements: fused elementwise ops, transposes, concatenation and gathers."""

import math

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device.formulas import held_as
from bridge.targets.cuda.device.grid import flat_buffer, int32, within
from bridge.targets.cuda.device.row_groups import row_groups
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.kernel.checks import Check, index_into
from bridge.targets.kernel.code import Expr, Index
from bridge.targets.kernel.terms import Term, is_gathered, loads
from bridge.targets.kernel.writer import Span


def _count(writer: CudaWriter, extent: int) -> int:
    """Neighbouring threads then touch neighbouring memory in every tensor."""
    terms = (*writer.group.operands, writer.group.result)
    moving = [load.dtype for term in terms for load in loads(term) if load.layout.innermost[1] == 1]
    return vector_count(extent, writer.group.root.dtype, *moving)


def write_elementwise(writer: CudaWriter) -> str:
    term, size = writer.group.result, writer.group.root.size
    modes = next((load.layout.modes for load in loads(term) if is_gathered(load)), ())
    along = next((number for number, (_, stride) in enumerate(modes) if stride == 1), None)
    if along is None:
        count = _count(
            writer, math.gcd(size, *(load.layout.innermost[0] for load in loads(term) if load.layout.modes))
        )
        with writer.code.parallel(size // count) as (run,):
            writer.emit(Span((size,), (run * count,), count))
        return "elementwise"

    # Neighbouring threads read neighbouring elements, and each gathers enough of them for a whole store.
    rows, columns = modes[along][0], math.prod(extent for extent, _ in modes[along + 1 :])
    shape, count = (size // (rows * columns), rows, columns), vector_count(columns, term.dtype)
    with writer.code.parallel(shape[0], columns // count, rows) as (batch, run, row):
        writer.emit(Span(shape, (batch, row, run * count), count))
    return "transpose"


def write_concat(writer: CudaWriter, anchor: Node) -> str:
    code, rows = writer.code, math.prod(anchor.shape[: int(anchor.attrs.axis)])
    whole, widths = (rows, anchor.size // rows), [operand.size // rows for operand in anchor.inputs]
    count = _count(writer, math.gcd(*widths))
    with code.parallel(rows, whole[1] // count) as (row, run):
        column, offset = code.let(int32(run * count)), 0
        values = code.array(count, held_as(anchor.dtype), "values")
        for width, term in zip(widths, writer.group.operands, strict=True):
            with code.when(within(column - offset, width)):
                found = writer.read(term, Span((rows, width), (row, column - offset), count))
                with code.unrolled(count) as i:
                    values[i] = found(i)
            offset += width
        writer.emit(Span(whole, (row, column), count), values.__getitem__)
    return "concatenate"


def write_take(writer: CudaWriter, anchor: Node) -> str:
    (data, indices), (table, keys) = anchor.inputs, writer.group.operands
    axis = int(anchor.attrs.axis) % len(data.shape)
    outer, entries, inner = math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :])
    if anchor.attrs.mode == "fast":
        require_indices(writer, [keys], indices.size, index_into(entries))
    count = vector_count(inner, anchor.dtype, writer.group.root.dtype)
    with writer.code.parallel(outer, indices.size, inner // count) as (before, number, run):
        key = tirx.max(tirx.min(_key(writer, keys, indices.size, number), entries - 1), 0)
        span = Span(
            (outer, entries, inner), (before, writer.code.let(key.astype("int32")), run * count), count
        )
        writer.emit(
            Span((outer, indices.size, inner), (before, number, run * count), count),
            writer.read(table, span),
        )
    return "gather"


def _key(writer: CudaWriter, keys: Term, size: int, number: Index) -> Expr:
    return writer.read(keys, Span((size,), (number,)))(0).astype("int64")


def require_indices(writer: CudaWriter, parts: list[Term], size: int, check: Check) -> None:
    """A kernel cannot raise an error, so it leaves a key for the host to check, which must wait for it.

    A key is the sum of its `parts`.
    """
    code = writer.code
    on_card = code.array(1, "int32", "verdict", "global")
    with row_groups(code, 1, size, 1) as group:
        worst = code.filled(1, int32(0), "worst")
        with group.runs() as (_, number):
            key = code.let(sum(_key(writer, part, size, number) for part in parts))
            worst[0] = tirx.Select(within(key, check.entries), worst[0], -1)
        verdict = group.combine(worst[0], tirx.Min)
        with code.when(group.is_leader):
            on_card[0] = verdict
    on_host = flat_buffer(1, "int32", "verdict_on_host")
    code.add(tirx.DeclBuffer(on_host, data=tirx.tvm_stack_alloca("shape", 1)))
    tensor = tirx.tvm_stack_make_array(on_card.buffer.data, tirx.tvm_stack_make_shape(1), 0, 1, int32(0), 0)
    code.do(tirx.call_packed("runtime.TVMTensorCopyToBytes", tensor, on_host.data, 4))
    code.require_index(tirx.BufferLoad(on_host, [0]), check)
