"""Replace the dynamic quantization that stands in for missing scales, with scales from the user's batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from bridge.frontend.pytorch.capture import Capture, capture
from bridge.frontend.pytorch.inputs import Call, call_of_values
from bridge.frontend.pytorch.rules.quantization import to_float
from bridge.frontend.pytorch.values import quantization_for_range
from bridge.relay_ops.errors import InputError

_Types = tuple[tuple[torch.dtype, torch.Size], ...]


class _Ranges(fx.Interpreter):
    """After a run, `found` has the finite range, widened to hold 0, of each value without a scale."""

    def __init__(self, captured: Capture) -> None:
        super().__init__(captured.module)
        self.found = {missing.quantize: (0.0, 0.0) for missing in captured.missing_scales}

    def run_node(self, node: fx.Node) -> Any:
        if node in self.found:
            values = self.env[node.args[0]].nan_to_num(0, 0, 0)
            least, most = self.found[node]
            self.found[node] = min(least, float(values.min())), max(most, float(values.max()))
        return super().run_node(node)


def calibrate(model: nn.Module, captured: Capture, batches: Any) -> None:
    if not isinstance(batches, Iterable):
        raise InputError("calibration must be a list of batches, each like example_inputs")
    if not captured.missing_scales:
        return
    if captured.state is not None:
        raise InputError(
            "a model that keeps state takes no calibration; leave it out, or quantize those values"
        )
    by_types: dict[_Types, _Ranges] = {}
    for batch in [batches] if isinstance(batches, torch.Tensor | np.ndarray | Mapping) else batches:
        call = _like(captured.call, batch)
        if _types(call) not in by_types:  # A graph takes one set of shapes.
            same = _types(call) == _types(captured.call) and not captured.axes.examples
            by_types[_types(call)] = _Ranges(captured if same else capture(model, call))
        by_types[_types(call)].run(*(to_float(tensor).detach() for tensor in call.inputs.values()))
    if not by_types:
        raise InputError("calibration holds no batch; give some, or leave it out")
    if any(len(run.found) != len(captured.missing_scales) for run in by_types.values()):
        raise InputError("the model runs other layers on a calibration batch; give it the example's shape")
    found = (run.found.values() for run in by_types.values())
    for missing, *ranges in zip(captured.missing_scales, *found, strict=True):
        fixed = quantization_for_range(min(least for least, _ in ranges), max(most for _, most in ranges))
        for node in (missing.quantize, missing.dequantize):
            node.target = node.target.overloadpacket.default
            node.args = (node.args[0], float(fixed.scale), int(fixed.zero_point), *node.args[3:])
    captured.module.graph.eliminate_dead_code()
    captured.module.recompile()


def _types(call: Call) -> _Types:
    return tuple((tensor.dtype, tensor.shape) for tensor in call.inputs.values())


def _like(example: Call, batch: Any) -> Call:
    """The example call, with its tensors replaced by the batch's."""
    given = call_of_values(list(example.arguments), batch).inputs
    if given.keys() != example.inputs.keys():
        raise InputError(
            f"a calibration batch has inputs {list(given)}, and the model takes {list(example.inputs)}"
        )
    return Call(example.on([given[name] for name in example.inputs]), example.keywords)
