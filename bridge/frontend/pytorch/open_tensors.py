"""The handle for a value whose shape is open. It has symbolic sizes, and no memory.

A view keeps its base and the op that made it, so it sees writes to the base, and a write to it can be undone into
the base. A strided twin at the example's sizes tells whether PyTorch would make a view or a copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from bridge.frontend.pytorch.values import QUANTIZED_DTYPES, Value
from bridge.relay_ops.errors import UnsupportedModelError


class OpenTensor(torch.Tensor):
    """To PyTorch's C++, a quantized one is float, as its value is."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    value: Value
    twin: torch.Tensor
    has_codes: bool
    base: torch.Tensor | None
    step: tuple[Any, ...]
    """The primitive that makes it from its base, and the primitive's other arguments."""
    read_from: int
    """The number of the base's value that `value` was made from."""

    @staticmethod
    def of(
        value: Value, shape: Sequence[Any], twin: torch.Tensor, has_codes: bool, dtype: torch.dtype
    ) -> OpenTensor:
        """`dtype` is the value's, or a 16-bit one that stands for float32."""
        tensor = torch.Tensor._make_wrapper_subclass(OpenTensor, shape, dtype=dtype, device="cpu")
        tensor.value, tensor.twin, tensor.has_codes, tensor.base = value, twin, has_codes, None
        return tensor

    @property
    def is_quantized(self) -> bool:
        return self.has_codes

    @property
    def dtype(self) -> torch.dtype:
        codes = self.value.quantization
        return QUANTIZED_DTYPES[codes.dtype] if self.has_codes and codes else super().dtype

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedModelError("it cannot take a tensor with open axes; give them fixed sizes")


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a write to it changes."""
    while isinstance(tensor, OpenTensor) and tensor.base is not None:
        tensor = tensor.base
    return tensor


def twin_of(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, OpenTensor):
        return tensor.twin
    return torch.empty_strided(tensor.shape, tensor.stride(), device="meta")


SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
