"""How to read and write what any Python object holds."""

from __future__ import annotations

import array
import dis
import enum
import functools
import pickle
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from bridge.frontend.pytorch import torchscript
from bridge.frontend.pytorch.open_tensors import OpenTensor

Entries = dict[Any, Any]
ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, enum.Enum, torch.dtype, torch.device)
GLOBAL_GENERATORS: dict[Any, Any] = {random: random.random.__self__, np.random: np.random.rand.__self__}  # type: ignore[attr-defined]

_LARGEST_ARRAY = 2**28
"""Bytes. A larger NumPy array is taken for a data set, and not copied."""
# Other objects of the standard library, such as locks, files and loggers, are shared with the whole program.
_DATA_MODULES = ("argparse", "collections", "functools", "queue", "types", "_thread")
_CLOSED_PACKAGES = ("bridge", "numpy", "torch", "torchao", "tvm", "tvm_ffi")
_FIXED_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    np.random.Generator: ("bit_generator",),
}


class Access(NamedTuple):
    read: Callable[[Any], Entries]
    write: Callable[[Any, Entries], None] | None
    """Replaces all entries. None if the object is immutable."""
    spelling: str = "{owner}.{key}"
    is_named: bool = True
    """True for attributes and variables. False for containers, whose set of keys is part of their value."""


class Holder(NamedTuple):
    """One group of an object's values, such as its items or its attributes, and how to access it."""

    target: Any
    access: Access

    def read(self) -> Entries:
        return self.access.read(self.target)

    def write(self, entries: Entries) -> None:
        if self.access.write is not None:
            self.access.write(self.target, entries)


def holders_of(value: Any) -> list[Holder]:
    if type(value) in (dict, OrderedDict):
        return [Holder(value, _ITEMS)]
    if isinstance(value, type):
        return (
            []
            if _is_installed(value.__module__)
            else [Holder(value, _CLASS), Holder(value.__bases__, _TUPLE)]
        )
    if isinstance(value, types.ModuleType):
        return [] if _is_installed(value.__name__) else [_data_of(value)]
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, OpenTensor):  # Its attributes are capture's own.
        return []
    if any(value is generator for generator in GLOBAL_GENERATORS.values()):
        return []
    if isinstance(value, np.ndarray):
        is_state = value.flags.writeable and value.nbytes <= _LARGEST_ARRAY
        return [Holder(value, _OBJECTS if value.dtype.hasobject else _NUMBERS)] if is_state else []
    kind: type = type(value)
    found = [Holder(value, access) for access in _accesses(kind)]
    if _is_open(kind) and isinstance(getattr(value, "__dict__", None), dict):
        found.append(Holder(vars(value), _FIELDS))
        if isinstance(value, nn.Module) and torchscript.is_script(value):
            found.append(Holder(value, _SCRIPT))
    return found


def variables(scope: dict[str, Any], names: Iterable[str], spelling: str = "{key}") -> Holder:
    """Only some of a scope's variables, since other threads may be changing the rest."""
    chosen = list(names)

    def write(scope: dict[str, Any], entries: Entries) -> None:
        for name in set(chosen) - entries.keys():
            scope.pop(name, None)
        scope.update(entries)

    return Holder(scope, Access(lambda scope: {n: scope[n] for n in chosen if n in scope}, write, spelling))


def _plain(mapping: Any) -> Any:
    """The base class to access it through, since a subclass may reject writes or load values lazily."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _read_items(mapping: Any) -> Entries:
    return dict(_plain(mapping).items(mapping))


def _write_items(mapping: Any, entries: Entries) -> None:
    plain, now = _plain(mapping), _read_items(mapping)
    kept = [key for key in now if key in entries]
    for key in now.keys() - (kept if kept == list(entries)[: len(kept)] else ()):
        plain.__delitem__(mapping, key)
    for key, value in entries.items():
        plain.__setitem__(mapping, key, value)


def _write_sequence(container: Any, entries: Entries) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(entries.values())


def _write_objects(values: np.ndarray, entries: Entries) -> None:
    for position, value in entries.items():
        values[np.unravel_index(position, values.shape)] = value


def _by_attribute(read: Callable[[Any], Entries], base: Any, spelling: str = "{owner}.{key}") -> Access:
    """Writes bypass the owner's own `__setattr__`, which may reject them."""

    def write(owner: Any, entries: Entries) -> None:
        now = read(owner)
        for name in now.keys() - entries.keys():
            base.__delattr__(owner, name)
        for name, value in entries.items():
            if now.get(name, entries) is not value:
                base.__setattr__(owner, name, value)

    return Access(read, write, spelling)


