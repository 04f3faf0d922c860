"""Threads for the loops that TVM writes for ops that have no kernel of ours."""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import dlight

from bridge.relay_ops.dtypes import size_of


def schedule_for_gpu(function: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc:
    if any(isinstance(extent, tirx.IntImm) and extent.value == 0 for extent in function.params[-1].shape):
        return function.with_body(tirx.Evaluate(0))  # dlight would have one thread write an element.
    # With dlight's Reduction rule, or with values too narrow to shuffle, a warp's lanes share memory with no barrier.
    can_shuffle = size_of(str(function.params[-1].dtype)) >= 4
    rules = (*[dlight.gpu.GeneralReduction()] * can_shuffle, dlight.gpu.Fallback())
    with target:
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": _anonymous(function)}))["main"]


def _anonymous(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM names variables after the user's inputs and axes, and would write those names into the source as they are."""
    renamed: dict[tirx.Var, tirx.Var] = {}
    return tvm_ffi.structural_map(
        function, (tirx.Var, lambda old: renamed.setdefault(old, tirx.Var("v", old.ty)))
    )
