"""Give each call the number of threads that its model asks for.

TVM keeps one pool for each calling thread. A pool is sized when it is first used and can never grow,
though a call may use fewer of its workers. Configuring it changes the caller's CPU affinity.
"""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

import tvm

from bridge.relay_ops.errors import InputError
from bridge.targets import host

_SHARE_ALL_CPUS = -3  # Pinned workers would collide with those of other callers and other processes.


def thread_count(asked: int | None) -> int:
    """`asked`, else TVM_NUM_THREADS, else the physical cores; never more than the CPUs we may use."""
    if asked is None:
        setting = os.environ.get("TVM_NUM_THREADS", "").strip()
        if setting and not setting.isdecimal():
            raise InputError(f"TVM_NUM_THREADS must be a whole number, not {setting!r}.")
        asked = int(setting or 0) or host.physical_cores()
    if not isinstance(asked, Integral) or asked < 1:
        raise InputError(f"The number of threads must be a positive integer, not {asked!r}.")
    available = len(host.allowed_cpus())
    if asked > available:
        warnings.warn(f"Using {available} threads, not {asked}: one for each CPU allowed.", stacklevel=3)
    return min(int(asked), available)


class _Pool(threading.local):
    """The state of the calling thread's pool."""

    active = 0
    """How many threads a parallel loop uses now."""
    capacity: int | None = None
    overflow_thread: ThreadPoolExecutor | None = None
    """A thread with a larger pool, for the calls that this one's is too small for."""


_pool = _Pool()


def run_on(threads: int, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if _pool.active != threads:
        if _pool.capacity is None:
            # Leave room for other models, except where a server has many threads or processes.
            roomy = (
                threading.current_thread() is threading.main_thread() and "TVM_NUM_THREADS" not in os.environ
            )
            _start(max(threads, len(host.allowed_cpus())) if roomy else threads)
        if threads > (_pool.capacity or 0):
            if _pool.overflow_thread is None:
                size = max(threads, len(host.allowed_cpus()))
                _pool.overflow_thread = ThreadPoolExecutor(1, "bridge", initializer=_start, initargs=(size,))
            return _pool.overflow_thread.submit(run_on, threads, function, arguments).result()
        # With a list of one CPU, TVM runs parallel loops in a way that drops their errors.
        _configure(threads, host.allowed_cpus() * 2)
    return function(*arguments)


def _start(size: int) -> None:
    _configure(size, (host.allowed_cpus() * size)[:size])
    # Smaller than we asked for if other code in this thread has used TVM already.
    _pool.capacity, _pool.active = tvm.runtime.num_threads(), 0


def _configure(threads: int, cpus: list[int]) -> None:
    mask = host.allowed_cpus()
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CPUS, threads, list(map(str, cpus)))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, mask)
    _pool.active = threads


def _abandon_pool() -> None:
    """A forked child inherits the pool without its workers, and would wait for them for ever."""
    if _pool.capacity is not None:
        _pool.active, _pool.capacity, _pool.overflow_thread = 0, 0, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_pool)
