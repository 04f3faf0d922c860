"""Intercept the tensor methods that bypass the dispatcher.

The usual ways to read a tensor's elements are refused here by name. `decoys` catches the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridge.frontend.pytorch.refusals import READS_VALUE
from bridge.frontend.pytorch.tape import Tape, unrecorded

_PRINTERS = ("__repr__", "__format__")
_READERS = ("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_")
_CHECKS_INPUTS = "torch.ao.nn.quantized.functional"
_AS_IF_QUANTIZED = {"is_quantized": True, "dtype": torch.quint8}
"""What that module is told about a float tensor. It would reject one in Python, but our rules accept it."""


class ReadGuard(TorchFunctionMode):
    def __init__(self, tape: Tape, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._tape, self._before_write = tape, before_write

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tape, name, kwargs = self._tape, getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and sys._getframe(1).f_globals.get("__name__") == _CHECKS_INPUTS:
            answer = _AS_IF_QUANTIZED.get(function.__self__.__name__)  # type: ignore[attr-defined]
            if answer and not args[0].is_quantized and tape.varies(args[0]):
                return answer
        if name not in _READERS + _PRINTERS:
            return function(*args, **kwargs)
        tensor, *rest = args
        if name in _READERS:
            self._before_write(tensor)
            if tape.varies(tensor):
                tape.refuse(READS_VALUE, tape.here(name))
        # Printing is allowed. If the model parses the text, it gets the decoy and is refused.
        if name in _READERS or not tape.varies(tensor):
            tensor = tape.example(tensor)
        return unrecorded(function)(tensor, *rest, **kwargs)
