"""Run a source model in its own runtime, with that runtime's best usual settings, to time it beside ours."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bridge.relay_ops.errors import InputError
from bridge.runtime.arrays import plain_torch, to_numpy, to_torch
from bridge.targets import host


def choose_working_engine() -> None:
    """PyTorch's wheels for Arm start with x86's engine for quantized layers, which cannot even make one there."""
    import torch

    if host.architecture() == "aarch64" and torch.backends.quantized.engine in ("x86", "fbgemm"):
        torch.backends.quantized.engine = "qnnpack"


def pytorch_call(model: Any, inputs: Sequence[Any], threads: int) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(threads)

    def call() -> Any:
        with torch.no_grad():
            return model(*inputs)

    return call


def frozen(model: Any, inputs: Sequence[Any]) -> Any:
    """The model traced and frozen, where this PyTorch still has TorchScript."""
    import torch

    if not hasattr(torch.jit, "trace") or not hasattr(torch.jit, "freeze"):
        return model
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if not isinstance(model, torch.jit.ScriptModule):
            model = torch.jit.trace(model, tuple(inputs), check_trace=False)
        return torch.jit.freeze(model.eval()) if hasattr(model, "training") else model


def saved_pytorch_call(
    model: Any, arrays: Sequence[Any], threads: int
) -> tuple[Callable[[], Any], list[Any]]:
    """A call of a ScriptModule or an ExportedProgram on flat NumPy inputs, and its flat NumPy outputs."""
    import torch
    from torch.utils import _pytree as pytree

    inputs = [to_torch(array.copy()) for array in arrays]
    if isinstance(model, torch.export.ExportedProgram):
        inputs, named = pytree.tree_unflatten(inputs, model.call_spec.in_spec)
        model = functools.partial(model.module(), **named)
    else:
        model = frozen(model, inputs)
    call = pytorch_call(model, inputs, threads)
    outputs = [leaf for leaf in pytree.tree_leaves(call()) if isinstance(leaf, torch.Tensor)]
    return call, [to_numpy(plain_torch(output)) for output in outputs]


def onnxruntime_call(
    path: str | os.PathLike[str], feed: Mapping[str, Any], threads: int
) -> Callable[[], Any]:
    try:
        import onnxruntime
    except ImportError:
        raise InputError(
            "Running an ONNX model as it is needs ONNX Runtime: pip install onnxruntime"
        ) from None

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)
