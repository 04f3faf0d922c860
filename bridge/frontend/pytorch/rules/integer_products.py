"""The products that take codes themselves, and that torchao's layers call."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.frontend.pytorch.primitives import aten
from bridge.frontend.pytorch.refusals import DeclinedError
from bridge.frontend.pytorch.rules.registry import record, rule, varies
from bridge.frontend.pytorch.rules.weights import Weights, dequantized
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded

_SLAB = 64
"""PyTorch packs 4-bit weights in runs of rows, whose length depends on the CPU and divides this."""


@rule("_int_mm")
def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    if not varies(b):  # Weights are kept with a row for each output, which is how a Linear holds them.
        b = ACTIVE.get().handle(ACTIVE.get().value(b.t())).t()
    return record(aten._int_mm.default, a, b)


rule("_weight_int8pack_mm")(lambda x, codes, scales: F.linear(x, codes.float()) * scales)


@rule("_weight_int4pack_mm_for_cpu")
def _four_bit_product(x: Tensor, packed: Tensor, size: int, scales_and_offsets: Tensor) -> Tensor:
    if varies(packed, scales_and_offsets):
        raise DeclinedError("its packed weights depend on an input; make them buffers of the model")
    return F.linear(x, _four_bit_weights(packed, size, scales_and_offsets))


@unrecorded
def _four_bit_weights(packed: Tensor, size: int, scales_and_offsets: Tensor) -> Tensor:
    """Each is (code - 8) * scale + offset."""
    tape = ACTIVE.get()
    key = "int4", tape.value(packed).number
    if key not in tape.unpacked:
        tape.unpacked[key] = _unpack(tape.example(packed))
        tape.owned.add(tape.unpacked[key].untyped_storage())
    codes = tape.unpacked[key].unflatten(1, (-1, size))
    scale, offset = tape.example(scales_and_offsets).permute(2, 1, 0).unsqueeze(-1)
    if (is_flat := scale == 0).any():  # No zero point can stand for such a group's offset.
        codes, scale, offset = (
            codes.where(~is_flat, 9),
            scale.where(~is_flat, offset),
            offset.where(~is_flat, 0),
        )
    real = dequantized(Weights(codes, scale, 8 - offset / scale), torch.float32, codes.flatten(1).shape)
    if real is NotImplemented:
        raise DeclinedError("a scale or an offset of its weights is not finite; quantize the model again")
    return real


def _unpack(packed: Tensor) -> Tensor:
    whole, slabs = len(packed) // _SLAB * _SLAB, []
    for part, rows in ((packed[:whole], _SLAB), (packed[whole:], len(packed) - whole)):
        if len(part):
            nibbles = _nibbles(part).view(len(part) // rows, -1)
            slabs.append(nibbles.index_select(1, _positions(rows, 2 * packed.shape[1])).view(len(part), -1))
    codes = torch.cat(slabs)
    if not torch.equal(_pack(codes), packed):
        raise DeclinedError("this PyTorch packs 4-bit weights in an unknown order; use IntxWeightOnlyConfig")
    return codes


@functools.lru_cache(8)
def _positions(rows: int, depth: int) -> Tensor:
    """Which nibble each code becomes. Packing the hexadecimal digits of the codes' own numbers shows that."""
    numbers = torch.arange(rows * depth).view(rows, depth)
    shifts = range(0, (rows * depth).bit_length(), 4)
    return torch.stack([_nibbles(_pack(numbers >> n & 15)).long() << n for n in shifts]).sum(0).argsort()


def _pack(codes: Tensor) -> Tensor:
    return aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten()
