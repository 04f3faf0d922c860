"""Keep capture from changing a model, and notice a model that would change itself from call to call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bridge.frontend.pytorch.refusals import Refusal, keeps_state


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Put every module in eval mode. Afterwards, undo that and any change to their attributes or hooks."""
    containers: list[Any] = []
    for module in model.modules():
        containers += [
            vars(module),
            *(each for each in vars(module).values() if isinstance(each, dict | list)),
        ]
    contents = [(each, list(each.items() if isinstance(each, dict) else each)) for each in containers]
    training = [module for module in model.modules() if getattr(module, "training", False)]
    try:
        for module in training:
            module.training = False  # An exported module's eval() raises.
        yield
    finally:
        for container, content in contents:
            is_dict = isinstance(container, dict)
            if _identities(container.items() if is_dict else container, is_dict) != _identities(
                content, is_dict
            ):
                container.clear()
                (container.update if is_dict else container.extend)(content)
        for module in training:
            module.training = True


def _identities(content: Iterable[Any], are_items: bool) -> list[Any]:
    return [(each[0], id(each[1])) if are_items else id(each) for each in content]


def _own_tensors(model: nn.Module) -> dict[tuple[str, str], torch.Tensor]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for attributes in (vars(module), module._parameters, module._buffers)
        for name, value in attributes.items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }


class State:
    """A model's own tensors. Writing to one is harmless only if nothing reads it, as with a step counter."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tensors = model, _own_tensors(model)
        self._storages = {each.untyped_storage() for each in self._tensors.values()}
        self._read: set[torch.UntypedStorage] = set()
        self._written: dict[torch.UntypedStorage, Refusal] = {}

    def note_reads(self, tensors: list[torch.Tensor]) -> None:
        self._read.update(self._owned(tensors))

    def note_writes(self, tensors: list[torch.Tensor], layer: str, op: str) -> bool:
        """Whether any is the model's own, so that the write must be left undone."""
        owned = self._owned(tensors)
        self._written |= dict.fromkeys(owned, keeps_state(layer, op))
        return bool(owned)

    def refusals(self, varies: Callable[[torch.Tensor], bool]) -> list[Refusal]:
        found = [refusal for storage, refusal in self._written.items() if storage in self._read]
        for (path, name), tensor in _own_tensors(self._model).items():
            before = self._tensors.get((path, name))
            if before is not None and before.untyped_storage() in self._read and varies(tensor):
                found.append(keeps_state(path, f"self.{name} = ..."))
        return found

    def _owned(self, tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
        return {each.untyped_storage() for each in tensors if each.layout == torch.strided} & self._storages
