"""The PyTorch frontend: torchao, PT2E, eager, FX and TorchScript models, before or after `convert`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import tvm

from bridge import pipeline
from bridge.frontend import IMPORTING
from bridge.frontend.pytorch.arguments import warn_of_writes
from bridge.frontend.pytorch.axes import OpenAxes, asked_axes, exported_axes
from bridge.frontend.pytorch.calibration import calibrate
from bridge.frontend.pytorch.capture import Capture, capture_phases
from bridge.frontend.pytorch.custom_ops import register_op
from bridge.frontend.pytorch.empty_start import starting_empty
from bridge.frontend.pytorch.export import to_exported_program
from bridge.frontend.pytorch.importer import to_relax
from bridge.frontend.pytorch.inputs import Call, example_call
from bridge.frontend.pytorch.loading import as_module, load_model
from bridge.relay_ops.errors import InputError, UnsupportedModelError, reported
from bridge.relay_ops.ir.state import joined, tie_axes

__all__ = [
    "capture_model",
    "export_quantized",
    "from_pytorch_quantized",
    "load_model",
    "register_op",
    "to_relax",
]


def from_pytorch_quantized(
    model: Any,
    example_inputs: Any = None,
    *,
    calibration: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
) -> tvm.IRModule:
    """Import a quantized model as a Relax module of `qnn.*` ops. The model is left as it was.

    Args:
        model: A module (torchao, PT2E, eager, FX or TorchScript), an ExportedProgram, or the path of a saved one.
        example_inputs: A tensor, a tuple, a dict by keyword, `[(name, shape)]` or `[(name, (shape, dtype))]`.
            They give shapes and dtypes; their values change nothing. None in a shape leaves that axis
            open. A traced script or an exported program needs none.
        calibration: Batches of real inputs, each like `example_inputs`. They set the scale of any float value
            that reaches a quantized layer without one. Without them, that scale is chosen on each call.
        dynamic_shapes: The axes whose sizes vary from call to call, as `torch.export` takes them. An input that
            is left out is fixed. With no `example_inputs` either, an exported program's own axes stay open.
    """
    with IMPORTING, reported("import this model"):
        module = as_module(model)
        call = example_call(module, example_inputs)
        if dynamic_shapes is None and call.open_axes:
            opened = call.open_axes.items()
            dynamic_shapes = {name: dict.fromkeys(at, torch.export.Dim.DYNAMIC) for name, at in opened}
        if dynamic_shapes is not None:
            axes = asked_axes(module, call, dynamic_shapes)
        elif example_inputs is None and not isinstance(model, torch.nn.Module):
            axes = exported_axes(module, call)
        else:
            axes = OpenAxes()
    if axes.may_fix and isinstance(calibration, Iterator):
        calibration = list(calibration)  # It may be needed twice.

    def imported(axes: OpenAxes) -> tvm.IRModule:
        return pipeline.import_model(lambda: _to_module(_capture(module, call, calibration, axes)))

    try:
        mod = imported(axes)
    except UnsupportedModelError as error:
        if not axes.examples or set(axes.examples) - set(axes.may_fix):
            raise
        mod = imported(OpenAxes())
        warnings.warn(f"The shapes are fixed at the example's, since with open axes {error}", stacklevel=2)
    return pipeline.settle_axes(mod)


def export_quantized(
    model: Any, example_inputs: Any = None, *, calibration: Iterable[Any] | None = None
) -> torch.export.ExportedProgram:
    """The model in PT2E form, for `torch.export.save`.

    The arguments are those of `from_pytorch_quantized`, but every shape is fixed: there is no `dynamic_shapes`.
    """
    with IMPORTING, reported("export this model"):
        return to_exported_program(capture_model(model, example_inputs, calibration))


def capture_model(
    model: Any, example_inputs: Any = None, calibration: Iterable[Any] | None = None
) -> Capture:
    with IMPORTING:
        module = as_module(model)
        call = example_call(module, example_inputs)
        if call.open_axes:
            raise InputError(f"this needs fixed shapes; give every size of {next(iter(call.open_axes))!r}")
        return _capture(module, call, calibration, OpenAxes(), takes_state=False)[0]


def _to_module(captures: list[Capture]) -> tvm.IRModule:
    if captures[0].state is None:
        return to_relax(captures[0])[0]
    first, *later = captures
    phases = [tie_axes(to_relax(each)[0]) for each in later]
    stages = [each.state.stage for each in later if each.state]
    if set(stages) == {1} and (from_empty := starting_empty(first, later[0], phases[0])) is not None:
        return joined([from_empty, *phases[1:]])
    return joined([to_relax(first)[0], *phases])


def _capture(
    module: torch.nn.Module,
    call: Call,
    calibration: Iterable[Any] | None,
    axes: OpenAxes,
    *,
    takes_state: bool = True,
) -> list[Capture]:
    with IMPORTING:
        try:
            captures = capture_phases(module, call, axes, takes_state=takes_state)
        except InputError as error:
            if not axes.examples:
                raise
            capture_phases(module, call, OpenAxes())  # If this fails too, the example is at fault.
            raise UnsupportedModelError(f"{error}. It runs with fixed sizes; give them") from error
        warn_of_writes(call, captures[0].overwritten)
        for captured in captures if calibration is not None else ():
            calibrate(module, captured, calibration)
    return captures
