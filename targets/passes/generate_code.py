"""Compile a module with `qnn.*` ops for a target."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from bridge.relay_ops.errors import reported
from bridge.targets.backend import Backend
from bridge.targets.cpu.backend import CpuBackend
from bridge.targets.cpu.isa import isa_of
from bridge.targets.cuda.backend import CudaBackend
from bridge.targets.cuda.lowering import left_as_source, split_off_kernels
from bridge.targets.kernel.writer import FINISHED
from bridge.targets.launch import Build, Launch
from bridge.targets.passes.write_kernels import lower

TIR_PIPELINE = "tvm-qnn-bridge"


def backend_for(target: tvm.target.Target) -> Backend | None:
    if target.kind.name == "cuda":
        return CudaBackend(target)
    isa = isa_of(target)
    if isa is None:
        warnings.warn(
            f"there are no tuned kernels for the CPU {target.attrs.get('mcpu', 'generic')!s}, so it gets the "
            "portable lowering: the same answers, far more slowly. The tuned kernels need x86-64 with AVX2 and FMA",
            stacklevel=2,
        )
    return None if isa is None else CpuBackend(target, isa)


def plan(mod: tvm.IRModule, target: tvm.target.Target) -> tuple[Launch, ...]:
    with reported("compile this model"):
        return lower(mod, backend_for(target))[1]


def build(
    mod: tvm.IRModule, target: tvm.target.Target, *, progress: Callable[[str], None] | None = None
) -> Build:
    return build_with(mod, backend_for(target), target, progress or (lambda step: None))


def build_with(
    mod: tvm.IRModule, backend: Backend | None, target: tvm.target.Target, progress: Callable[[str], None]
) -> Build:
    target = target if backend is None else backend.target
    progress("writing kernels")
    with target, reported("compile this model"):
        lowered, launches = lower(mod, backend)
    progress(f"compiling {len({each.symbol for each in launches})} kernels")
    with reported("compile this model"):
        return Build(compile_lowered(lowered, target), launches, lowered)


def compile_lowered(lowered: tvm.IRModule, target: tvm.target.Target) -> tvm.runtime.Executable:
    with left_as_source() if target.kind.name == "cuda" else contextlib.nullcontext():
        return relax.build(lowered, target, relax_pipeline=_plan_memory(), tir_pipeline=TIR_PIPELINE)


def _plan_memory() -> tvm.transform.Pass:
    """The end of TVM's own pipeline: from kernel calls to the virtual machine's instructions."""
    return tvm.transform.Sequential(
        [
            relax.transform.ToNonDataflow(),
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            relax.transform.StaticPlanBlockMemory(),
            relax.transform.LowerAllocTensor(),
            relax.transform.KillAfterLastUse(),
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.ComputePrimValue(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
        ]
    )


def _tir_pipeline() -> tuple[Any, ...]:
    """TVM's lowering, of which finished kernels need only the calling convention."""
    standard, finalize_host, finalize_device = tirx.get_tir_pipeline("s_tir")
    return (
        _either(tvm.transform.Sequential([split_off_kernels, tirx.transform.MakePackedAPI()]), standard),
        lambda: _either(tirx.transform.LowerTVMBuiltin(), finalize_host()),
        lambda: _either(tirx.transform.LowerIntrin(), finalize_device()),
    )


def _either(if_finished: tvm.transform.Pass, otherwise: tvm.transform.Pass) -> tvm.transform.Pass:
    @tvm.transform.module_pass(opt_level=0)
    def lower_tir(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        result = otherwise(tirx.transform.Filter(lambda function: FINISHED not in function.attrs)(mod))
        result.update(if_finished(tirx.transform.Filter(lambda function: FINISHED in function.attrs)(mod)))
        return result

    return lower_tir


compilation_pipeline.register_tir_pipeline(TIR_PIPELINE, _tir_pipeline)
