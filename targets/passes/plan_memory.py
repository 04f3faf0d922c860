"""The end of TVM's own pipeline: from kernel calls to buffers and the virtual machine's instructions."""

import tvm
from tvm import relax

from bridge.targets.backend import Backend


def plan_memory(mod: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    passes = tvm.transform.Sequential(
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
    with backend.target:
        return passes(mod)
