"""Intercept the tensor methods that bypass the dispatcher.

The usual ways to read a tensor's elements are refused here by name. `decoys` catches the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridge.frontend.pytorch.open_tensors import SYMBOLIC_NUMBERS, OpenTensor
from bridge.frontend.pytorch.refusals import READS_VALUE
from bridge.frontend.pytorch.replay import is_pytorchs_own, replayed
from bridge.frontend.pytorch.rules.open_numbers import as_tensor
from bridge.frontend.pytorch.schemas import find_each
from bridge.frontend.pytorch.tape import Tape, unrecorded
from bridge.relay_ops.errors import UnsupportedModelError

_PRINTERS = ("__repr__", "__format__")
_READERS = ("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_")
_TAKE_NUMBERS = ("tensor", "as_tensor")
_CHECKS_INPUTS = "torch.ao.nn.quantized.functional"
_AS_IF_QUANTIZED = {"is_quantized": True, "dtype": torch.quint8}
"""What that module is told about a float tensor. It would reject one in Python, but our rules accept it."""


class ReadGuard(TorchFunctionMode):
    def __init__(self, tape: Tape, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._tape, self._before_write = tape, before_write

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tape, name, kwargs = self._tape, getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and sys._getframe(1).f_globals.get("__name__") == _CHECKS_INPUTS:
            answer = _AS_IF_QUANTIZED.get(function.__self__.__name__)  # type: ignore[attr-defined]
            if answer and not args[0].is_quantized and tape.varies(args[0]):
                return answer
        if types and name != "__get__":  # A subclass's own code would take its floats apart as bits.
            try:
                tape.packed.admit("", (args, kwargs))
            except UnsupportedModelError as error:
                tape.refuse(str(error), tape.here(name))
                raise
        if name not in _READERS + _PRINTERS:
            if tape.symbols is None:
                return function(*args, **kwargs)
            if name not in _TAKE_NUMBERS:
                # A truth about sizes, such as `is_causal=tokens > 1`, is its giver's question.
                args, kwargs = tuple(map(_decided, args)), {key: _decided(arg) for key, arg in kwargs.items()}
            with tape.asked_by(model=False):
                run = partial(_on_open_axes, function, name, args, kwargs)
                return replayed(tape, function, (args, kwargs), run) if is_pytorchs_own(function) else run()
        tensor, *rest = args
        if name in _READERS:
            self._before_write(tensor)
            if tape.varies(tensor):
                tape.refuse(READS_VALUE, tape.here(name))
        # Printing is allowed. If the model parses the text, it gets the decoy and is refused.
        if name in _READERS or not tape.varies(tensor):
            tensor = tape.example(tensor)
        return unrecorded(function)(tensor, *rest, **kwargs)


def _decided(argument: Any) -> Any:
    return bool(argument) if isinstance(argument, torch.SymBool) else argument


def _on_open_axes(
    function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """PyTorch would answer these from an open tensor's nominal strides, or fix the sizes among the arguments."""
    if name in _TAKE_NUMBERS and args and find_each(SYMBOLIC_NUMBERS, args[:1]):
        return as_tensor(args[0]).to(dtype=kwargs.get("dtype"))
    if name in ("contiguous", "is_contiguous") and isinstance(args[0], OpenTensor):
        is_so = args[0].twin.is_contiguous(*args[1:], **kwargs)
        layout = kwargs.get("memory_format", torch.contiguous_format)
        return is_so if name == "is_contiguous" else args[0] if is_so else args[0].clone(memory_format=layout)
    return function(*args, **kwargs)
