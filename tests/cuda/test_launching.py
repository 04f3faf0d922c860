"""How a call uses cards, streams and graphs. Each scenario runs in the shim's process."""

import ctypes
import functools
import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bridge.relay_ops.errors import InputError, TargetError
from tests.cuda import programs
from tests.cuda.programs import ORDER, SUMS, TABLE, X
from tests.cuda.shim.stand_in_torch import Torch

same = functools.partial(np.testing.assert_array_equal, strict=True)


def in_shim(*builders):
    """Makes a test of a scenario, which takes the `Shim`, a stand-in for torch, and each builder's model."""

    def decorate(scenario):
        def run(shim, *artifacts):
            importlib.import_module("tvm")  # It would take the stand-in for the real thing.
            with Torch(shim) as torch:
                scenario(shim, torch, *map(shim.model, artifacts))

        return lambda shim: shim.call(run, *(build() for build in builders))

    return decorate


@in_shim(programs.sums)
def test_a_call_only_queues_work_on_the_callers_stream(shim, torch, model):
    streams = [shim.driver.shim_new_stream(0) for _ in range(2)]
    model(X)
    waits, results = shim.counts.waits, []
    for gain, torch.streams[0] in enumerate(streams, 1):
        results.append(model(torch.upload(gain * X)))
        assert shim.driver.shim_waiting_on(ctypes.c_void_p(torch.streams[0])) > 6
    assert shim.counts.waits == waits
    for gain, torch.streams[0] in reversed(list(enumerate(streams, 1))):
        same(torch.download(results[gain - 1]), gain * SUMS)


@in_shim(programs.sums)
def test_it_runs_on_its_inputs_card_and_leaves_the_current_one(shim, torch, model):
    for current, card in [(0, 1), (1, 0), (1, 1)]:
        shim.driver.cudaSetDevice(current)
        result = model(torch.upload(X, card))
        assert result.device.index == card
        same(torch.download(result), SUMS)
        same(model(X), SUMS)
        assert shim.current_card() == current
    shim.driver.cuCtxSetCurrent(ctypes.c_long(0))
    model(X)
    assert shim.current_card() is None


@in_shim(programs.sums)
def test_a_static_model_is_replayed_as_one_graph(shim, torch, model):
    for _ in range(3):
        model(X)
    with shim.counting() as counted:
        same(model(2 * X), 2 * SUMS)
    assert (counted.launches, counted.graphs_built, counted.graph_launches, counted.nodes_changed) == (
        0,
        0,
        1,
        0,
    )
    with shim.counting() as counted:
        results = [model(torch.upload(gain * X)) for gain in range(5)]
    assert (counted.launches, counted.graphs_built, counted.graph_launches, counted.nodes_changed) == (
        0,
        0,
        5,
        10,
    )
    for gain, result in enumerate(results):
        same(torch.download(result), gain * SUMS)


@in_shim(lambda: programs.sums(is_open=True))
def test_sizes_that_change_give_right_answers_and_few_graphs(shim, torch, model):
    with shim.counting() as counted:
        for rows in [3, 3, 3, 300, 0, 300, 300, 300, 2] * 3:
            x = np.resize(X, (rows, 6))
            same(model(x), functools.reduce(np.cumsum, [0, 1] * 3, x))
    assert counted.graphs_built == 1 and counted.graph_launches > 6


@in_shim(programs.gathers)
def test_index_checks_cost_one_wait_which_ends_before_the_work_does(shim, torch, model):
    model(X)
    torch.streams[0] = shim.driver.shim_new_stream(0)
    with shim.counting() as counted:
        result = model(torch.upload(X))
    assert counted.waits == 1 and shim.driver.shim_waiting_on(ctypes.c_void_p(torch.streams[0])) >= 6
    expected = functools.reduce(np.cumsum, [0, 1] * 3, ORDER[ORDER[ORDER[X]]])
    same(torch.download(result), expected)
    for _ in range(4):  # In a graph too.
        with pytest.raises(InputError, match="5 entries"):
            model(torch.upload(X + 1))
        same(model(X), expected)


