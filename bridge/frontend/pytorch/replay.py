"""Do not record a function again on the values that it had before. That makes the repeated calls quick."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from bridge.frontend.pytorch.holders import ATOMS
from bridge.frontend.pytorch.open_tensors import OpenTensor, root_of, twin_of
from bridge.frontend.pytorch.schemas import find_each, map_each
from bridge.frontend.pytorch.subclasses import is_wrapper, parts_of
from bridge.frontend.pytorch.tape import Tape, unrecorded, without_example
from bridge.frontend.pytorch.values import Value

_MOST_RECENT = 8
"""Results whose examples are kept, for a first call that quantizes one input for several layers."""


def replayed(tape: Tape, function: Callable[..., Any], arguments: Any, run: Callable[[], Any]) -> Any:
    """The results of `run`, which calls the function. Only new tensors with open axes are remembered."""
    tensors = find_each(torch.Tensor, arguments)
    if (
        not any(isinstance(x, OpenTensor) for x in tensors)
        or (key := _key(tape, (function, arguments))) is None
    ):
        return run()
    if (known := tape.results.get(key) if tape.is_repeating else tape.recent_results.get(key)) is not None:
        return map_each(_Result, lambda each: each.handle(tape), known)
    assert tape.symbols is not None
    asked, result = (tape.symbols.small_questions, len(tape.refusals)), run()
    found = list(result) if type(result) is tuple else [result]
    if all(map(_is_dense, found)) and asked == (tape.symbols.small_questions, len(tape.refusals)):
        given, made = ({id(root_of(x)) for x in each} for each in (tensors, found))
        if len(made - given) == len(found) and _key(tape, (function, arguments)) == key:  # It wrote to none.
            tape.recent_results[key] = known = map_each(OpenTensor, lambda x: _Result.of(x, tape), result)
            tape.results[key] = map_each(
                _Result, lambda each: replace(each, value=without_example(each.value)), known
            )
            if len(tape.recent_results) > _MOST_RECENT:
                del tape.recent_results[next(iter(tape.recent_results))]
    return result


def is_pytorchs_own(function: Any) -> bool:
    """Unlike a custom op, whose definition is the user's code."""
    module = getattr(function, "__module__", None) or getattr(
        getattr(function, "__objclass__", None), "__module__", ""
    )
    return module in ("torch", "torch._C", "torch._C._nn", "torch._tensor", "torch.nn.functional")


@dataclass(frozen=True)
class _Result:
    value: Value
    strides: tuple[int, ...]
    is_quantized: bool
    dtype: torch.dtype

    @staticmethod
    def of(x: OpenTensor, tape: Tape) -> _Result:
        return _Result(tape.value(x), x.twin.stride(), x.is_quantized, x.dtype)

    def handle(self, tape: Tape) -> torch.Tensor:
        return tape.handle(replace(self.value), self.is_quantized, self.strides, self.dtype)


@unrecorded
def _is_dense(result: Any) -> bool:
    if not isinstance(result, OpenTensor) or not isinstance(root_of(result), OpenTensor):
        return False
    with torch._C.DisableTorchFunction():
        return bool(torch.ops.aten.is_non_overlapping_and_dense(result.twin))


@unrecorded
def _key(tape: Tape, call: tuple[Any, Any]) -> Hashable:
    """None if an argument is of a kind that cannot be compared."""
    unknown: list[Any] = []

    def of(argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return type(argument), *map(of, argument)
        if isinstance(argument, dict):
            return tuple((name, of(value)) for name, value in argument.items())
        if isinstance(argument, torch.SymInt):
            return argument.node.expr
        if isinstance(argument, ATOMS):
            return repr(argument)
        if (
            type(argument) in (OpenTensor, torch.Tensor, torch.nn.Parameter)
            and argument.layout == torch.strided
        ):
            return tape.value(argument).number, twin_of(argument).stride(), argument.dtype
        if (
            isinstance(argument, torch.Tensor)
            and is_wrapper(argument)
            and type(argument).__module__.startswith("torchao.")
        ):
            options = [value for value in vars(argument).values() if not isinstance(value, torch.Tensor)]
            return type(argument), repr(options), argument.shape, argument.dtype, *map(of, parts_of(argument))
        unknown.append(argument)
        return None

    with torch._C.DisableTorchFunction():
        key = call[0], of(call[1])
    return None if unknown else key
