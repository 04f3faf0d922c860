"""What an op's schema says about a call."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.node import map_aggregate


def map_each(kind: type | tuple[type, ...], function: Callable[[Any], Any], arguments: Any) -> Any:
    """Map `function` over the items of type `kind` in an op's arguments or results. Faster than a pytree."""
    return map_aggregate(arguments, lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf)


def find_each(kind: type | tuple[type, ...], arguments: Any) -> list[Any]:
    found, pending = [], [arguments]
    while pending:
        if isinstance(last := pending.pop(), (tuple, list)):
            pending += last[::-1]
        elif isinstance(last, dict):
            pending += reversed(last.values())
        elif isinstance(last, kind):
            found.append(last)
    return found


@cache
def _formals(op: OpOverload) -> list[tuple[str, Any, bool]]:
    return [(formal.name, formal.default_value, formal.kwarg_only) for formal in op._schema.arguments]


def bind(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with defaults filled in."""
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, (name, default, _) in enumerate(_formals(op))
    }


def split(op: OpOverload, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Bound arguments as positional and keyword-only ones."""
    keywords = {name: arguments[name] for name, _, is_keyword in _formals(op) if is_keyword}
    return [arguments[name] for name, _, is_keyword in _formals(op) if not is_keyword], keywords


@cache
def written(op: OpOverload) -> tuple[str, ...]:
    """The names of the arguments that the op writes to."""
    return tuple(
        formal.name for formal in op._schema.arguments if formal.alias_info and formal.alias_info.is_write
    )


@cache
def numbers(op: OpOverload) -> tuple[str, ...]:
    """The names of the arguments that are elements, as tensors or as numbers, and not sizes or options."""
    kinds = ("Tensor", "number", "Optional[Tensor]", "Optional[number]")
    return tuple(formal.name for formal in op._schema.arguments if str(formal.type) in kinds)


def is_extension(op: OpOverload) -> bool:
    """Whether the op is outside PyTorch's core, whose naming conventions it need not follow."""
    return op.namespace not in ("aten", "prims")


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the op only by calls to other ops. An extension's kernel may read memory."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_native = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    return is_native and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """The op that returns what an in-place or `out=` op writes."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(formal.name, str(formal.type)) for formal in overload._schema.arguments if not formal.is_out]

    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload_name) for overload_name in packet.overloads()] if packet else []
    return next(
        (
            overload
            for overload in overloads
            if not written(overload) and signature(overload) == signature(op)
        ),
        None,
    )
