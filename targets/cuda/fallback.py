"""Threads for the loops that TVM writes for ops that have no kernel of ours."""

import tvm
from tvm import tirx
from tvm.s_tir import dlight

from targets.cuda.arithmetic import exactly


def schedule_for_gpu(function: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc:
    rules = (dlight.gpu.Reduction(), dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target:
        scheduled = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": function}))["main"]
    return exactly(scheduled)
