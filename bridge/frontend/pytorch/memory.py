"""Which value each of the model's tensors holds, through views and in-place writes.

A tensor is identified by its storage and its region in it. So every alias of a tensor, however it was made,
finds the same value, and sees a write made through any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from bridge.frontend.pytorch.assembly import Emit, assembled
from bridge.frontend.pytorch.open_tensors import OpenTensor
from bridge.frontend.pytorch.values import Value, same_bits, widened
from bridge.relay_ops.errors import UnsupportedModelError

aten = torch.ops.aten


class Region(NamedTuple):
    """The elements of a storage that a tensor views."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Region:
        return Region(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def within(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.as_strided(self.shape, self.strides, self.offset)


class _Contents:
    """The values written to a storage, in order. The first covers the whole storage."""

    def __init__(self, region: Region, value: Value) -> None:
        self.first, self.pieces, self.ends = region, [value], [region.size]
        self.known = {region: value}
        self._positions: torch.Tensor | None = None

    @property
    def positions(self) -> torch.Tensor:
        """For each element of the storage, its index in the concatenation of the flattened pieces."""
        if self._positions is None:
            self._positions = torch.empty(self.first.size, dtype=torch.int64)
            self.first.within(self._positions).copy_(torch.arange(self.first.size).view(self.first.shape))
        return self._positions

    def overwrite(self, region: Region, value: Value) -> None:
        start = self.ends[-1]
        region.within(self.positions).copy_(torch.arange(start, start + region.size).view(region.shape))
        self.pieces.append(value)
        self.ends.append(start + region.size)
        self.known = {region: value}


class Memory:
    def __init__(self, emit: Emit, constant: Callable[[torch.Tensor], Value]) -> None:
        self._emit, self._constant = emit, constant
        self._traced: WeakKeyDictionary[torch.UntypedStorage, _Contents] = WeakKeyDictionary()
        self._constants: WeakKeyDictionary[torch.UntypedStorage, dict[Region, Value]] = WeakKeyDictionary()
        self._open: WeakValueDictionary[int, OpenTensor] = WeakValueDictionary()
        """Those that are no views."""

    def bind_open(self, tensor: OpenTensor) -> OpenTensor:
        self._open[id(tensor)] = tensor
        return tensor

    def is_traced(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is a handle for a graph value. Otherwise it is a constant with real elements."""
        if isinstance(tensor, OpenTensor):
            return True
        has_storage = tensor.layout == torch.strided and tensor.numel() > 0
        return has_storage and tensor.untyped_storage() in self._traced

    def is_scattered(self, tensor: torch.Tensor) -> bool:
        """Whether reading it would have to gather its elements from several writes."""
        contents = self._traced.get(tensor.untyped_storage())
        return contents is not None and len(contents.pieces) > 1 and Region.of(tensor) not in contents.known

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        """Give a new tensor, or a new view of a traced one, its value."""
        storage, region = tensor.untyped_storage(), Region.of(tensor)
        if storage in self._traced:
            self._traced[storage].known.setdefault(region, value)
        else:
            self._traced[storage] = _Contents(region, value)

    def read(self, tensor: torch.Tensor) -> Value:
        if isinstance(tensor, OpenTensor):
            if tensor.base is not None and (base := self.read(tensor.base)).number != tensor.read_from:
                tensor.value = self._emit(tensor.step[0], base, *tensor.step[1:]) if tensor.step else base
                tensor.read_from = base.number
            return tensor.value
        region = Region.of(tensor)
        if self.is_traced(tensor):
            contents = self._contents(tensor)
            if region not in contents.known:
                contents.known[region] = self._gather(contents, region.within(contents.positions))
            return contents.known[region]
        known = self._constants.setdefault(tensor.untyped_storage(), {})
        # Compare the bits, because a write through NumPy does not reach the dispatcher.
        if region not in known or not (
            tensor.is_quantized or same_bits(widened(tensor), known[region].example)
        ):
            known[region] = self._constant(tensor)
        # A copy, so that the dequantized elements are not kept for as long as the tensor is.
        return replace(known[region]) if tensor.is_quantized else known[region]

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        if isinstance(tensor, OpenTensor):
            assert tensor.base is None, "a write to an open view is made to its base"
            tensor.value = value
            return
        region, storage = Region.of(tensor), tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        if tensor.numel() == size:
            self._traced[storage] = _Contents(region, value)
            return
        if not self.is_traced(tensor):
            whole = tensor.as_strided((size,), (1,), 0)
            self.bind(whole, self._constant(whole))
        self._contents(tensor).overwrite(region, value)

    def forget(self, tensor: torch.Tensor) -> None:
        """Call when a constant's elements change."""
        self._constants.pop(tensor.untyped_storage(), None)

    def release(self, tensor: torch.Tensor) -> None:
        """Make it a constant again, after its elements were put back."""
        self._traced.pop(tensor.untyped_storage(), None)

    def replace_all(self, change: Callable[[Value], Value]) -> None:
        """Change what has been written to every storage that is still alive."""
        for tensor in list(self._open.values()):
            tensor.value = change(tensor.value)
        for contents in list(self._traced.values()):
            contents.pieces = list(map(change, contents.pieces))
            contents.known = {contents.first: contents.pieces[0]} if len(contents.pieces) == 1 else {}

    def forget_constants(self) -> None:
        self._constants.clear()

    def clear(self) -> None:
        self._traced.clear()
        self._constants.clear()

    def _contents(self, tensor: torch.Tensor) -> _Contents:
        contents = self._traced[tensor.untyped_storage()]
        if contents.first.dtype != tensor.dtype:
            raise UnsupportedModelError(
                f"the model shares one storage between {contents.first.dtype} and {tensor.dtype}"
            )
        return contents

    def _gather(self, contents: _Contents, positions: torch.Tensor) -> Value:
        """Read only the pieces that these positions fall in, so that overwritten values stay dead."""
        if assembly := assembled(positions, contents.ends):
            return assembly(self._emit, contents.pieces)
        wanted, ends = positions.flatten(), torch.tensor(contents.ends)
        used, among_used = torch.bucketize(wanted, ends, right=True).unique(return_inverse=True)
        pieces = [contents.pieces[index] for index in used.tolist()]
        sizes = torch.tensor([piece.size for piece in pieces])
        wanted = wanted - (ends[used] - sizes.cumsum(0))[among_used]
        flat = [self._emit(aten.reshape.default, piece, [piece.size]) for piece in pieces]
        source = flat[0] if len(flat) == 1 else self._emit(aten.cat.default, flat, 0)
        if not torch.equal(wanted, torch.arange(source.size)):
            source = self._emit(aten.index_select.default, source, 0, self._constant(wanted))
        return self._emit(aten.reshape.default, source, list(positions.shape))
