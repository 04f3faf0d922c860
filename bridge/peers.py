"""Run a source model in its own runtime, with that runtime's best usual settings, to time it beside ours."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relay_ops.errors import InputError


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
