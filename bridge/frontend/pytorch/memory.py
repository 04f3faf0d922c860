"""Which value each of the model's tensors holds, through views and in-place writes.

A tensor is known by its storage and its place in it. So every alias of a tensor, however it was made,
finds the same value, and sees a write made through any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

from bridge.frontend.pytorch.values import Value
from relay_ops.errors import UnsupportedModelError

aten = torch.ops.aten


class Place(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Place:
        return Place(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def within(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.as_strided(self.shape, self.strides, self.offset)


class Emit(Protocol):
    def __call__(self, op: torch._ops.OpOverload, *args: object) -> Value: ...


class Memory:
    """For each live storage, the values known at its places. The first place covers all of it."""

    def __init__(self, emit: Emit, constant: Callable[[torch.Tensor], Value]) -> None:
        self._emit, self._constant = emit, constant
        self._traced: WeakKeyDictionary[torch.UntypedStorage, dict[Place, Value]] = WeakKeyDictionary()
        self._constants: WeakKeyDictionary[torch.UntypedStorage, dict[Place, Value]] = WeakKeyDictionary()

    def is_traced(self, tensor: torch.Tensor) -> bool:
        """If not, the tensor is a constant and holds its own elements."""
        has_storage = tensor.layout == torch.strided and tensor.numel() > 0
        return has_storage and tensor.untyped_storage() in self._traced

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        """Give a new tensor, or a new view of a traced one, its value."""
        self._traced.setdefault(tensor.untyped_storage(), {}).setdefault(Place.of(tensor), value)

    def read(self, tensor: torch.Tensor) -> Value:
        traced, place = self.is_traced(tensor), Place.of(tensor)
        known = (self._traced if traced else self._constants).setdefault(tensor.untyped_storage(), {})
        if place not in known:
            if traced:
                whole, positions = self._contents(tensor)
                known[place] = self._gather(whole, place.within(positions))
            else:
                known[place] = self._constant(tensor)
        return known[place]

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        place, storage = Place.of(tensor), tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        if tensor.numel() == size:
            self._traced[storage] = {place: value}
            return
        whole, positions = self._contents(tensor)
        place.within(positions).copy_(torch.arange(size, size + tensor.numel()).view(place.shape))
        both = self._emit(aten.cat.default, [self._flat(whole), self._flat(value)], 0)
        self._traced[storage] = {
            Place((size,), (1,), 0, place.dtype): self._gather(both, positions),
            place: value,
        }

    def forget_constant(self, tensor: torch.Tensor) -> None:
        """Call when a constant's elements change."""
        self._constants.pop(tensor.untyped_storage(), None)

    def _contents(self, tensor: torch.Tensor) -> tuple[Value, torch.Tensor]:
        """A value of the whole storage, and where each element of the storage lies in it."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if not self.is_traced(tensor):
            return self._constant(tensor.as_strided((size,), (1,), 0)), torch.arange(size)
        place, value = next(iter(self._traced[tensor.untyped_storage()].items()))
        if place.dtype != tensor.dtype:
            raise UnsupportedModelError(
                f"the model shares one storage between {place.dtype} and {tensor.dtype}"
            )
        positions = torch.empty(size, dtype=torch.int64)
        place.within(positions).copy_(torch.arange(math.prod(place.shape)).view(place.shape))
        return value, positions

    def _flat(self, value: Value) -> Value:
        return self._emit(aten.reshape.default, value, [value.example.numel()])

    def _gather(self, source: Value, positions: torch.Tensor) -> Value:
        if not torch.equal(positions.flatten(), torch.arange(source.example.numel())):
            indices = self._constant(positions.flatten())
            source = self._emit(aten.index_select.default, self._flat(source), 0, indices)
        return self._emit(aten.reshape.default, source, list(positions.shape))
