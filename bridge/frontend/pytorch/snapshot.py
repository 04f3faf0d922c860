"""Snapshots of everything reachable from a model and its arguments, to find and undo a call's changes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from bridge.frontend.pytorch.holders import ATOMS, Entries, Holder, holders_of
from bridge.frontend.pytorch.subclasses import is_wrapper
from bridge.frontend.pytorch.values import same_memory

_COPIED_AT_ONCE = 2**20
"""Bytes. A larger storage is copied only when `keep` is told that it will be written."""
_TABLES = ("._modules", "._buffers", "._parameters")

Path = tuple[tuple[int, Hashable], ...]


class _Held(NamedTuple):
    owner: Location | None
    holder: Holder
    entries: Entries
    number: int = 0
    """The holder's position among those of its owner."""

    @property
    def depth(self) -> int:
        return len(self.owner._from_root) if self.owner else 0


class Location(NamedTuple):
    """Where a value lives."""

    held: _Held
    key: Any

    @property
    def _from_root(self) -> list[Location]:
        steps = [self]
        while steps[-1].held.owner is not None:
            steps.append(steps[-1].held.owner)
        return steps[::-1]

    @property
    def path(self) -> Path:
        """Identifies the location across snapshots. Its name cannot: two closures may use the same one."""
        return tuple((held.number, key) for held, key in self._from_root)

    @property
    def name(self) -> str:
        """The location as the model's code would spell it, for messages."""
        name = ""
        for held, key in self._from_root:
            if name.endswith(_TABLES):
                name = f"{name.rpartition('.')[0]}.{key}"
            else:
                name = held.holder.access.spelling.format(owner=name, key=key, target=held.holder.target)
        return name

    @property
    def value(self) -> Any:
        return self.held.entries[self.key]

    def assign(self, value: Any) -> None:
        """Replace the value. If its container is immutable, replace the nearest container that can be."""
        held, key = self
        while held.holder.access.write is None and held.owner is not None:
            held, key = held.owner
        held.holder.write({**held.holder.read(), key: value})


def replace_all(changes: Iterable[tuple[Location, Any]]) -> None:
    """Give locations other values. A tuple that holds one gives way to another like it."""
    pending: dict[int, tuple[_Held, Entries]] = {}

    def add(location: Location, value: Any) -> None:
        pending.setdefault(id(location.held), (location.held, {}))[1][location.key] = value

    for location, value in changes:
        add(location, value)
    while pending:
        held, new = pending.pop(max(pending, key=lambda key: pending[key][0].depth))
        target, entries = held.holder.target, held.holder.read() | new
        if isinstance(target, tuple) and held.owner is not None:
            add(held.owner, getattr(target, "_make", type(target))(entries.values()))
        else:
            held.holder.write(entries)