@functools.cache
def _attributes(*names: str, spelling: str = "{owner}.{key}") -> Access:
    def read(owner: Any) -> Entries:
        found = {}
        for name in names:
            try:
                found[name] = object.__getattribute__(owner, name)
            except (AttributeError, ValueError):  # An empty slot or cell.
                continue
        return found

    return _by_attribute(read, object, spelling)


def _whole(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Access:
    """For opaque objects. The pickled state is the only key, so any change counts for the whole object."""
    return Access(
        lambda owner: {pickle.dumps(get(owner)): None},
        lambda owner, entries: put(owner, pickle.loads(*entries)),
        is_named=False,
    )


def _class_entries(kind: type) -> Entries:
    """A class's attributes, without those that Python adds by itself, such as `__slotnames__`."""
    return {key: value for key, value in vars(kind).items() if callable(value) or not key.endswith("__")}


_ITEMS = Access(_read_items, _write_items, "{owner}[{key!r}]", is_named=False)
_FIELDS = Access(dict, _write_items)
_TUPLE = Access(lambda values: dict(enumerate(values)), None, "{owner}[{key}]", is_named=False)
_CLASS = _by_attribute(_class_entries, type, "{target.__name__}.{key}")
_SCRIPT = Access(torchscript.read_attributes, torchscript.write_attributes)
_NUMBERS = _whole(np.asarray, np.copyto)
_OBJECTS = _TUPLE._replace(read=lambda values: dict(enumerate(values.flat)), write=_write_objects)
_CONTENTS: dict[Any, Access] = {
    dict: _ITEMS,
    list | deque: _TUPLE._replace(write=_write_sequence),
    set: Access(
        lambda values: {member: member for member in values}, _write_sequence, "{owner}", is_named=False
    ),
    tuple | frozenset: _TUPLE,
    bytearray | array.array: _whole(lambda data: data, lambda data, old: data.__setitem__(slice(None), old)),
    torch.Tensor: _attributes("requires_grad", "grad"),
    random.Random: _whole(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _whole(lambda rng: rng.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: _whole(lambda bits: bits.state, lambda bits, old: setattr(bits, "state", old)),
}


@functools.lru_cache(1024)
def _accesses(kind: type) -> list[Access]:
    found = [access for bases, access in _CONTENTS.items() if issubclass(kind, bases)]
    if kind in _FIXED_PARTS:
        found.append(_attributes(*_FIXED_PARTS[kind])._replace(write=None))
    if _is_open(kind):
        slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
        slots = [
            name
            for namespace in slotted
            for name in namespace
            if isinstance(namespace[name], types.MemberDescriptorType)
        ]
        found.append(_attributes("__class__", *slots))
    return found


def _data_of(module: types.ModuleType) -> Holder:
    """A module's data only: following its functions and classes would reach the whole program."""
    names = [
        name
        for name, value in vars(module).items()
        if not (name.startswith("__") or callable(value) or isinstance(value, types.ModuleType))
    ]
    return variables(vars(module), names, "{owner}.{key}")


def _of_function(function: types.FunctionType) -> list[Holder]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = [Holder(cell, _attributes("cell_contents", spelling=name)) for name, cell in cells]
    if not _is_installed(function.__globals__.get("__name__") or ""):
        found += [
            variables(function.__globals__, _global_names(function.__code__)),
            Holder(function, _attributes("__defaults__", "__kwdefaults__")),
            Holder(vars(function), _FIELDS),
        ]
    return found


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith("_GLOBAL")
    ]
    for inner in code.co_consts:
        names += _global_names(inner) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(names))


def _is_open(kind: type) -> bool:
    """Whether the attributes of this type's instances may hold a model's state."""
    package = (kind.__module__ or "").partition(".")[0]
    if package in _DATA_MODULES or issubclass(kind, nn.Module | torch.Tensor):
        return True
    return package not in sys.stdlib_module_names and package not in _CLOSED_PACKAGES


@functools.lru_cache(4096)
def _is_installed(module: str) -> bool:
    """The globals and classes of a library are shared with all its other users, so they are left alone."""
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    is_known = package in sys.stdlib_module_names or package in _CLOSED_PACKAGES
    return is_known or "site-packages" in file or "dist-packages" in file
