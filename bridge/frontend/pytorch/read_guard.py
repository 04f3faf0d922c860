"""Name the usual ways of reading a tensor's elements that avoid the dispatcher. Decoys catch any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridge.frontend.pytorch.refusals import READS_VALUE
from bridge.frontend.pytorch.tape import Tape, unrecorded

_PRINTERS = ("__repr__", "__format__")
_READERS = ("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_")


class ReadGuard(TorchFunctionMode):
    def __init__(self, tape: Tape, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._tape, self._before_write = tape, before_write

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tape, name, kwargs = self._tape, getattr(function, "__name__", ""), kwargs or {}
        if name not in _READERS + _PRINTERS:
            return function(*args, **kwargs)
        tensor, *rest = args
        if name in _READERS:
            self._before_write(tensor)
            if tape.varies(tensor):
                tape.refuse(READS_VALUE, tape.here(name))
        # Printing does no harm, and a text that is read back holds the decoy.
        if name in _READERS or not tape.varies(tensor):
            tensor = tape.example(tensor)
        return unrecorded(function)(tensor, *rest, **kwargs)