class Snapshot:
    def __init__(self, roots: Holder, *, copies: bool = True, like: Snapshot | None = None) -> None:
        """Without `copies` it can only be the later side of a comparison. It shares those of `like` that still hold."""
        self._held = [_Held(None, roots, roots.read())]
        """Breadth first, so each comes after its owner."""
        self._steps: dict[tuple[int, Any, int], int] = {}
        """From an owner's index, a key and a holder's number, to that holder's index."""
        self._tensors: dict[torch.Tensor, torch.Tensor] = {}
        """Each tensor, and an alias that keeps its storage and shape if those are replaced."""
        self._bytes: dict[torch.UntypedStorage, torch.UntypedStorage | None] = {}
        self._copies, self._earlier = copies, like._bytes if like else {}
        seen: set[int] = set()
        for index, held in enumerate(self._held):  # The loop appends to this list.
            for key, value in held.entries.items():
                if id(value) in seen or isinstance(value, ATOMS):
                    continue
                seen.add(id(value))
                if _has_bytes(value):
                    self._note(value)
                for number, holder in enumerate(holders_of(value)):
                    self._steps[index, key, number] = len(self._held)
                    self._held.append(_Held(Location(held, key), holder, holder.read(), number))

    def find(self, is_wanted: Callable[[Any], bool]) -> list[Location]:
        return [
            Location(held, key)
            for held in self._held
            for key, value in held.entries.items()
            if is_wanted(value)
        ]

    def is_current(self) -> bool:
        """Whether nothing has changed since it was taken."""
        same_objects = all(_identical(held.holder.read(), held.entries) for held in self._held)
        return same_objects and all(self.is_unchanged(tensor, tensor) for tensor in self._tensors)

    def keep(self, tensor: torch.Tensor) -> None:
        """Copy a tensor's storage, unless that is done already. Call this before the tensor is written."""
        storage = tensor.untyped_storage() if _has_bytes(tensor) else None
        if storage is not None and self._bytes.get(storage, storage) is None:
            with torch._C._DisableTorchDispatch():
                copy = self._earlier.get(storage)
                self._bytes[storage] = (
                    copy if copy is not None and _same_bytes(storage, copy) else storage.clone()
                )

    def keep_all(self) -> None:
        for alias in self._tensors.values():
            self.keep(alias)

    def restore(self) -> None:
        for storage, copy in self._bytes.items():
            if copy is not None and not _same_bytes(storage, copy):
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                storage.copy_(copy)
        with torch._C.DisableTorchFunction():
            for tensor, alias in self._tensors.items():
                if (
                    _layout(tensor) != _layout(alias)
                    or tensor.untyped_storage() is not alias.untyped_storage()
                ):
                    tensor.data = alias
        for held in self._held:
            if not _identical(held.holder.read(), held.entries):
                held.holder.write(held.entries)

    def changes(self, later: Snapshot, is_exempt: Callable[[Any, Any], bool]) -> Iterator[Location]:
        """The locations whose values differ in a later snapshot of the same roots, but for exempt pairs of values."""

        def is_same(old: Any, new: Any) -> bool:
            return is_exempt(old, new) or self.is_unchanged(old, new)

        for earlier, held in self._paired_with(later):
            before, now = earlier.entries, held.entries
            changed = [key for key in now if key not in before or not is_same(before[key], now[key])]
            keeps_keys = isinstance(held.holder.target, dict) and before.keys() == now.keys()
            if held.owner is None or held.holder.access.is_named or keeps_keys:
                yield from (Location(held, key) for key in changed)
            elif changed or len(before) != len(now):  # The other items may shift on a later call.
                yield held.owner

    def pairs(
        self, later: Snapshot, is_wanted: Callable[[Any, Any], bool]
    ) -> Iterator[tuple[Location, Location]]:
        """The locations that both snapshots have, here and there, by their two values."""
        for earlier, held in self._paired_with(later):
            for key, new in held.entries.items():
                if key in earlier.entries and is_wanted(earlier.entries[key], new):
                    yield Location(earlier, key), Location(held, key)

    def _paired_with(self, later: Snapshot) -> list[tuple[_Held, _Held]]:
        """Pair the holders of two snapshots by path, since a call may have replaced the objects."""
        own = {0: 0}
        for (owner, key, number), index in later._steps.items():
            if owner in own and (step := (own[owner], key, number)) in self._steps:
                own[index] = self._steps[step]
        return [(self._held[mine], later._held[theirs]) for theirs, mine in own.items()]

    def _note(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            alias = self._tensors[tensor] = tensor.data
        self._bytes.setdefault(alias.untyped_storage(), None)
        if self._copies and alias.untyped_storage().nbytes() <= _COPIED_AT_ONCE:
            self.keep(alias)

    def is_unchanged(self, old: Any, new: Any) -> bool:
        """A shallow comparison: the items of containers are compared at their own locations."""
        if _has_bytes(old) and _has_bytes(new):
            alias = self._tensors[old]
            storage, copy = alias.untyped_storage(), self._bytes[alias.untyped_storage()]
            with torch._C.DisableTorchFunction():
                return _layout(alias) == _layout(new) and _same_bytes(
                    storage if copy is None else copy, new.untyped_storage()
                )
        if old is new or type(old) is not type(new):
            return old is new
        return bool(old == new) if isinstance(old, ATOMS) else not callable(old) and bool(holders_of(old))


def _has_bytes(value: Any) -> bool:
    """Whether it is a dense CPU tensor. A subclass with its own dispatch keeps its data in attributes."""
    if not isinstance(value, torch.Tensor) or is_wrapper(value):
        return False
    return bool(value.is_cpu and value.layout == torch.strided and not value.is_nested)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _same_bytes(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    return a is b or (a.nbytes() == b.nbytes() and same_memory(a.data_ptr(), b.data_ptr(), a.nbytes()))


def _identical(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    return (not a and not b) or (list(a) == list(b) and all(map(operator.is_, a.values(), b.values())))
