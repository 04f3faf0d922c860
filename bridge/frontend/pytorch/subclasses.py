"""Tensors that wrap others and say themselves what each op does, as torchao's quantized weights do.

Their own code is recorded, so any that computes (code - zero) * scale is supported. This refuses the rest, whose
weights would grow to float32 unnoticed.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bridge.frontend.pytorch.schemas import find_each
from bridge.frontend.pytorch.values import dtype_name
from bridge.relay_ops.errors import UnsupportedModelError

_REMEDY = "quantize to integers, as Int8DynamicActivationInt8WeightConfig and IntxWeightOnlyConfig do"


def is_wrapper(tensor: Tensor) -> bool:
    return tensor.__torch_dispatch__ is not Tensor.__torch_dispatch__


class _Owner(NamedTuple):
    kind: str
    size: int


class PackedCodes:
    """Follows the codes inside wrappers through the ops on constants."""

    def __init__(self) -> None:
        self._owners: WeakKeyDictionary[torch.UntypedStorage, _Owner] = WeakKeyDictionary()

    def admit(self, name: str, arguments: Any) -> None:
        """Note the wrappers among an op's arguments. Floats of 8 bits or fewer are refused at once."""
        if "float8" in name:
            raise _small_float("float8")
        with torch._C.DisableTorchFunction():
            for found in find_each((Tensor, torch.dtype), arguments):
                if isinstance(found, torch.dtype) or not is_wrapper(found):
                    _require_wide(getattr(found, "dtype", found))
                    continue
                for part in parts_of(found):
                    _require_wide(part.dtype)
                    if part.layout == torch.strided and not part.is_floating_point():
                        self._owners[part.untyped_storage()] = _Owner(type(found).__name__, found.numel())

    def follow(self, operands: Iterable[Tensor], results: Any) -> None:
        if self._owners and (owner := next(filter(None, map(self._owner, operands)), None)):
            for result in find_each(Tensor, results):
                if result.layout == torch.strided:
                    self._owners[result.untyped_storage()] = owner

    def objection(self, constant: Tensor) -> str | None:
        """Why it cannot be in the graph, if it is a wrapper's whole weights as floats."""
        owner = self._owner(constant)
        if owner is None or not constant.is_floating_point() or constant.numel() < owner.size:
            return None
        if sum(extent > 1 for extent in constant.shape) < 2:  # It may as well be the sum of each row.
            return None
        return f"{owner.kind} is not supported, since its weights are not integers times a scale; {_REMEDY}"

    def _owner(self, tensor: Tensor) -> _Owner | None:
        return self._owners.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def parts_of(wrapper: Tensor) -> Iterator[Tensor]:
    for part in vars(wrapper).values():
        if isinstance(part, Tensor):
            yield from parts_of(part) if is_wrapper(part) else [part]


def _require_wide(dtype: torch.dtype) -> None:
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise _small_float(dtype_name(dtype))


def _small_float(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is not supported, nor is any other float8, MX or NVFP4 type; {_REMEDY}"
    )
