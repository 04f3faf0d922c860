"""Compile quantized PyTorch and ONNX models to integer kernels with Apache TVM.

Each function is imported on first use, so that running an artifact needs neither torch nor onnx.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bridge.relay_ops.errors import ArtifactError, BridgeError, InputError, TargetError, UnsupportedModelError

if TYPE_CHECKING:
    from bridge.comparison import compare
    from bridge.compiler import compile
    from bridge.frontend.onnx import from_onnx_quantized
    from bridge.frontend.pytorch import export_quantized, from_pytorch_quantized, register_op
    from bridge.pipeline.stage import trace_stages
    from bridge.relay import to_relay
    from bridge.runtime.model import CompiledModel, load
    from bridge.tuning.session import tune

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "BridgeError",
    "CompiledModel",
    "InputError",
    "TargetError",
    "UnsupportedModelError",
    "compare",
    "compile",
    "export_quantized",
    "from_onnx_quantized",
    "from_pytorch_quantized",
    "load",
    "register_op",
    "to_relay",
    "trace_stages",
    "tune",
]

_HOMES = {
    "CompiledModel": "bridge.runtime.model",
    "compare": "bridge.comparison",
    "compile": "bridge.compiler",
    "export_quantized": "bridge.frontend.pytorch",
    "from_onnx_quantized": "bridge.frontend.onnx",
    "from_pytorch_quantized": "bridge.frontend.pytorch",
    "load": "bridge.runtime.model",
    "register_op": "bridge.frontend.pytorch",
    "to_relay": "bridge.relay",
    "trace_stages": "bridge.pipeline.stage",
    "tune": "bridge.tuning.session",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    if not _HOMES[name].startswith("bridge.runtime"):
        importlib.import_module("bridge.runtime.library").require_compiler()
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
