"""The lists, dicts and constants among a model's arguments: what a call does to them, and their signature."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from bridge.frontend.pytorch.inputs import Call, key_name
from bridge.runtime.signature import describe


def for_next_call(used: Any, fresh: Any, returned: set[int]) -> Any:
    """The arguments for the next call: the containers that the last call used, with fresh input tensors.

    Reusing them, as a caller's loop would, exposes state kept there. A container that the model emptied or
    returned is replaced, since its caller would replace it too.
    """
    if id(used) in returned or isinstance(fresh, torch.Tensor):
        return fresh
    if not _tensors(fresh):
        return used
    if type(used) is not type(fresh) or not isinstance(fresh, list | dict | tuple):
        return fresh
    keys = _keys(fresh)
    if not set(keys) <= set(_keys(used)):
        return fresh
    parts = {key: for_next_call(used[key], fresh[key], returned) for key in keys if _tensors(fresh[key])}
    if isinstance(fresh, tuple):
        return tuple(parts.get(key, used[key]) for key in keys) if type(fresh) is tuple else fresh
    for key, part in parts.items():
        used[key] = part
    return used


def overwritten(
    call: Call, used: dict[str, Any], unchanged: list[torch.Tensor], returned: set[int]
) -> set[str]:
    """The names of the arguments in which the model modified or replaced an input tensor."""

    def is_overwritten(given: Any, now: Any) -> bool:
        if isinstance(given, torch.Tensor):
            return not any(now is handle for handle in unchanged)
        if id(now) in returned or type(now) is not type(given) or not isinstance(given, list | dict | tuple):
            return False
        return any(is_overwritten(given[key], now[key]) for key in set(_keys(given)) & set(_keys(now)))

    return {name for name, given in call.arguments.items() if is_overwritten(given, used[name])}


def warn_of_writes(call: Call, names: set[str]) -> None:
    for name in call.arguments:
        if name in names:
            warnings.warn(
                f"the model writes to its argument {name!r}, and the compiled model will not; "
                "if the next call needs the new value, return it",
                stacklevel=2,
            )


def signature_of(call: Call, overwritten: set[str], stateful: Collection[str] = ()) -> dict[str, Any] | None:
    """In the notation of `bridge.runtime.signature`. None if the arguments are just the flat inputs."""
    indices = itertools.count()

    def entry(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return next(indices)
        if not _tensors(value):
            return {"constant": describe(value)}
        children = pytree.tree_leaves_with_path(value, lambda child: child is not value)
        if isinstance(value, Mapping):
            return {"dict": {repr(key.key): entry(child) for (key,), child in children}}
        if isinstance(value, Sequence):
            return {"list": [entry(child) for _, child in children]}
        return {"object": {key_name(key): entry(child) for (key,), child in children}}

    entries = {
        name: {"state": type(value).__name__} if name in stateful and not _tensors(value) else entry(value)
        for name, value in call.arguments.items()
    }
    if all(isinstance(described, int) for described in entries.values()):
        return None
    return {
        name: {"overwritten": described}
        if name in overwritten and not isinstance(described, int)
        else described
        for name, described in entries.items()
    }


def _keys(container: Any) -> list[Any]:
    return list(container) if isinstance(container, dict) else list(range(len(container)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
