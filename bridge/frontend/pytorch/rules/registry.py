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
    on_halves: bool
    """Whether it takes bfloat16 and float16 as they are. If not, it gets float32."""


RULES: dict[OpOverload, Rule] = {}
OPTIONAL_RULES: dict[str, Rule] = {}
"""By name, for the ops of a package that need not be installed."""
CONSTANT_RULES: dict[OpOverload, Callable[..., Any]] = {}
"""These come first, for a call that depends on no input. They run unrecorded."""
OPEN_RULES: dict[OpOverload, Callable[..., Any]] = {}
"""These come first, for a call with an open tensor or size. They get quantized tensors as they are."""


def rule(
    ops: str | OpOverload,
    namespace: object = torch.ops.aten,
    *,
    on_quantized: bool = False,
    on_constants: bool = False,
    on_halves: bool = False,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        made = Rule(function, on_quantized, on_constants, on_halves)
        if isinstance(ops, str) and "::" in ops:
            OPTIONAL_RULES[ops] = made
            return function
        for op in overloads(ops, namespace) if isinstance(ops, str) else [ops]:
            assert op not in RULES, op
            RULES[op] = made
        return function

    return register


def rule_of(op: OpOverload) -> Rule | None:
    return RULES.get(op) or OPTIONAL_RULES.get(op.name())


def constant_rule(ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONSTANT_RULES.update(dict.fromkeys(overloads(ops), function))
        return function

    return register


def open_rule(ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPEN_RULES.update(dict.fromkeys(overloads(ops), function))
        return function

    return register


def symbols() -> Any:
    """The capture's `Symbols`, where some axis is open."""
    return ACTIVE.get().symbols


def extents(sizes: Any) -> Any:
    """Sizes, nested in any way, as extents."""
    return map_each(torch.SymInt, lambda size: symbols().extent(size), tuple(sizes))


def require_fixed(*sizes: Any) -> None:
    """For a rule that cannot work with an open one."""
    for size in find_each(torch.SymInt, sizes):
        symbols().extent(size).refuse()


@unrecorded
def record(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Record a primitive with exactly these arguments, or compute it now if they are constant."""
    tape = ACTIVE.get()
    if op not in DEQUANTIZING and not varies(*args):
        return op(*map_each(torch.Tensor, tape.example, args), **kwargs)
    return map_each(Value, tape.handle, tape.emit(op, *map_each(torch.Tensor, tape.value, args), **kwargs))


def varies(*arguments: Any) -> bool:
    """Whether any tensor or size among them depends on an input."""
    tape = ACTIVE.get()
    has_sizes = tape.symbols is not None and bool(find_each(torch.SymInt, arguments))
    return has_sizes or any(map(tape.varies, find_each(torch.Tensor, arguments)))


@unrecorded
def unavailable(shape: Sequence[int], reason: str, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """One of an op's results that cannot be converted. It is refused only if the model uses it."""
    return ACTIVE.get().refused([], torch.zeros(ACTIVE.get().at_example(tuple(shape)), dtype=dtype), reason)
