"""Command lines from TVM 0.19, and machines that are set up in other ways than ours."""

import os
import resource
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import bridge
from bridge.cli import main
from tests.onnx_source.graphs import model_of, node

X = np.ones((1, 32), "uint8")


def save_dense(batch):
    nodes = [node("MatMulInteger", ["x", "w"], ["y"], name="dense")]
    onnx.save(model_of(nodes, {"x": X}, {"w": np.ones((32, 8), "int8")}, shapes={"x": [batch, 32]}), "m.onnx")


def test_flags_that_steered_relay(tvmc, capsys):
    save_dense(1)
    assert "Warning" not in tvmc("compile -O 3 --target 'llvm -keys=cpu' m.onnx").err
    assert "--desired-layout NHWC has no effect" in tvmc("compile --desired-layout NHWC m.onnx").err
    for flag in ("--executor aot", "--unheard-of 1"):
        with pytest.raises(SystemExit, match="2"):
            main(shlex.split(f"compile {flag} m.onnx"))
        message = capsys.readouterr().err.splitlines()[-1]
        assert flag.split()[0] in message and "m.onnx" not in message


def test_input_shapes_override_a_fixed_size(tvmc):
    save_dense(1)
    assert "is [1, 32] in the model; using [3, 32]" in tvmc("compile m.onnx --input-shapes x:[3,32]").err
    np.testing.assert_array_equal(bridge.load("module.tar")(X.repeat(3, 0)), np.full((3, 8), 32))
    assert "dense" in tvmc("compile m.onnx --input-shapes x:[1,31]", 4)


def test_tune_takes_an_open_batch_as_one(tvmc):
    save_dense("N")
    printed = tvmc("tune --target llvm --output r.json --tasks list m.onnx")
    assert "using 1" in printed.err and "dense" in printed.out


@pytest.mark.parametrize("command", ["gcc -pthread", "env gcc"])
def test_a_compiler_with_arguments(tvmc, monkeypatch, command):
    save_dense(1)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("CC", command)
    tvmc("compile m.onnx")
    assert bridge.load("module.tar")(X).tolist() == [[32] * 8]


def test_no_room_for_temporary_files(tvmc):
    save_dense(1)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "bridge", "compile", "m.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 4 and "TMPDIR" in done.stderr and "LLVM" not in done.stderr
    assert not os.path.exists("module.tar")
