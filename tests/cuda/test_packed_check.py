"""The packed check runs from its own files alone, with no compiler library."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tvm

from benchmarks.gpu import check
from benchmarks.gpu.__main__ import NAMES, pack

_UNDER_THE_SHIM = """
import sys
from pathlib import Path
sys.path.append({root!r})
from tests.cuda.shim import card, translate
card.install({shim!r})
import tvm
from benchmarks.gpu import check
assert Path(tvm.__file__).is_relative_to(Path.cwd()) and not tvm.runtime.enabled("llvm")
tvm.support.nvcc.compile_cuda = lambda source, *_: translate.compile_for_host(source, {shim!r})
sys.exit(check.main(Path("workloads"), ["--seconds=0"]))
"""


def unpack(folder, names, batch, arch):
    pack(folder / "check.zip", names, batch, arch, "{}.{}".format(*sys.version_info))
    with zipfile.ZipFile(folder / "check.zip") as archive:
        archive.extractall(folder)
    assert not list(folder.rglob("libtvm_compiler*"))
    return folder


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("check"), ["scores"], 1, "sm_80")


def python(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_it_finds_the_bits_of_x86_under_the_shim(shim, unpacked):
    done = python(
        unpacked, "-c", _UNDER_THE_SHIM.format(root=str(Path(__file__).parents[2]), shim=str(shim.folder))
    )
    assert (done.returncode, done.stdout) == (0, "scores, batch 1: identical\n"), done.stderr


def test_another_result_is_wrong(unpacked):
    case = json.loads((unpacked / "workloads/cases.json").read_text())["scores"]
    assert check.verdict(np.ones(64 * 3 * 49 * 49, "float32"), case).startswith("WRONG")


@pytest.mark.slow
def test_its_cpu_half(unpacked):
    done = python(unpacked, "-m", "benchmarks.gpu.check", "--no-card")
    assert done.returncode == 0 and "no kernel was run" in done.stdout, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.slow
def test_every_workload_on_a_card(tmp_path):
    unpack(tmp_path, NAMES, 32, "sm_" + tvm.cuda().compute_version.replace(".", ""))
    done = python(tmp_path, "-m", "benchmarks.gpu.check")
    assert done.returncode == 0 and done.stdout.count("PyTorch fp16") == len(NAMES), done.stdout + done.stderr
