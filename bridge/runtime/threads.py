"""How many threads a call uses. c/api/threads.c follows the same rules."""

import os
import warnings
from numbers import Integral

from bridge.relay_ops.errors import InputError
from bridge.targets import host


def thread_count(asked: int | None) -> int:
    """`asked`, else TVM_NUM_THREADS, else OMP_NUM_THREADS, else the cores; never more than the CPUs we may use."""
    available = len(host.allowed_cpus())
    if asked is None:
        setting = os.environ.get("TVM_NUM_THREADS", "").strip()
        if setting and not setting.isdecimal():
            raise InputError(f"TVM_NUM_THREADS must be a whole number, not {setting!r}.")
        asked = int(setting or 0) or min(_openmp_threads(), available) or host.physical_cores()
    if not isinstance(asked, Integral) or asked < 1:
        raise InputError(f"The number of threads must be a positive integer, not {asked!r}.")
    if asked > available:
        warnings.warn(f"Using {available} threads, not {asked}: one for each CPU allowed.", stacklevel=3)
    return min(int(asked), available)


def _openmp_threads() -> int:
    """The variable may list a count for each level of nesting. It is set for others, so a bad one is ignored."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0
