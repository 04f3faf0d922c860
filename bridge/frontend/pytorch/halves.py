"""bfloat16 and float16. The model's handles have those dtypes, and the values behind them are float32.

So an op gets float32 handles for the same values, and its results get the dtype that PyTorch would give them.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from bridge.frontend.pytorch.open_tensors import twin_of
from bridge.frontend.pytorch.schemas import find_each, map_each
from bridge.frontend.pytorch.tape import Tape
from bridge.frontend.pytorch.values import HALVES

_PROMOTING = {"cat", "stack", "floor_divide", "rsub", "where"}
"""These promote their operands as pointwise ops do. Any other op follows its first tensor."""
_NOT_PROMOTING = {"copy", "masked_fill"}
_KEEPING_NUMBERS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max", "hardtanh", "threshold"),
    *("masked_fill", "fill", "full", "full_like", "new_full", "constant_pad_nd", "scatter", "nan_to_num"),
}
"""These store or compare a number as it is in the tensor's dtype, so that `x == 0.1` finds a stored 0.1."""


def are_among(arguments: dict[str, Any]) -> bool:
    found = find_each((Tensor, torch.dtype), arguments)
    return any(getattr(each, "dtype", each) in HALVES for each in found)


def result_dtype(op: OpOverload, arguments: dict[str, Any]) -> torch.dtype:
    """That of the op's floating results."""
    if asked := [dtype for dtype in find_each(torch.dtype, arguments) if dtype.is_floating_point]:
        return asked[0]
    name, tensors = op.overloadpacket.__name__, find_each(Tensor, arguments)
    if name in _PROMOTING or (torch.Tag.pointwise in op.tags and name not in _NOT_PROMOTING):
        floats = [x for x in tensors if x.dtype.is_floating_point]
        return functools.reduce(
            torch.promote_types, (x.dtype for x in [x for x in floats if x.ndim] or floats)
        )
    return tensors[0].dtype


@contextlib.contextmanager
def computing_in(tape: Tape, dtype: torch.dtype) -> Iterator[None]:
    outer, tape.half = tape.half, str(dtype).removeprefix("torch.") if dtype in HALVES else ""
    try:
        yield
    finally:
        tape.half = outer


def widened(tape: Tape, op: OpOverload, arguments: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The arguments in float32, for an op whose results have `dtype`."""
    name = op.overloadpacket.__name__
    if dtype in HALVES and name == "nan_to_num":
        largest = torch.finfo(dtype).max
        defaults = {"posinf": largest, "neginf": -largest}
        arguments = arguments | {key: value for key, value in defaults.items() if arguments[key] is None}
    if dtype in HALVES and name in _KEEPING_NUMBERS:
        arguments = arguments | {
            formal.name: _rounded(arguments[formal.name], dtype)
            for formal in op._schema.arguments
            if "number" in str(formal.type) or "float" in str(formal.type)
        }

    def widen(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALVES else x
        return _as(tape, x, torch.float32) if x.dtype in HALVES else x

    return dict(map_each((Tensor, torch.dtype), widen, arguments))


def narrowed(tape: Tape, results: Any, dtype: torch.dtype) -> Any:
    if dtype not in HALVES:
        return results
    return map_each(Tensor, lambda x: _as(tape, x, dtype) if x.dtype == torch.float32 else x, results)


def _as(tape: Tape, x: Tensor, dtype: torch.dtype) -> Tensor:
    if not tape.memory.is_traced(x):
        converted = x.to(dtype)
        tape.packed.follow([x], converted)
        return converted
    strides = torch.ops.aten.empty_like(twin_of(x)).stride()
    return tape.handle(tape.value(x), strides=strides, dtype=dtype)


def _rounded(number: Any, dtype: torch.dtype) -> Any:
    if type(number) not in (int, float) or not math.isfinite(number):
        return number
    return torch.tensor(float(number), dtype=torch.float64).to(dtype).item()