@in_shim(programs.sums)
def test_a_tensor_that_is_not_aligned(shim, torch, model):
    same(torch.download(model(torch.upload(X, skipped=8))), SUMS)


@in_shim(programs.sums)
def test_other_libraries_tensors_pass_by_dlpack(shim, torch, model):
    import tvm

    (resident,) = model.resident([X])
    same(model(resident).numpy(), SUMS)
    result = model(tvm.runtime.tensor(3 * X, tvm.cuda(1)))
    assert result.device == tvm.cuda(1)
    for gain in range(20):  # Their memory must not be that of a result which is still held.
        model(tvm.runtime.tensor(gain * X, tvm.cuda(1)))
    same(tvm.runtime.from_dlpack(result).numpy(), 3 * SUMS)


@in_shim(programs.sums)
def test_threads_share_a_model(shim, torch, model):
    with ThreadPoolExecutor(4) as pool:
        for gain, result in enumerate(pool.map(lambda gain: model(gain * X), range(40))):
            same(result, gain * SUMS)


@in_shim(programs.growing)
def test_a_session_follows_its_caller_from_stream_to_stream(shim, torch, model):
    session, seen, results = model.session(), [], []
    for step in range(40):
        torch.streams[1] = shim.driver.shim_new_stream(1)
        seen += (ids := [step, 49 - step, 7])
        results.append(session(torch.upload(np.array(ids), 1), torch.upload(np.array(3), 1)))
    same(torch.download(results[-1]), TABLE[seen] * TABLE[3])
    with pytest.raises(InputError, match="state is on card 1"):
        session(torch.upload(np.array([1])), torch.upload(np.array(3)))
    with pytest.raises(InputError, match=r"on the cards \[0, 1\]"):
        session(torch.upload(np.array([1])), torch.upload(np.array(3), 1))
    with pytest.raises(InputError, match="50 entries"):
        session(np.array([1]), np.array(50))
    same(session(np.array([2]), np.array(4)), TABLE[[*seen, 2]] * TABLE[4])


@in_shim(programs.sums)
def test_a_stream_that_is_being_captured_is_refused(shim, torch, model):
    torch.streams[0] = shim.driver.shim_new_stream(0)
    x = torch.upload(X)
    shim.driver.shim_set_capturing(ctypes.c_void_p(torch.streams[0]), 1)
    with pytest.raises(InputError, match="being captured"):
        model(x)
    same(model(X), SUMS)


@in_shim(lambda: programs.sums(is_open=True))
def test_a_full_card_is_an_error_that_passes(shim, torch, model):
    model(X)
    shim.driver.shim_limit_memory(ctypes.c_long(10_000))
    with pytest.raises(MemoryError, match="card's memory is full"):
        model(np.resize(X, (1000, 6)))
    same(model(X), SUMS)


@in_shim(programs.sums)
def test_a_forked_child_is_told_why_it_cannot_run(shim, torch, model):
    model(X)
    if not (child := os.fork()):
        try:
            model(X)
        except TargetError as error:
            model._engine = None
            os._exit(7 if "forked child" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    same(model(X), SUMS)


@in_shim(programs.sums)
def test_timings_come_from_the_card(shim, torch, model):
    from bridge.runtime.machine import Machine
    from bridge.runtime.profile import profile

    # By the shim's clock, a launch of one block takes a little over 2 microseconds.
    times = [seconds for _, seconds in profile(model, model.resident([X]), 0.01)]
    np.testing.assert_allclose(times, [2e-6] * 6, rtol=0.05)
    assert model.benchmark(X, seconds=0.01, warmup=0).median_ms > 0
    machine = Machine(None, None)
    number = machine.load(model._artifact, [X])
    same(machine.outputs(number)[0], SUMS)
    np.testing.assert_allclose(machine.time(number, 2, 3), [12e-6] * 2, rtol=0.05)
