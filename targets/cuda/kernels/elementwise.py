"""Kernels that only move and map elements: fused elementwise ops, transposes, concatenation and padding."""

import math

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent, gcd
from bridge.targets.cuda.device.formulas import held_as
from bridge.targets.cuda.device.grid import all_of, int32, within
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.kernel.terms import is_gathered, loads
from bridge.targets.kernel.writer import Span


def _count(writer: CudaWriter, extent: Extent) -> int:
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
            writer, gcd(size, *(load.layout.innermost[0] for load in loads(term) if load.layout.modes))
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
    count = _count(writer, gcd(*widths))
    with code.parallel(rows, whole[1] // count) as (row, run):
        column, offset = code.let(int32(run * count)), 0
        values = code.array(count, held_as(anchor.dtype), "values")
        for width, term in zip(widths, writer.group.operands, strict=True):
            with code.when(within(column - int32(offset), width)):
                found = writer.read(term, Span((rows, width), (row, column - int32(offset)), count))
                with code.unrolled(count) as i:
                    values[i] = found(i)
            offset += width
        writer.emit(Span(whole, (row, column), count), values.__getitem__)
    return "concatenate"


def write_pad(writer: CudaWriter, anchor: Node) -> str:
    code, source, shape = writer.code, anchor.inputs[0].shape, anchor.shape
    before = [int(width) for width in anchor.attrs.pad_width[::2]]
    count = _count(writer, gcd(source[-1], shape[-1], before[-1]))
    with code.parallel(*shape[:-1], shape[-1] // count) as (*outer, run):
        position = (*outer, run * count)
        inner = [code.let(int32(at - width)) for at, width in zip(position, before, strict=True)]
        values = code.filled(
            count, writer.scalar(anchor.attrs.pad_value, anchor.dtype).astype(held_as(anchor.dtype)), "values"
        )
        with code.when(
            all_of(
                *(within(*each[:2]) for each in zip(inner, source, shape, strict=True) if each[1] != each[2])
            )
        ):
            found = writer.read(writer.group.operands[0], Span(source, tuple(inner), count))
            with code.unrolled(count) as i:
                values[i] = found(i)
        writer.emit(Span(shape, position, count), values.__getitem__)
    return "pad"
