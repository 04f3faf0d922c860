"""Have the host's part of each kernel tell its launches to runtime/c/library/cuda/recording.c, and not to TVM."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.targets.kernel.code import Expr, index

_GEOMETRY = {
    "blockIdx.x": 1,
    "threadIdx.x": 1,
    "threadIdx.y": 1,
    "threadIdx.z": 1,
    "tirx.use_dyn_shared_memory": 0,
}
"""With their defaults. A grid has one axis, as the others hold only 65,535 blocks."""


def record_launches(host: tvm.IRModule, module: int, kernels: Sequence[str]) -> tvm.IRModule:
    """`kernels` are those of the device's module with this number."""

    def recorded(statement: tirx.Evaluate) -> tirx.Stmt:
        call = statement.value
        name = getattr(getattr(call, "op", None), "name", "")
        if name == "tirx.tvm_call_packed":
            if call.args[0].value == "__tvm_set_device":
                return tirx.Evaluate(0)
            raise UnsupportedModelError(
                f"an op calls {call.args[0].value} in TVM's runtime, which an artifact does without; compute it "
                "outside the model"
            )
        if name != "tirx.call_ffi_kernel":
            return statement
        tags = list(map(str, call.attrs.launch_params))
        kernel, *arguments = call.args[: -len(tags)]
        geometry = _GEOMETRY | dict(zip(tags, call.args[-len(tags) :], strict=True))
        if len(geometry) > len(_GEOMETRY):
            raise UnsupportedModelError(f"TVM's kernel {kernel.value} has a grid that can overflow")
        numbers = [module, kernels.index(kernel.value), *geometry.values(), len(arguments)]
        calls = [_call("bridge_launch", *(index(each).astype("int64") for each in numbers))]
        body = tirx.SeqStmt([*calls, *map(_passed, arguments)])
        return tirx.IfThenElse(index(geometry["blockIdx.x"]).astype("int64") > 0, body, None)

    return tirx.transform.Apply(lambda each: tvm_ffi.structural_map(each, (tirx.Evaluate, recorded)))(host)


def _call(name: str, *arguments: Expr) -> tirx.Stmt:
    return tirx.Evaluate(tirx.call_extern("int32", name, *arguments))


def _passed(argument: Expr) -> tirx.Stmt:
    if isinstance(argument.ty, tvm.ir.PointerType):
        return _call("bridge_pass_pointer", argument)
    if (dtype := str(argument.ty)).startswith("float"):
        argument = tirx.reinterpret(f"uint{8 * size_of(dtype)}", argument)
    return _call("bridge_pass_number", argument.astype("int64"))
