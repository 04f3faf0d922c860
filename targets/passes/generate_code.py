"""From TIR to machine code for the host, and to source for a device."""

from typing import Any

import tvm
from tvm import tirx
from tvm.tirx import compilation_pipeline

from bridge.targets.backend import Backend
from bridge.targets.kernel.writer import FINISHED

TIR_PIPELINE = "tvm-qnn-bridge"


def generate_code(mod: tvm.IRModule, backend: Backend, prefix: str) -> tvm.runtime.Module:
    """Each kernel's symbol begins with `prefix`, so that one library can hold it for several targets."""
    kernels = {
        prefix + name.name_hint: function.with_attr("global_symbol", prefix + name.name_hint)
        for name, function in mod.functions_items()
        if isinstance(function, tirx.PrimFunc)
    }
    with backend.generating_code():
        return tirx.build(tvm.IRModule(kernels), backend.target, TIR_PIPELINE)


def generated_source(code: tvm.runtime.Module, kind: str = "llvm", form: str = "ll") -> str:
    """The source of the host's module, or of the device's."""
    return "\n".join(module.inspect_source(form) for module in (code, *code.imports) if module.kind == kind)


@tvm.transform.module_pass(opt_level=0)
def _split_off_launches(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    """Make each launch on a device a function of its own, which is as finished as the one that it came from."""
    if all(function.attrs["target"].kind.name == "llvm" for function in mod.functions.values()):
        return mod
    split = tirx.transform.SplitHostDevice()(mod)
    return tirx.transform.Apply(lambda function: function.with_attr(FINISHED, True))(split)


def _tir_pipeline() -> tuple[Any, ...]:
    """TVM's lowering, of which finished kernels need only the calling convention."""
    standard, finalize_host, finalize_device = tirx.get_tir_pipeline("s_tir")
    # The code generator has no type for a pointer to bfloat16.
    convention = [_split_off_launches, tirx.transform.MakePackedAPI(), tirx.transform.BF16StorageLegalize()]
    return (
        _either(tvm.transform.Sequential(convention), standard),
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
