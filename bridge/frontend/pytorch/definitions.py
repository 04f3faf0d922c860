"""Record a user's definition in the place of its op, and check its results against the op's schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from bridge.frontend.pytorch import kernel_check, schemas
from bridge.frontend.pytorch.read_guard import ReadGuard
from bridge.frontend.pytorch.tape import Tape, unrecorded
from bridge.relay_ops.errors import UnsupportedModelError, cause_of

_SCALARS = {"int": (int,), "float": (float, int), "bool": (bool,), "number": (int, float), "str": (str,)}


def expand(
    tape: Tape,
    op: OpOverload,
    definition: Callable[..., Any],
    arguments: dict[str, Any],
    modes: tuple[ReadGuard, TorchDispatchMode],
) -> Any:
    """Run the definition under `modes`, as the model's own code is. Refuse it if the op's kernel disagrees."""
    # Only the first call of the model computes the example's values.
    kernel = None if tape.is_repeating else kernel_check.run_kernel(tape, op, arguments)
    line, (guard, recorder) = tape.line, modes
    # PyTorch disables function modes inside an op.
    with torch._C._EnableTorchFunction(), guard, recorder, tape.asked_by(model=True):
        result = _call(op, definition, arguments)
    tape.line = line
    if kernel and (reason := kernel_check.disagreement(tape, kernel, result, arguments)):
        tape.refuse(reason)
    return result


def _call(op: OpOverload, definition: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The definition's results, in the form that the op's schema declares.

    Tensors that the schema does not mark as aliased are copied on the way in and out. So a definition may
    work in place, or return an argument, without the model seeing a write that the op would not make.
    """
    given = {formal.name: _prepared(formal, arguments[formal.name]) for formal in op._schema.arguments}
    args, kwargs = schemas.split(op, given)
    try:
        result = definition(*args, **kwargs)
    except UnsupportedModelError:
        raise
    except Exception as error:  # It is the user's code.
        raise UnsupportedModelError(
            f"its definition raises {type(error).__name__}: {cause_of(error)}; it must stand in for {op._schema}"
        ) from error
    formals = op._schema.returns
    if not formals:
        return None  # `lambda x: x.mul_(2)` returns a tensor without meaning to.
    results = result if len(formals) > 1 and isinstance(result, tuple | list) else [result]
    if len(results) != len(formals) or not all(map(_has_type, results, (formal.type for formal in formals))):
        raise UnsupportedModelError(
            f"its definition returns {_spelled(result)}; it must stand in for {op._schema}"
        )
    copies = tuple(map(_unaliased, formals, results))
    return copies if len(formals) > 1 else copies[0]


def _prepared(formal: torch._C.Argument, value: Any) -> Any:
    # A schema gives a default dtype as its number.
    if isinstance(value, int) and "ScalarType" in str(formal.real_type):
        return unrecorded(torch.ops.aten.empty.memory_format)([0], dtype=value).dtype
    return _unaliased(formal, value)


def _unaliased(formal: torch._C.Argument, value: Any) -> Any:
    return value if formal.alias_info else tree_map_only(Tensor, Tensor.clone, value)


def _has_type(value: Any, declared: Any) -> bool:
    if isinstance(declared, torch._C.OptionalType):
        return value is None or _has_type(value, declared.getElementType())
    if isinstance(declared, torch._C.ListType):
        element = declared.getElementType()
        return isinstance(value, list | tuple) and all(_has_type(item, element) for item in value)
    is_tensor = isinstance(declared, torch._C.TensorType)
    return isinstance(value, Tensor if is_tensor else _SCALARS.get(str(declared), object))


def _spelled(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(_spelled, result))})"
    return "None" if result is None else type(result).__name__
