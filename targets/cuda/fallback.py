"""Threads for the loops that TVM writes for ops that have no kernel of ours."""

import tvm
from tvm import tirx
from tvm.s_tir import dlight

from relay_ops.graph import Node
from targets.checks import Check
from targets.cuda.arithmetic import exactly
from targets.cuda.elementwise import require_indices, write_elementwise
from targets.cuda.writer import Writer
from targets.fusion import Group
from targets.strided import Layout
from targets.terms import Load


def schedule_for_gpu(function: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc:
    if any(isinstance(extent, tirx.IntImm) and extent.value == 0 for extent in function.params[-1].shape):
        return function.with_body(tirx.Evaluate(0))  # dlight would have one thread write an element.
    rules = (dlight.gpu.Reduction(), dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target:
        scheduled = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": function}))["main"]
    return exactly(scheduled)


def index_check_on_gpu(indices: Node, check: Check) -> tirx.PrimFunc:
    """Copies indices, and raises if one is out of range."""
    keys = Load(indices, Layout.contiguous(indices.size))
    writer = Writer(Group(indices, keys))
    if indices.size:
        require_indices(writer, keys, indices.size, check)
        write_elementwise(writer)
    return writer.finish("index check").function
