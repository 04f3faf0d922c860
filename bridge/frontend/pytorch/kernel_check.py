"""Compare a user's definition of an op with the op's own kernel, on the example input."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from bridge.frontend.pytorch import schemas
from bridge.frontend.pytorch.tape import Tape, unrecorded
from bridge.frontend.pytorch.values import dtype_name

_TOLERANCE, _NOISE = 0.01, 1e-5
"""How far a float may be from the kernel's: a share of the kernel's largest result, plus an absolute amount."""
_OUTLIERS = 0.01
"""The share of elements that may be further off, since rounding can move one across a discontinuity."""


class KernelRun(NamedTuple):
    result: Any
    arguments: dict[str, Any]
    """As the kernel left them."""


@unrecorded
def run_kernel(tape: Tape, op: OpOverload, arguments: dict[str, Any]) -> KernelRun | None:
    """Run the op on copies of the example, or else on meta tensors for shapes alone. None if neither works."""
    is_quantized = any(x.is_quantized for x in schemas.find_each(Tensor, arguments))
    for device in ["cpu"] if is_quantized else ["cpu", "meta"]:  # A meta tensor has no scale.
        copies = tree_map_only(
            Tensor, lambda x, to=device: tape.example(x).to(to, copy=True), dict(tape.at_example(arguments))
        )
        args, kwargs = schemas.split(op, copies)
        # There may be no kernel for these tensors, or one that rejects them with any exception.
        with contextlib.suppress(Exception), torch.random.fork_rng([]):
            return KernelRun(op(*args, **kwargs), copies)
    return None


@unrecorded
def disagreement(tape: Tape, kernel: KernelRun, result: Any, arguments: dict[str, Any]) -> str | None:
    """Why the definition's results, or the arguments as it left them, cannot be the kernel's."""
    ours, theirs = tree_leaves(result), tree_leaves(kernel.result)
    if len(ours) != len(theirs):
        return _refusal("the number of results", f"{len(ours)}, not {len(theirs)}")
    pairs = [
        (f"result {index}" if len(ours) > 1 else "the result", *pair)
        for index, pair in enumerate(zip(ours, theirs, strict=True))
    ]
    for name, value in arguments.items():
        tensors = (schemas.find_each(Tensor, tree) for tree in (value, kernel.arguments[name]))
        what = f"what it leaves in {name!r}"
        pairs += [(what, actual, expected) for actual, expected in zip(*tensors, strict=True)]
    for what, actual, expected in pairs:
        if isinstance(actual, Tensor) and isinstance(expected, Tensor):
            if found := _difference(tape.example(actual), expected):
                return _refusal(what, found)
        elif not _is_same_scalar(actual, expected):
            shown = ("a tensor" if isinstance(x, Tensor) else repr(x) for x in (actual, expected))
            return _refusal(what, ", not ".join(shown))
    return None


def _refusal(what: str, difference: str) -> str:
    return f"its definition and its kernel disagree on {what}: {difference}; correct the definition"


def _is_same_scalar(actual: Any, expected: Any) -> bool:
    if isinstance(actual, float | int) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=_NOISE)
    return not (isinstance(actual, Tensor) or isinstance(expected, Tensor)) and actual == expected


def _difference(actual: Tensor, expected: Tensor) -> str | None:
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, not {list(expected.shape)}"
    # A float result may stand for a quantized one: it gets a scale where it needs one.
    is_unrounded = expected.is_quantized and actual.dtype == torch.float32
    if not is_unrounded and _type_of(actual) != _type_of(expected):
        return f"{_type_of(actual)}, not {_type_of(expected)}"
    if expected.is_meta or not expected.numel():
        return None
    ours, theirs = (_real_values(x) for x in (actual, expected))
    is_far = ~torch.isclose(ours, theirs, rtol=0, atol=_tolerance(expected, theirs), equal_nan=True)
    if is_far.sum() <= _OUTLIERS * is_far.numel():
        return None
    worst = torch.where(is_far, (ours - theirs).abs(), 0).argmax()
    rounding = f" ({_type_of(expected)})" if is_unrounded else ""
    return (
        f"{int(is_far.sum())} of {is_far.numel()} values on the example, "
        f"as in {ours[worst]:.4g}, not {theirs[worst]:.4g}{rounding}"
    )


class _ElementType(NamedTuple):
    dtype: torch.dtype
    scale: np.float32 | None = None
    zero_point: int | None = None

    def __str__(self) -> str:
        codes = "" if self.scale is None else f" with scale {self.scale!s} and zero point {self.zero_point}"
        return dtype_name(self.dtype) + codes


def _type_of(x: Tensor) -> _ElementType:
    if x.is_quantized and x.qscheme() == torch.per_tensor_affine:
        return _ElementType(x.dtype, np.float32(x.q_scale()), x.q_zero_point())
    return _ElementType(x.dtype)


def _real_values(x: Tensor) -> Tensor:
    values = x.dequantize() if x.is_quantized else x
    return values.flatten().to(torch.cdouble if x.is_complex() else torch.double)


def _tolerance(expected: Tensor, values: Tensor) -> float:
    if not (expected.is_quantized or expected.is_floating_point() or expected.is_complex()):
        return 1.0 if expected.dtype in (torch.uint8, torch.int8) else 0.0  # Bytes may be codes.
    tolerance = _TOLERANCE * float(values.abs().nan_to_num(0, 0, 0).max()) + _NOISE
    if not expected.is_quantized:
        return tolerance
    is_per_tensor = expected.qscheme() == torch.per_tensor_affine
    return tolerance + (expected.q_scale() if is_per_tensor else float(expected.q_per_channel_scales().max()))
