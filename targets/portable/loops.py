"""Threads for the loops that TVM writes for ops that have no kernel of ours. LLVM vectorizes them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from bridge.relay_ops import sizes
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.graph import Node
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.code import Code, index
from bridge.targets.kernel.writer import any_size

WORTH_THREADS = 2**14
"""Iterations below which starting the threads costs more than they save."""


def schedule_for_cpu(function: tirx.PrimFunc) -> tirx.PrimFunc:
    _refuse_runtime_calls(function)
    if not isinstance(function.body, s_tir.SBlockRealize) or function.body.block.name_hint != "root":
        return _unaligned(function)
    schedule = s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        _thread(schedule, block)
        _start_outside(schedule, block)
    return _unaligned(schedule.mod["main"])


def _refuse_runtime_calls(function: tirx.PrimFunc) -> None:
    calls: list[tvm.ir.Call] = []
    tvm_ffi.structural_walk(function, (tvm.ir.Call, lambda call: calls.append(call)))
    for call in calls:
        if getattr(call.op, "name", "") == "tirx.tvm_call_packed":
            raise UnsupportedModelError(
                f"an op calls {call.args[0].value} in TVM's runtime, which an artifact does without; compute it "
                "outside the model"
            )


def _thread(schedule: s_tir.Schedule, block: object) -> None:
    axes, loops = schedule.get(block).iter_vars, schedule.get_loops(block)
    extents = [schedule.get(loop).extent for loop in loops]
    variables = {each for extent in extents for each in tirx.analysis.undefined_vars(extent)}
    if len(axes) != len(loops) or variables & {schedule.get(loop).loop_var for loop in loops}:
        return
    is_open, extents = bool(variables), [sizes.typical(sizes.from_tir(extent)) for extent in extents]
    spatial = [loop for loop, axis in zip(loops, axes, strict=True) if axis.iter_type == tirx.IterVar.DataPar]
    if math.prod(extents) < WORTH_THREADS or not spatial or spatial != list(loops[: len(spatial)]):
        return
    # As few outer loops as give the threads enough shares, so that the inner ones stay simple.
    outer = max(len(spatial) - 1, 1) if is_open else 1
    while outer < len(spatial) - 1 and math.prod(extents[:outer]) < 32:
        outer += 1
    schedule.parallel(schedule.fuse(*spatial[:outer]))


def _start_outside(schedule: s_tir.Schedule, block: object) -> None:
    """TVM starts a reduction on its first turn, which an open axis need not have."""
    loops = schedule.get_loops(block)
    if schedule.get(block).init is not None:
        count = sum(axis.iter_type == tirx.IterVar.CommReduce for axis in schedule.get(block).iter_vars)
        if not all(isinstance(schedule.get(loop).extent, tirx.IntImm) for loop in loops[-count:]):
            schedule.decompose_reduction(block, loops[-count])


def index_check(indices: Node, check: Check) -> tirx.PrimFunc:
    """Copies indices, and raises if one is out of range. TVM's own take would read past the table."""
    given, checked = (
        tirx.decl_buffer(any_size(indices.shape), indices.dtype, name) for name in ("given", "checked")
    )
    code, axes = Code(), sorted(sizes.axes_in(check.entries, *indices.shape))
    with code.loop(indices.size, "key") as number:
        at = code.digits(number, *indices.shape) if indices.shape else []
        key = tirx.BufferLoad(given, at)
        code.require_index(key.astype("int64"), check)
        code.add(tirx.BufferStore(checked, key, at))
    return tirx.PrimFunc([given, *map(sizes.variable, axes), checked], code.close())


def put(operands: Sequence[Node], axis: int) -> tirx.PrimFunc:
    """Takes a tensor, positions, their new slices and their old ones. It writes only those slices of its result."""
    data, positions, slices = operands
    buffers = [
        tirx.decl_buffer(list(map(index, node.shape)), node.dtype, f"operand{number}")
        for number, node in enumerate((data, positions, slices, slices, data))
    ]
    code = Code()
    with ExitStack() as loops:
        at = [index(loops.enter_context(code.loop(extent, "at"))) for extent in slices.shape]
        to = [*at[:axis], tirx.BufferLoad(buffers[1], [at[axis]]), *at[axis + 1 :]]
        code.add(tirx.BufferStore(buffers[-1], tirx.BufferLoad(buffers[2], at), to))
    return tirx.PrimFunc(buffers, code.close())


def _unaligned(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM assumes 64-byte alignment of every argument, which a caller's array need not have."""
    relaxed = {
        parameter: tirx.decl_buffer(
            parameter.shape, parameter.dtype, parameter.name, data_alignment=1, layout=parameter.ty.layout
        )
        for parameter in function.params
        if isinstance(parameter.ty, tirx.BufferType)
    }
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda variable: relaxed.get(variable, variable)))
