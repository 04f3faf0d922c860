import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import bridge
from bridge.runtime.native import NativeEngine
from bridge.runtime.threads import thread_count
from bridge.runtime.tvm_threads import run_on
from bridge.targets import host
from tests.harness import artifact_of, build_for
from tests.runtime.modules import ROWS, X, dense, dense_answer, large, large_answer, large_module, module

two_cpus = pytest.mark.skipif(len(host.allowed_cpus()) < 2, reason="needs two CPUs")


def in_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def threads_seen(*counts):
    return [run_on(count, tvm.runtime.num_threads, ()) for count in counts]


def test_the_default_is_the_physical_cores_or_the_environments(monkeypatch):
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert thread_count(None) == host.physical_cores()
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    assert thread_count(None) == 1
    monkeypatch.setenv("TVM_NUM_THREADS", "many")
    with pytest.raises(bridge.InputError, match="TVM_NUM_THREADS"):
        thread_count(None)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_bad_counts_are_refused(count):
    with pytest.raises(bridge.InputError, match="positive integer"):
        thread_count(count)


def test_more_threads_than_cpus_are_not_used():
    with pytest.warns(UserWarning, match="not 10000"):
        assert thread_count(10000) == len(host.allowed_cpus())


@two_cpus
def test_different_counts_coexist():
    assert threads_seen(1, 2, 1, 2) == [1, 2, 1, 2]
    assert in_new_thread(lambda: threads_seen(1, 2, 1)) == [1, 2, 1]


@two_cpus
def test_a_pool_that_other_code_started_small_does_not_limit_us():
    def after_other_code():
        tvm.get_global_func("runtime.config_threadpool")(-3, 1, [str(host.allowed_cpus()[0])])
        os.sched_setaffinity(0, mask)
        return threads_seen(2)

    mask = host.allowed_cpus()
    assert in_new_thread(after_other_code) == [2]


@two_cpus
def test_workers_stay_within_the_mask_and_the_caller_keeps_its_own():
    def masks(mask, threads):
        os.sched_setaffinity(0, mask)
        before = set(os.listdir("/proc/self/task"))
        threads_seen(threads)
        workers = set(os.listdir("/proc/self/task")) - before
        return [os.sched_getaffinity(int(thread)) for thread in (threading.get_native_id(), *workers)]

    first, every = {host.allowed_cpus()[0]}, set(host.allowed_cpus())
    assert in_new_thread(lambda: masks(first, 2)) == [first, first]
    assert in_new_thread(lambda: masks(every, 1)) == [every]


def test_calls_from_several_threads_keep_their_results_apart():
    def many_calls(index):
        x = np.roll(X, index)
        expected = dense_answer(x)
        return all(np.array_equal(compiled(x), expected) for _ in range(100))

    compiled = dense()
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(many_calls, range(6)))


@two_cpus
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_workers():
    def child():
        os._exit(0 if np.array_equal(compiled(x), x + x) else 1)

    x = np.ones((512, 512), "float32")
    compiled = bridge.compile(module({"x": (x.shape, "float32")}, lambda x: x + x), threads=2)
    compiled(x)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


@pytest.mark.parametrize("count", [2, 3, 7, 32])
@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_the_pool_of_a_larger_machine(isa, count):
    """With more threads than cores, workers come late or never, and are descheduled in mid-task."""

    def many_calls(index):
        x = np.roll(ROWS, index)
        expected = large_answer(x)
        return all(np.array_equal(engine.run([x], count)[0], expected) for _ in range(20))

    engine = NativeEngine(artifact_of(build_for(isa, large_module())))
    with ThreadPoolExecutor(3) as threads:
        assert many_calls(0) and all(threads.map(many_calls, range(3)))


@two_cpus
def test_a_tvm_host_lends_its_own_threads():
    def workers_started():
        machine = large().new_machine()
        before = len(os.listdir("/proc/self/task"))
        result = machine["main"](tvm.runtime.tensor(ROWS))
        np.testing.assert_array_equal(result.numpy(), large_answer(ROWS))
        return len(os.listdir("/proc/self/task")) - before

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_NUM_THREADS", "2")
        assert in_new_thread(workers_started) == 1
