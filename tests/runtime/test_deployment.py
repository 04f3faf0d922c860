import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bridge.targets import host
from tests.runtime.modules import X, dense, dense_answer

ROOT = Path(__file__).parents[2]

RUNTIME_ONLY = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[3:]))
from bridge.cli import main
assert main(["run", sys.argv[1], "-i", "x.npy", "-o", "y.npz", "--profile"]) == int(sys.argv[2])
assert main(["inspect", sys.argv[1]]) == 0
assert "libtvm_compiler" not in open("/proc/self/maps").read()
assert main(["compile", sys.argv[1], "--model-format", "pytorch"]) == 4
"""
FORMAT_1 = Path(__file__).with_name("format-1.tar")


def deployed(folder, artifact, status, *missing):
    np.save(folder / "x.npy", X)
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1", "PYTHONPATH": str(ROOT), "PATH": ""}
    command = [sys.executable, "-c", RUNTIME_ONLY, artifact, str(status), "torch", "onnx", *missing]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_an_artifact_runs_with_no_tvm_at_all(tmp_path):
    dense().save(tmp_path / "model.tar")
    deployed(tmp_path, "model.tar", 0, "tvm", "tvm_ffi")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["output_0"], dense_answer(X))


@pytest.mark.skipif(host.architecture() != "x86_64", reason="needs an x86 CPU")
def test_format_1_needs_tvms_runtime_and_no_compiler(tmp_path):
    assert "This needs TVM 0.27" in deployed(tmp_path, FORMAT_1, 4, "tvm", "tvm_ffi")
    deployed(tmp_path, FORMAT_1, 0)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["output_0"], dense_answer(X))


def test_the_cpp_tutorial(tmp_path):
    dense().save(tmp_path / "my model.tar")
    X.tofile(tmp_path / "in.bin")
    command = [ROOT / "tutorials/cpp/run.sh", "my model.tar", "in.bin", "out.bin", "5", "64"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHON": sys.executable}, check=True)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "out.bin", "float32"), dense_answer(X).ravel())

    wrong_shape = ["./run_model", "model.so", "in.bin", "out.bin", "64", "5"]
    refused = subprocess.run(wrong_shape, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and refused.stderr.startswith("Error:")
