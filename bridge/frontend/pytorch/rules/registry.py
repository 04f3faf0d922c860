"""A rule is plain PyTorch code that computes an op by simpler ones.

It gets every argument of the op's schema, defaults included. It may return NotImplemented to let the op
through as it is, or raise DeclinedError.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload

from bridge.frontend.pytorch.primitives import DEQUANTIZING, overloads
from bridge.frontend.pytorch.schemas import find_each, map_each
from bridge.frontend.pytorch.tape import ACTIVE, unrecorded
from bridge.frontend.pytorch.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    rewrite: Callable[..., Any]
    on_quantized: bool
    """Whether it takes quantized tensors as they are. If not, it gets them dequantized."""
    on_constants: bool
    """Whether it applies to constants too, so that weights keep their codes."""


RULES: dict[OpOverload, Rule] = {}


def rule(
    ops: str | OpOverload,
    namespace: object = torch.ops.aten,
    *,
    on_quantized: bool = False,
    on_constants: bool = False,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for op in overloads(ops, namespace) if isinstance(ops, str) else [ops]:
            assert op not in RULES, op
            RULES[op] = Rule(function, on_quantized, on_constants)
        return function

    return register


@unrecorded
def record(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Record a primitive with exactly these arguments, or compute it now if they are constant."""
    tape = ACTIVE.get()
    if op not in DEQUANTIZING and not varies(*args):
        return op(*map_each(torch.Tensor, tape.example, args), **kwargs)
    return map_each(Value, tape.handle, tape.emit(op, *map_each(torch.Tensor, tape.value, args), **kwargs))


def varies(*arguments: Any) -> bool:
    """Whether any tensor among them depends on an input."""
    return any(map(ACTIVE.get().varies, find_each(torch.Tensor, arguments)))


def unavailable(shape: Sequence[int], reason: str, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """One of an op's results that cannot be converted. It is refused only if the model uses it."""
    return ACTIVE.get().refused([], torch.zeros(shape, dtype=dtype), reason)
