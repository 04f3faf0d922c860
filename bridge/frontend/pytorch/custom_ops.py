"""`register_op`, and the definitions that users have registered with it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from bridge.frontend import IMPORTING
from bridge.frontend.pytorch import schemas
from bridge.frontend.pytorch.primitives import PRIMITIVES
from bridge.frontend.pytorch.rules import RULES
from bridge.relay_ops.errors import InputError

DEFINITIONS: dict[str, Callable[..., Any]] = {}
"""Keyed by "namespace::op" or "namespace::op.overload", since the op may not exist yet."""
_NAME = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?", re.ASCII)


def register_op(name: Any, definition: Callable[..., Any]) -> None:
    """Say what a `torch.library` op computes, in PyTorch's own ops, so that models that call it import.

    Args:
        name: "namespace::op" for all of its overloads, "namespace::op.overload" for one, or the op itself.
            The op need not exist yet. A later registration replaces an earlier one.
        definition: A function that can stand in for the op. It gets all of the op's arguments, with defaults
            filled in and quantized tensors as they are, and the keyword-only ones by name.
    """
    text = _name_of(name)
    if not _NAME.fullmatch(text):
        respelled = text.removeprefix("torch.ops.").replace(".", "::", 1)
        example = respelled if _NAME.fullmatch(respelled) else "mine::wave"
        raise InputError(f'{text!r} is not the name of an op; give its namespace and name, as in "{example}"')
    if not callable(definition):
        raise InputError(
            f"the definition of {text} is a {type(definition).__name__}; give a function of the op's arguments"
        )
    ops = _existing_overloads(text)
    if text.startswith("aten::") and not ops:
        raise InputError(f"PyTorch has no op {text}; check its spelling, or use a namespace of your own")
    if any(map(_is_converted, ops)):
        raise InputError(
            f"{text} is converted already, and cannot be redefined; to compute something else, "
            "have the model call a torch.library op of your own, and register that"
        )
    with IMPORTING:  # An import in another thread must see one definition throughout.
        for overload in [key for key in DEFINITIONS if key.startswith(f"{text}.")]:
            del DEFINITIONS[overload]
        DEFINITIONS[text] = definition


def definition_of(op: OpOverload) -> Callable[..., Any] | None:
    if not DEFINITIONS:
        return None
    # An `out=` overload takes one more argument, so the op's own definition cannot serve it.
    is_out_form = any(formal.is_out for formal in op._schema.arguments) and schemas.functional_form(op)
    return DEFINITIONS.get(_name_of(op), None if is_out_form else DEFINITIONS.get(op._schema.name))


def name_to_register(op: OpOverload) -> str | None:
    """The shortest name under which `register_op` accepts a definition of this op, if there is one."""
    names = (op.name(), _name_of(op))
    return next((name for name in names if not any(map(_is_converted, _existing_overloads(name)))), None)


def _name_of(op: Any) -> str:
    if isinstance(op, str):
        return op
    if isinstance(op, OpOverload):
        return f"{op._schema.name}.{op._overloadname}"
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, torch.library.CustomOpDef):
        return op._qualname
    raise InputError(
        f'a {type(op).__name__} is not an op; give a name such as "mine::wave", or torch.ops.mine.wave'
    )


def _existing_overloads(text: str) -> list[OpOverload]:
    namespace, _, rest = text.partition("::")
    name, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    return [getattr(packet, found) for found in packet.overloads() if overload in ("", found)]


def _is_converted(op: OpOverload) -> bool:
    """Whether the recorder relies on its own handling of the op. A decomposition may be overridden."""
    op = (schemas.written(op) and schemas.functional_form(op)) or op
    is_structural = op.namespace == "aten" and (op.is_view or schemas.is_composite(op))
    return op in RULES or op in PRIMITIVES or is_structural
