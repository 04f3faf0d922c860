"""Replace the dynamic quantization that stands in for missing scales, with scales from the user's batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from bridge.frontend.pytorch.capture import Capture
from bridge.frontend.pytorch.inputs import call_of_values
from bridge.frontend.pytorch.values import quantization_for_range
from relay_ops.errors import InputError


class _Ranges(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.found = {node: (0.0, 0.0) for node in module.graph.nodes if node.meta.get("missing_scale")}

    def run_node(self, node: fx.Node) -> Any:
        if node in self.found:
            values = self.env[node.args[0]].nan_to_num(0, 0, 0)
            least, most = self.found[node]
            self.found[node] = min(least, float(values.min())), max(most, float(values.max()))
        return super().run_node(node)


def calibrate(captured: Capture, batches: Iterable[Any]) -> None:
    if isinstance(batches, torch.Tensor | Mapping) or not isinstance(batches, Iterable):
        raise InputError(
            "calibration is a list of batches, each like example_inputs; put a lone batch in a list"
        )
    ranges = _Ranges(captured.module)
    if not ranges.found:
        return
    count = 0
    for count, batch in enumerate(batches, 1):
        ranges.run(*_inputs_of(batch, captured, count))
    if not count:
        raise InputError("calibration holds no batch; give some, or leave it out")
    for choice, (least, most) in ranges.found.items():
        fixed = quantization_for_range(least, most)
        for node in list(next(iter(choice.users)).users):
            node.target = node.target.overloadpacket.default
            node.args = (node.args[0], float(fixed.scale), int(fixed.zero_point), *node.args[3:])
    captured.module.graph.eliminate_dead_code()
    captured.module.recompile()


def _inputs_of(batch: Any, captured: Capture, number: int) -> list[torch.Tensor]:
    given, wanted = call_of_values(list(captured.call.arguments), batch).inputs, captured.call.inputs

    def types(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        return {name: f"{each.dtype} {list(each.shape)}" for name, each in tensors.items()}

    if types(given) != types(wanted):
        raise InputError(
            f"calibration batch {number} has {types(given)}, and the model takes {types(wanted)}"
        )
    return [given[name].dequantize() if given[name].is_quantized else given[name].detach() for name in wanted]
