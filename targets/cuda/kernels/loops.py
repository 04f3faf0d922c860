"""Threads for the loops that TVM writes for ops that have no kernel of ours."""

import tvm
from tvm import tirx
from tvm.s_tir import dlight

from bridge.relay_ops.ir.graph import Node
from bridge.targets.cuda.device.formulas import exactly
from bridge.targets.cuda.device.writer import CudaWriter
from bridge.targets.cuda.kernels.elementwise import require_indices, write_elementwise
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Load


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
    writer = CudaWriter(Group(indices, keys))
    if indices.size:
        require_indices(writer, [keys], indices.size, check)
        write_elementwise(writer)
    return writer.finish("index check").function
