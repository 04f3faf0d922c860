"""Sessions, from Python, from a loaded artifact and from the command line."""

import copy
import functools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import bridge
from bridge.cli import main
from bridge.runtime.machine import Machine
from tests.harness import can_run, updates_in_place
from tests.onnx_source.graphs import model_of, node
from tests.runtime.modules import X, dense, dense_answer

CODES = np.random.default_rng(0).integers(-127, 128, (50, 16), "int8")
TABLE = CODES.astype("float32") / 4


def source():
    """It adds the rows of its ids to those of the calls before, and returns them all, times the last id's."""
    nodes = [
        node("DequantizeLinear", ["codes", "scale"], ["table"]),
        node("Gather", ["table", "ids"], ["rows"]),
        node("Concat", ["past", "rows"], ["present"], axis=0),
        node("Gather", ["table", "gain"], ["gains"]),
        node("Mul", ["present", "gains"], ["y"]),
    ]
    feed = {"ids": np.array([0]), "gain": np.array(0), "past": TABLE}
    shapes, constants = (
        {"ids": ("tokens",), "past": ("seen", 16)},
        {"codes": CODES, "scale": np.float32(0.25)},
    )
    return model_of(nodes, feed, constants, ["y", "present"], shapes=shapes)


@functools.cache
def module():
    return bridge.from_onnx_quantized(source(), state=True)


@functools.cache
def growing():
    return bridge.compile(module())


def follow(session, seed, calls=5, most=4):
    rng, seen = np.random.default_rng(seed), []
    for _ in range(calls):
        ids, gain = rng.integers(50, size=rng.integers(1, most)), rng.integers(50, size=())
        seen += ids.tolist()
        np.testing.assert_array_equal(session(ids=ids, gain=gain), TABLE[seen] * TABLE[gain])
    return seen


def test_a_direct_call_points_to_sessions():
    for call in (lambda: growing()(np.array([1]), np.array(1)), lambda: growing().run_flat([])):
        with pytest.raises(bridge.InputError, match=r"session\(\)"):
            call()


def test_state_outgrows_its_memory_many_times_and_reset_empties_it():
    assert updates_in_place(module()) == [1]
    session = growing().session()
    assert len(follow(session, 0, calls=40, most=500)) > 5000
    session.reset()
    follow(session, 1)


def test_sessions_on_threads_are_independent():
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: follow(growing().session(), seed, calls=200), range(8)))


@pytest.mark.parametrize(("ids", "gain"), [([3, 50], 0), ([3, 4], 50), ([[3]], 0)])
def test_a_call_that_fails_leaves_the_state_as_it_was(ids, gain):
    session = growing().session()
    seen = follow(session, 0)
    with pytest.raises(bridge.InputError):
        session(np.array(ids), np.array(gain))
    np.testing.assert_array_equal(session(np.array([7]), np.array(1)), TABLE[[*seen, 7]] * TABLE[1])


def test_a_session_outlives_its_model_and_is_not_copied():
    session = pickle.loads(pickle.dumps(growing())).session()
    follow(session, 0)
    with pytest.raises(bridge.InputError, match="cannot be copied"):
        copy.deepcopy(session)


def test_a_model_with_no_state_has_sessions_too():
    session = dense().session()
    session.reset()
    np.testing.assert_array_equal(session(X), dense_answer(X))


@pytest.mark.skipif(not can_run("avx2"), reason="needs an x86 CPU")
@pytest.mark.parametrize("target", ["llvm -mcpu=x86-64", ["llvm -mcpu=x86-64", "llvm -mcpu=x86-64-v3"]])
def test_other_targets(target):
    follow(bridge.compile(module(), target).session(), 0)


def test_a_loaded_artifact_needs_neither_pytorch_nor_tvm(tmp_path):
    growing().save(tmp_path / "model.tar")
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'tvm', 'tvm_ffi']));"
        "import bridge, numpy as np; session = bridge.load(sys.argv[1]).session();"
        "print([session(np.array([n]), np.array(0)) for n in (1, 2)][1][:, 0].tolist())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path / "model.tar"], env=os.environ, text=True
    )
    assert output.strip() == str((TABLE[1:3, 0] * TABLE[0, 0]).tolist())


def test_the_commands_make_a_first_call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(source(), "model.onnx")
    np.savez("x.npz", ids=np.array([4, 5]), gain=np.array(2))
    assert main(["compile", "model.onnx", "--state", "-o", "model.tar"]) == 0
    assert main(["run", "model.tar", "-i", "x.npz", "-o", "y.npz", "--print-time", "--profile"]) == 0
    np.testing.assert_array_equal(np.load("y.npz")["output_0"], TABLE[4:6] * TABLE[2])
    assert main(["benchmark", "model.tar", "--seconds", "0.05"]) == 0
    capsys.readouterr()
    assert main(["inspect", "model.tar"]) == 0
    assert "state      'past'" in capsys.readouterr().out
    assert main(["compile", "model.onnx", "--state", "past"]) == 4
    assert "--state h=next_h" in capsys.readouterr().err


def test_a_pool_takes_no_state():
    with pytest.raises(bridge.TargetError, match="keeps state"):
        Machine(None, 1).load(growing()._artifact, [])


def test_relay_takes_no_state():
    with pytest.raises(bridge.UnsupportedModelError, match="keeps state"):
        bridge.to_relay(module())
