"""Cumulative sums and products."""

import math

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import typical
from bridge.targets.cuda.device import ptx
from bridge.targets.cuda.device.formulas import held_as
from bridge.targets.cuda.device.grid import THREADS, all_of, below, clamped, int32
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.kernel.code import ceil_div
from bridge.targets.kernel.writer import Span


def write_scan(writer: CudaWriter, anchor: Node) -> str:
    """Up to a warp shares a line of neighbouring elements. Across any other axis, each thread takes a line."""
    code, given = writer.code, anchor.inputs[0].shape
    if anchor.attrs.axis is None:
        shape = (1, anchor.size, 1)
    else:
        axis = int(anchor.attrs.axis) % len(given)
        shape = (math.prod(given[:axis]), given[axis], math.prod(given[axis + 1 :]))
    join = tirx.Mul if anchor.op == "cumprod" else tirx.Add
    lines, length, nothing = (
        shape[0] * shape[2],
        shape[1],
        tirx.const(int(join is tirx.Mul), held_as(anchor.dtype)),
    )
    lanes = min(1 << (typical(length) - 1).bit_length(), ptx.WARP) if shape[2] == 1 else 1
    in_block, turns = THREADS // lanes, ceil_div(length, lanes)
    blocks = ceil_div(lines, in_block)

    with code.launch(blocks, THREADS) as (block, thread):
        own, lane = code.digits(thread, in_block, lanes)
        line = code.let(block * in_block + own)
        outer, inner = code.digits(clamped(line, lines, blocks * in_block), shape[0], shape[2])
        carried = code.filled(1, nothing, "carried")
        with code.repeat(turns, "turn", unroll=4) as turn:
            at = code.let(int32(turn * lanes + lane))
            span = Span(shape, (outer, clamped(at, length, turns * lanes), inner))
            value = code.let(writer.read(writer.group.operands[0], span)(0).astype(held_as(anchor.dtype)))
            # In ever wider groups of lanes: the group's total, and the part of it that lies before this lane.
            total, before = value, nothing
            for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
                other = code.let(ptx.shuffle_xor(total, distance))
                before = code.let(tirx.Select((lane & distance) > 0, join(before, other), before))
                total = code.let(join(total, other))
            result = code.let(join(carried[0], before if anchor.attrs.exclusive else join(before, value)))
            carried[0] = join(carried[0], total)
            inside = all_of(below(line, lines, blocks * in_block), below(at, length, turns * lanes))
            writer.emit(span, lambda i: result.astype(anchor.dtype), inside)
    return "scan"
