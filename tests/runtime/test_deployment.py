import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.runtime.modules import X, dense, dense_answer

ROOT = Path(__file__).parents[2]

RUNTIME_ONLY = """
import sys
sys.modules.update(torch=None, onnx=None)
from bridge.cli import main
assert main(["run", "model.tar", "-i", "x.npy", "-o", "y.npz", "--profile"]) == 0
assert "libtvm_compiler" not in open("/proc/self/maps").read()
assert main(["compile", "model.tar", "--model-format", "pytorch"]) == 4
"""


def test_an_artifact_runs_with_no_torch_no_onnx_and_no_compiler(tmp_path):
    dense().save(tmp_path / "model.tar")
    np.save(tmp_path / "x.npy", X)
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1", "PYTHONPATH": str(ROOT), "PATH": ""}
    subprocess.run([sys.executable, "-c", RUNTIME_ONLY], cwd=tmp_path, env=environment, check=True)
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
