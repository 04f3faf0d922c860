"""A Relax executable of one call, through which TVM's virtual machine runs the library."""

from collections.abc import Sequence

import tvm
from tvm import relax

from bridge.linker.build import Build
from bridge.runtime.formats.manifest import Manifest, TensorSpec


def wrapper(manifest: Manifest, builds: Sequence[Build], code: tvm.runtime.Module) -> tvm.runtime.Executable:
    """It calls runtime/c/library/tvm_host.c. With fixed shapes, it first allocates the outputs and the arena.

    It imports `code`: TVM packs an executable only if it imports something.
    """
    inputs = [relax.Var(spec.name, _type(spec)) for spec in manifest.inputs]
    builder = relax.BlockBuilder()

    def allocate(shape: Sequence[int], dtype: str) -> relax.Var:
        return builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(list(shape)), dtype, 0))

    with builder.function("main", inputs, pure=False):
        if manifest.has_open_axes or manifest.phases:
            kind = relax.TupleType(list(map(_type, manifest.outputs)))
            results = builder.emit(relax.Call(relax.ExternFunc("bridge_run_shaped"), inputs, ty_args=[kind]))
            outputs = [builder.emit(results[number]) for number in range(len(manifest.outputs))]
        else:
            outputs = [allocate(spec.shape, spec.dtype) for spec in manifest.outputs]
            sizes = [
                build.memory.arena_size for build in builds if not manifest.cuda_arch
            ]  # A card's is the library's.
            arena = allocate([max([1, *sizes])], "uint8")
            arguments = [*inputs, *outputs, arena]
            builder.emit(relax.Call(relax.ExternFunc("bridge_run"), arguments, ty_args=[relax.TupleType([])]))
        returns_tuple = isinstance(builds[0].lowered.mod["main"].ret_ty, relax.TupleType)
        builder.emit_func_output(relax.Tuple(outputs) if returns_tuple else outputs[0])
    passes = [
        relax.transform.LowerAllocTensor(),
        relax.transform.KillAfterLastUse(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.VMShapeLower(),
    ]
    executable = relax.build(builder.get(), builds[0].target, relax_pipeline=tvm.transform.Sequential(passes))
    executable.mod.import_module(code)
    return executable


def _type(spec: TensorSpec) -> relax.TensorType:
    if spec.axes:
        return relax.TensorType(dtype=spec.dtype, ndim=len(spec.shape))
    return relax.TensorType(spec.shape, spec.dtype)
