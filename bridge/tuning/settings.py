"""How long to tune, and where and how to measure."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from bridge.relay_ops.errors import InputError
from bridge.runtime.pool import Pool

_MOST = 10**6


@dataclass(frozen=True)
class Settings:
    trials: int
    seconds: float | None
    early_stopping: int | None
    number: int
    repeat: int
    timeout: float
    threads: int | None
    pool: Pool | None

    def __post_init__(self) -> None:
        optional = ("seconds", "early_stopping", "threads")
        for name, value in vars(self).items():
            if name == "pool" or (value is None and name in optional):
                continue
            is_time = name in ("seconds", "timeout")
            most = math.inf if name in ("trials", "early_stopping") else _MOST
            if (
                isinstance(value, bool)
                or not isinstance(value, Real if is_time else Integral)
                or not 0 < float(value) <= most
            ):
                kind = "number of seconds" if is_time else "integer"
                limit = f" up to {_MOST:,}" if most == _MOST else ""
                raise InputError(f"{name} must be a positive {kind}{limit}, not {value!r}.")
