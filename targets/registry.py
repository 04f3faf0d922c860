"""Which backend serves a target. No other shared code names one."""

import warnings

from tvm.target import Target

from bridge.targets.backend import Backend
from bridge.targets.cpu.backend import CpuBackend
from bridge.targets.cpu.isa import isa_of
from bridge.targets.cuda.backend import CudaBackend
from bridge.targets.portable.backend import PortableBackend


def backend_for(target: Target) -> Backend:
    if target.kind.name == "cuda":
        return CudaBackend(target)
    if isa := isa_of(target):
        return CpuBackend(target, isa)
    warnings.warn(
        f"there are no tuned kernels for the CPU {target.attrs.get('mcpu', 'generic')!s}, so it gets the "
        "portable lowering: the same answers, far more slowly. The tuned kernels need x86-64 with AVX2 and FMA, "
        "or AArch64",
        stacklevel=2,
    )
    return PortableBackend(target)
