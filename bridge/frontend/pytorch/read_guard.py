"""Notice the ways of reading a tensor's elements that avoid the dispatcher, and so the recorder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bridge.frontend.pytorch.refusals import reads_value
from bridge.frontend.pytorch.tape import Tape

_PRINTERS = ("__repr__", "__format__")
_READERS = (
    "tolist",
    "numpy",
    "__array__",
    "__dlpack__",
    "__float__",
    "__int__",
    "__index__",
    "apply_",
    "map_",
)
_TAKING_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__")


class ReadGuard(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tape, name, kwargs = self._tape, getattr(function, "__name__", ""), kwargs or {}
        read = _tensors_read(name, [*args, *kwargs.values()])
        if name not in _PRINTERS and any(map(tape.varies, read)):
            tape.refusals.append(reads_value(tape.layer, name))
        if read:
            known = set(map(id, read))
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: tape.example(x) if id(x) in known else x, (args, kwargs)
            )
        return function(*args, **kwargs)


def _tensors_read(name: str, args: list[Any]) -> list[torch.Tensor]:
    if name in _READERS + _PRINTERS:
        return args[:1]
    if name not in _TAKING_LISTS:
        return []
    if name.endswith("item__"):  # The index's outer tuple only separates the axes.
        args = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    listed = tree_leaves([each for each in args if isinstance(each, list | tuple)])
    return [each for each in listed if isinstance(each, torch.Tensor) and each.numel() == 1]
