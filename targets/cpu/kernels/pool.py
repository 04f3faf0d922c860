"""Pooling in any number of dimensions, and reductions over middle axes, with channels along the lanes."""

import contextlib
import math

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.sizes import is_open
from bridge.relay_ops.traits import Trait
from bridge.targets.cpu.kernels.elementwise import instructions
from bridge.targets.cpu.vector.chunks import Chunk, Packed, Vectors
from bridge.targets.cpu.vector.expressions import cast, splat
from bridge.targets.cpu.vector.reduction import BY_NAME
from bridge.targets.cpu.vector.writer import CpuWriter
from bridge.targets.kernel.code import Expr, Index, ceil_div, index
from bridge.targets.kernel.pooling import PoolAxis, Pooling, pooling_of


def write_pool(writer: CpuWriter, anchor: Node) -> str:
    _write(writer, pooling_of(anchor))
    return "pool" if anchor.has(Trait.POOL) else "column reduction"


def _window(writer: CpuWriter, axis: PoolAxis, at: Index) -> list[Expr]:
    if is_open(axis.size):
        return [writer.code.let(index(part)) for part in axis.window(at)]
    entry = writer.constant(axis.windows) + 12 * at
    return [cast("int64", (entry + 4 * i).load("int32")) for i in range(3)]


def _write(writer: CpuWriter, pooling: Pooling) -> None:
    kind, axes, channels = pooling.kind, pooling.axes, pooling.channels
    code, isa, term, reduction = writer.code, writer.isa, writer.group.operands[0], BY_NAME[kind]
    source, result = pooling.source, pooling.result
    is_bytes = term.dtype in BYTE_DTYPES
    work = math.prod(result) * math.prod(axis.taps for axis in axes)
    with (
        writer.threads(instructions(writer, work // 4 if is_bytes else work)),
        writer.tasks(*result[:-1], ceil_div(channels, isa.width)) as (batch, *pixel, number),
    ):
        windows = [_window(writer, axis, at) for axis, at in zip(axes, pixel, strict=True)]
        for span in writer.span(result, (batch, *pixel), number, isa.width):
            lanes = writer.lanes(span)
            widths = [isa.width] if is_bytes else [isa.lanes] * len(lanes.counts)
            registers = [code.register(reduction.start(term.dtype, width)) for width in widths]
            with contextlib.ExitStack() as loops:
                taps = [
                    first + loops.enter_context(code.loop(length, "tap")) * axis.step
                    for axis, (first, length, _) in zip(axes, windows, strict=True)
                ]
                chunk: Chunk = writer.evaluate(term, span.at(source, batch, *taps, span.position[-1]))
                for register, value in zip(
                    registers, [chunk.packed()] if is_bytes else chunk.vectors(), strict=True
                ):
                    register.set(reduction.combine(isa, value, register.value))
            values = [code.let(register.value) for register in registers]
            if kind == "mean":
                divisor = splat(cast("float32", math.prod(window[2] for window in windows)), isa.lanes)
                values = [code.let(value / divisor) for value in values]
            chunk = Packed(lanes, term.dtype, *values) if is_bytes else Vectors(lanes, term.dtype, values)
            writer.emit(span, chunk)
