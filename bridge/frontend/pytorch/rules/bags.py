"""Embedding bags, of floats or of bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.frontend.pytorch.loops import BAG, BAG_OF_CODES
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import record, rule, unavailable
from bridge.frontend.pytorch.tape import unrecorded
from bridge.frontend.pytorch.unpacking import quantized, unpack

_SUM, _MEAN, _MAX = range(3)


def _bounds(keys: Tensor, offsets: Tensor, has_last_offset: bool) -> tuple[Tensor, Tensor]:
    """Where each bag starts, and its length."""
    ends = offsets[1:] if has_last_offset else torch.cat([offsets[1:], offsets.new_full([1], keys.shape[0])])
    starts = offsets[:-1] if has_last_offset else offsets
    return starts, ends - starts


@rule("_embedding_bag _embedding_bag_forward_only")
def _float_bag(table: Tensor, keys: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, ...]:
    _scales_gradients, mode, _is_sparse, gains, has_last_offset, padding = options
    if table.dtype != torch.float32:
        raise DeclinedError(f"{table.dtype} is not supported; use float32")
    starts, lengths = _bounds(keys, offsets, has_last_offset)
    counts = lengths.unsqueeze(1)
    if padding >= 0:
        if mode == _MAX:
            raise DeclinedError('padding_idx is not supported with mode="max"')
        is_counted = (keys != padding).float()
        gains = is_counted if gains is None else gains * is_counted
        counts = record(
            BAG, is_counted.unsqueeze(1), torch.arange(keys.shape[0]), starts, lengths, None, False
        )
    result = record(BAG, table, keys, starts, lengths, gains, mode == _MAX)
    others = (
        unavailable((1,), "what an embedding bag keeps for its gradient is not supported") for _ in range(3)
    )
    return result / counts.clamp(min=1) if mode == _MEAN else result, *others


@unrecorded
def _rows_with_parameters(packed: Any) -> Tensor:
    table = unpack(packed).weight
    scales, zeros = table.q_per_channel_scales().float(), table.q_per_channel_zero_points().float()
    return torch.cat([table.int_repr(), torch.stack([scales, -zeros * scales], 1).view(torch.uint8)], 1)


@rule("embedding_bag_byte", quantized, on_quantized=True)
def _byte_bag(packed: Any, keys: Tensor, offsets: Tensor | None, *options: Any) -> Tensor:
    """PyTorch's kernel sums, whatever the mode. With a matrix of keys and a last offset, it drops the last bag."""
    *_, gains, _mapping, has_last_offset = options
    if offsets is None:
        offsets, keys = torch.arange(keys.shape[0]) * keys.shape[1], keys.flatten()
    bounds, gains = _bounds(keys, offsets, has_last_offset), None if gains is None else gains.flatten()
    return record(BAG_OF_CODES, _rows_with_parameters(packed), keys, *bounds, gains, False)
