"""The PyTorch frontend: eager, FX, TorchScript and PT2E models, before or after `convert`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import tvm

from bridge import pipeline
from bridge.frontend import IMPORTING
from bridge.frontend.pytorch.arguments import warn_of_writes
from bridge.frontend.pytorch.calibration import calibrate
from bridge.frontend.pytorch.capture import Capture, capture
from bridge.frontend.pytorch.custom_ops import register_op
from bridge.frontend.pytorch.export import to_exported_program
from bridge.frontend.pytorch.importer import to_relax
from bridge.frontend.pytorch.inputs import example_call
from bridge.frontend.pytorch.loading import as_module, load_model
from bridge.relay_ops.errors import reported

__all__ = [
    "capture_model",
    "export_quantized",
    "from_pytorch_quantized",
    "load_model",
    "register_op",
    "to_relax",
]


def from_pytorch_quantized(
    model: Any, example_inputs: Any = None, *, calibration: Iterable[Any] | None = None
) -> tvm.IRModule:
    """Import a quantized model as a Relax module of `qnn.*` ops. The model is left as it was.

    Args:
        model: A module (eager, FX, TorchScript or PT2E), an ExportedProgram, or the path of a saved one.
        example_inputs: A tensor, a tuple, a dict by keyword, `[(name, shape)]` or `[(name, (shape, dtype))]`.
            They fix shapes and dtypes; their values change nothing. A traced script or an exported program
            needs none.
        calibration: Batches of real inputs, each like `example_inputs`. They set the scale of any float value
            that reaches a quantized layer without one. Without them, that scale is chosen on each call.
    """
    return pipeline.import_model(lambda: to_relax(capture_model(model, example_inputs, calibration))[0])


def export_quantized(
    model: Any, example_inputs: Any = None, *, calibration: Iterable[Any] | None = None
) -> torch.export.ExportedProgram:
    """The model in PT2E form, for `torch.export.save`. Takes what `from_pytorch_quantized` takes."""
    with IMPORTING, reported("export this model"):
        return to_exported_program(capture_model(model, example_inputs, calibration))


def capture_model(
    model: Any, example_inputs: Any = None, calibration: Iterable[Any] | None = None
) -> Capture:
    with IMPORTING:
        module = as_module(model)
        captured = capture(module, example_call(module, example_inputs))
        warn_of_writes(captured.call, captured.overwritten)
        if calibration is not None:
            calibrate(module, captured, calibration)
    return captured
