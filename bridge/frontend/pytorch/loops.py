"""Two primitives of our own, for loops that no op of PyTorch's states. An exported program gets their definitions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.frontend.pytorch.primitives import decomposed
from bridge.relay_ops.cells import CELLS, MOST_GATES, VARIABLES
from bridge.relay_ops.formula import Step
from bridge.relay_ops.qnn.bag import ROW_PARAMETERS

_LIBRARY = torch.library.Library("tvm_qnn_bridge", "FRAGMENT")
_FUNCTIONS = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Max": torch.maximum,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
DEFINITIONS: dict[Any, Callable[..., Tensor]] = {}


def _primitive(name: str, definition: Callable[..., Tensor]) -> Any:
    _LIBRARY.define(torch.library.infer_schema(definition, mutates_args=(), op_name=name))
    _LIBRARY.impl(name, definition, "CompositeExplicitAutograd")
    op = getattr(torch.ops.tvm_qnn_bridge, name).default
    DEFINITIONS[op] = definition
    return op


def _apply(step: Step, values: list[Tensor]) -> Tensor:
    if step.kind in ("number", "fence"):
        return values[0] if values else torch.tensor(float(step.value), dtype=torch.float32)
    return _FUNCTIONS[step.kind](*values)


def next_state(kind: str, from_input: Tensor, from_hidden: Tensor, state: list[Tensor]) -> list[Tensor]:
    """One step of one of PyTorch's cells, which all have one product."""
    (stage,), count = CELLS[kind].stages, CELLS[kind].gates
    parts = [
        part
        for gates in (from_input, from_hidden)
        for part in (*gates.chunk(count, -1), *[gates] * (MOST_GATES - count))
    ]
    state = list(state)
    for name, formula in stage.assignments.items():
        state[VARIABLES.index(name)] = formula.evaluate([*parts, *state], [], _apply)
    return state


def _recurrence(
    gates: Tensor,
    state: Tensor,
    weights: Tensor,
    bias: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    kind: str,
    is_reversed: bool,
    high: int,
) -> Tensor:
    """As `qnn.Recurrence`."""
    is_quantized, states, sequence = not weights.is_floating_point(), list(state.unbind()), []
    if is_quantized:
        weights = decomposed.dequantize_per_channel(
            weights, scale, zero_point.long(), 0, -128, 127, weights.dtype
        )
    for from_input in gates.unbind()[:: -1 if is_reversed else 1]:
        hidden = states[0]
        if is_quantized:
            chosen = decomposed.choose_qparams.tensor(
                hidden, 0, high, torch.finfo(torch.float32).tiny, torch.uint8
            )
            codes = decomposed.quantize_per_tensor.tensor(hidden, *chosen, 0, 255, torch.uint8)
            hidden = decomposed.dequantize_per_tensor.tensor(codes, *chosen, 0, 255, torch.uint8).float()
        states = next_state(kind, from_input, F.linear(hidden, weights, bias), states)
        sequence.append(states[0])
    return torch.stack([*sequence[:: -1 if is_reversed else 1], *states])


def _bag(
    table: Tensor, keys: Tensor, starts: Tensor, lengths: Tensor, gains: Tensor | None, takes_maximum: bool
) -> Tensor:
    """As `qnn.EmbeddingBag`, for bags that follow one another."""
    if table.dtype == torch.uint8:
        codes = decomposed.dequantize_per_tensor(
            F.embedding(keys, table[:, :-ROW_PARAMETERS].contiguous()), 1.0, 0, 0, 255, torch.uint8
        )
        parameters = F.embedding(keys, table[:, -ROW_PARAMETERS:].contiguous().view(torch.float32))
        table, keys = codes * parameters[:, :1] + parameters[:, 1:], torch.arange(len(keys))
    bounds, mode = torch.cat([starts, starts[-1:] + lengths[-1:]]), "max" if takes_maximum else "sum"
    return F.embedding_bag(keys.long(), table, bounds.long(), mode=mode, per_sample_weights=gains)[:-1]


RECURRENCE = _primitive("recurrence", _recurrence)
BAG, BAG_OF_CODES = _primitive("bag", _bag), _primitive("bag_of_codes", _bag)
