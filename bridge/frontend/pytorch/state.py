"""Prepare a model for capture and restore it afterwards, and seal the state that it keeps between calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn

from bridge.frontend.pytorch.holders import Access, Holder
from bridge.frontend.pytorch.refusals import KEEPS_STATE
from bridge.frontend.pytorch.sealed import GlobalRandom, Sealed
from bridge.frontend.pytorch.snapshot import Location, Snapshot
from bridge.frontend.pytorch.tape import Tape
from bridge.relay_ops.errors import InputError


def roots(model: nn.Module, arguments: dict[str, Any]) -> Holder:
    """Where a snapshot starts. Tensor arguments are left out, because each call gets new ones."""

    def read(arguments: dict[str, Any]) -> dict[str, Any]:
        return {"self": model} | {
            name: value for name, value in arguments.items() if not torch.is_tensor(value)
        }

    def write(arguments: dict[str, Any], entries: dict[str, Any]) -> None:
        arguments.update({name: entries[name] for name in arguments if name in entries})

    return Holder(arguments, Access(read, write, "{key}"))


@contextmanager
def borrowed(
    model: nn.Module, arguments: dict[str, Any], tape: Tape
) -> Iterator[tuple[Snapshot, GlobalRandom]]:
    """Put the model in eval mode. Afterwards, undo every change to it and to what it or its arguments hold."""
    original, random = Snapshot(roots(model, arguments)), GlobalRandom(tape)
    with ExitStack() as stack:
        stack.callback(original.restore)
        stack.callback(random.stop)
        _evaluation_mode(model, original)
        for module in random.modules:
            functions = module.read()
            stack.callback(module.write, functions)
            module.write({name: random.stand_ins[id(function)] for name, function in functions.items()})
        for location in original.find(lambda value: id(value) in random.stand_ins or _is_iterator(value)):
            if _is_iterator(location.value):  # An iterator cannot be restored once it advances.
                seal(location, tape)
            elif location.held.holder.access.write is not None:
                location.assign(random.stand_ins[id(location.value)])
        yield original, random


def seal(location: Location, tape: Tape) -> None:
    location.assign(Sealed(tape, location.name, KEEPS_STATE))


def _is_iterator(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools", "_collections") and "__next__" in vars(kind)


def _evaluation_mode(model: nn.Module, original: Snapshot) -> None:
    modules = list(model.modules())
    if not any(getattr(module, "training", False) for module in modules):
        return
    for module in modules:
        for name in ("train", "eval"):
            if isinstance(module, fx.GraphModule):
                vars(module).pop(name, None)  # An exported module overrides these to raise.
            if getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name):
                original.keep_all()  # An override may fold one weight into another.
    try:
        model.eval()
    except Exception as error:
        raise InputError(f"the model's eval() fails: {error}; put it in eval mode yourself") from error
