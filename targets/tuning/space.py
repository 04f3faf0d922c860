"""The choices that a target's kernels offer, in one form for every backend.

A shape and a tiling are frozen dataclasses of the backend's own, which the tuner sees only as their fields.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.target import Target

from bridge.targets.backend import Backend
from bridge.targets.cpu.backend import CpuBackend
from bridge.targets.cpu.isa import isa_of
from bridge.targets.cpu.product import tiling as x86
from bridge.targets.cuda.backend import CudaBackend
from bridge.targets.cuda.product import tiling as cuda
from bridge.targets.kernel.code import ceil_div

Shape = Any
Tiling = Any


@dataclass(frozen=True)
class Space:
    backend: Callable[[Callable[[Shape], Tiling]], Backend]
    """The backend that asks this function for each tiling."""
    default: Callable[[Shape], Tiling]
    candidates: Callable[[Shape], Sequence[Tiling]]
    """The default first, then the most promising."""
    ranges: Callable[[Shape, Tiling], Mapping[str, bool]]
    """By field, whether the kernel is right with this value. It outlives any one list of candidates."""

    def tiling_from(self, shape: Shape, fields: Mapping[str, Any]) -> Tiling:
        """The tiling that a record describes. Raises ValueError unless it is safe to generate code from."""
        default = self.default(shape)
        for name, value in fields.items():
            if name not in vars(default):
                raise ValueError(f"this release has no choice named {name!r:.40}")
            if type(value) is not type(getattr(default, name)):
                raise ValueError(f"{name} cannot be {value!r:.40}")
        for field in dataclasses.fields(default):
            if field.name not in fields and field.default is dataclasses.MISSING:
                raise ValueError(f"{field.name} is missing")
        tiling, offered = type(default)(**fields), self.candidates(shape)
        if tiling not in offered:
            verdicts = self.ranges(shape, tiling)
            for name, value in fields.items():
                # A field with no stated range may have any value that a candidate has.
                if not verdicts.get(name, any(getattr(each, name) == value for each in offered)):
                    raise ValueError(f"{name} cannot be {value!r:.40} here")
        return tiling


def space_for(target: Target) -> Space | None:
    """None for a CPU that gets the portable lowering, which has no choices."""
    if target.kind.name == "cuda":
        return Space(
            functools.partial(CudaBackend, target), cuda.default_tiling, cuda.candidates, _cuda_ranges
        )
    isa = isa_of(target)
    if isa is None:
        return None
    return Space(functools.partial(CpuBackend, target, isa), x86.default_tiling, x86.candidates, _x86_ranges)


def _x86_ranges(shape: Shape, tiling: Tiling) -> dict[str, bool]:
    """A tile that spills registers is slow but right. The limits keep its code small."""
    if not isinstance(shape, x86.ProductShape):
        return dict.fromkeys(vars(tiling), False)
    return {
        "rows": 1 <= tiling.rows <= min(shape.rows, 16),
        "vectors": 1 <= tiling.vectors <= min(shape.vectors, 8),
        "blocks": 1 <= tiling.blocks <= ceil_div(shape.rows, max(tiling.rows, 1)),
        "unroll": 1 <= tiling.unroll <= 8,
    }


def _cuda_ranges(shape: Shape, tiling: Tiling) -> dict[str, bool]:
    if not isinstance(shape, cuda.ProductShape):
        return dict.fromkeys(vars(tiling), False)
    verdicts = {
        "warp_rows": tiling.warp_rows in (16, 32, 64),
        "warp_columns": tiling.warp_columns in (16, 32, 64),
        "rows": tiling.rows in [tiling.warp_rows * warps for warps in (1, 2, 4)],
        "columns": tiling.columns in [tiling.warp_columns * warps for warps in (1, 2)],
        "depth": tiling.depth in (32, 64, 128),
        "stages": 2 <= tiling.stages <= (4 if shape.arch >= cuda.TENSOR_CORE_ARCH else 2),
    }
    if all(verdicts.values()):
        verdicts["depth"] = cuda.fits(shape, tiling)
    return verdicts


def key_of(shape: Shape) -> dict[str, Any]:
    """A shape's fields. Those at their defaults are left out, so that adding a field changes no old key."""
    return {
        field.name: key_of(value) if dataclasses.is_dataclass(value) else _plain(value)
        for field in dataclasses.fields(shape)
        if (value := getattr(shape, field.name)) != field.default
    }


def _plain(value: Any) -> Any:
    """As JSON would give it back."""
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return value.item() if hasattr(value, "item") else value


def summary(value: Shape | Tiling) -> str:
    return " ".join(
        f"{name}={each}" for name, each in vars(value).items() if not dataclasses.is_dataclass(each)
    )
