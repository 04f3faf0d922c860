"""From TIR to machine code for the host, and for a device."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import compilation_pipeline

from bridge.targets import host
from bridge.targets.backend import Assemble, Backend, DeviceCode
from bridge.targets.kernel.writer import FINISHED
from bridge.targets.passes.record_launches import record_launches

TIR_PIPELINE = "tvm-qnn-bridge"
MOST_MODULES = 16
"""LLVM takes each on a core of its own. The number is fixed, so that an artifact is the same on any machine."""
_COMPILED_AS = {"znver3": "znver2"}
"""Their vector instructions are the same. For the first, LLVM spends a quarter of its time unrolling, to no gain."""
_ARGUMENT_ERRORS = ("TypeError", "ValueError")

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Generated:
    modules: tuple[tvm.runtime.Module, ...]
    """For the host."""
    device: tuple[DeviceCode, ...] = ()


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For calls into TVM, which release the interpreter's lock."""
    pool = ThreadPoolExecutor(host.physical_cores())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def generate_code(mod: tvm.IRModule, backend: Backend, prefix: str) -> Generated:
    """Each kernel's symbol begins with `prefix`, so that one library can hold it for several targets."""
    kernels = [
        (prefix + name.name_hint, function.with_attr("global_symbol", prefix + name.name_hint))
        for name, function in mod.functions_items()
        if isinstance(function, tirx.PrimFunc)
    ]
    target = backend.target
    count = min(max(len(kernels) // (2 if target.kind.name == "llvm" else 6), 1), MOST_MODULES)
    parts = [tvm.IRModule(dict(kernels[first::count])) for first in range(count)]
    if (cpu := _COMPILED_AS.get(str(target.attrs.get("mcpu")))) is not None:
        target = tvm.target.Target({**target.export(), "mcpu": cpu})
    with backend.generating_code() as assemble:
        if assemble is None:
            return Generated(tuple(on_all_cores(lambda part: tirx.build(part, target, TIR_PIPELINE), parts)))
        halves = on_all_cores(lambda each: _build_halves(*each, target, assemble), enumerate(parts))
    return Generated(*zip(*halves, strict=True))


def generated_source(code: Generated, form: str = "ll") -> str:
    """The source of the host's modules, or for "cuda" that of the device's."""
    if form == "cuda":
        return "\n".join(each.source for each in code.device)
    return "\n".join(module.inspect_source(form) for module in code.modules)


def _build_halves(
    number: int, part: tvm.IRModule, target: tvm.target.Target, assemble: Assemble
) -> tuple[tvm.runtime.Module, DeviceCode]:
    """As `tirx.build`, whose host would need TVM's runtime to launch the device's kernels."""
    lower, finalize_host, finalize_device = _tir_pipeline()
    mod = lower(tirx.transform.BindTarget(target)(part))
    host_part, device_part = (
        tirx.transform.Filter(lambda each, kind=side.kind.name: each.attrs["target"].kind.name == kind)(mod)
        for side in (target.host, target)
    )
    kernels = sorted(name.name_hint for name in device_part.functions)
    host_part = finalize_host()(record_launches(host_part, number, kernels))
    generated = tvm.get_global_func(f"target.build.{target.kind.name}")(
        finalize_device()(device_part), target
    )
    return tvm.get_global_func("target.build.llvm")(host_part, target.host), assemble(
        generated.inspect_source(), kernels
    )


@tirx.transform.prim_func_pass(opt_level=0)
def _trust_arguments(
    function: tirx.PrimFunc, _mod: tvm.IRModule, _context: tvm.transform.PassContext
) -> tirx.PrimFunc:
    """Only the linker's tables call a kernel. Checking their shapes and dtypes would be a third of all the code."""

    def kept(check: tirx.AssertStmt) -> tirx.Stmt:
        return tirx.Evaluate(0) if check.error_kind.value in _ARGUMENT_ERRORS else check

    return tvm_ffi.structural_map(function, (tirx.AssertStmt, kept))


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
    convention = [
        _split_off_launches,
        tirx.transform.MakePackedAPI(),
        _trust_arguments,
        tirx.transform.BF16StorageLegalize(),
    ]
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
