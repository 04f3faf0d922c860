"""Threads for the loops that TVM writes for ops that have no kernel of ours."""

import tvm
from tvm import tirx
from tvm.s_tir import dlight


def schedule_for_gpu(function: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc:
    if any(isinstance(extent, tirx.IntImm) and extent.value == 0 for extent in function.params[-1].shape):
        return function.with_body(tirx.Evaluate(0))  # dlight would have one thread write an element.
    # dlight's Reduction rule has a warp's lanes share memory with no barrier.
    rules = (dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target:
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": function}))["main"]
