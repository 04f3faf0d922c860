"""Give each call in TVM's virtual machine the number of threads that its model asks for.

TVM keeps one pool for each calling thread. A pool is sized when it is first used and can never grow,
though a call may use fewer of its workers. Configuring it changes the caller's CPU affinity.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm

from bridge.targets import host

_SHARE_ALL_CPUS = -3  # Pinned workers would collide with those of other callers and other processes.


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
