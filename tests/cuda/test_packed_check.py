"""The packed check runs from its own files alone, with no TVM."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import cases, products, refit
from benchmarks.gpu.__main__ import NAMES, pack
from bridge.targets import host
from bridge.targets.cuda.product.costs import CARDS, Card, cycles
from bridge.targets.cuda.product.tiling import ProductShape

_UNDER_THE_SHIM = """
import sys
from pathlib import Path
sys.path.append({root!r})
sys.modules.update(tvm=None, torch=None)
from benchmarks.gpu import check, steps
from tests.cuda.shim.card import Shim
assert Path(steps.bridge.__file__).is_relative_to(Path.cwd())

def prepare():
    shim = sys.modules["kept"] = Shim({shim!r})
    for path in Path("cases").glob("*.tar"):
        shim.know(path.read_bytes())

if __name__ == "__main__":
    sys.exit(check.main(Path("cases"), sys.argv[1:], prepare))
"""
_PYTORCHS_SIDE = """
import sys
from pathlib import Path
sys.modules.update(tvm=None)
import numpy as np
from benchmarks.gpu import steps
assert Path(steps.bridge.__file__).is_relative_to(Path.cwd())

inputs = [np.ones((2, 49, 32), "float32")] * 2
half, (bare,) = (call() for call in steps.peers({"name": "scores", "products": [(3, 20, 9)]}, inputs, "cpu"))
print(*half.shape, *bare.shape)
"""


def unpack(folder, *what):
    pack(folder / "check.tar.xz", *what)
    with tarfile.open(folder / "check.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def python(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def unpacked(shim, tmp_path_factory):
    tests = [
        f"tests/cuda/test_elementwise.py::test_{name}"
        for name in ("float_functions", "an_integer_division_by_zero_says_so")
    ]
    folder = unpack(
        tmp_path_factory.mktemp("check"),
        ["scores"],
        tests,
        {"dense": (products.dense, (32, 64, 32))},
        1,
        "sm_90",
    )
    (folder / "run.py").write_text(
        _UNDER_THE_SHIM.format(root=str(Path(__file__).parents[2]), shim=str(shim.folder))
    )
    return folder


def checked(folder, *arguments):
    done = python(folder, "run.py", "--seconds=0.001", *arguments)
    result = json.loads((folder / "result.json").read_text())
    return done.returncode, {title: found["verdict"] for title, found in result.items()}, result


def test_under_the_shim_only_the_steps_that_need_pytorch_fail(unpacked, tmp_path):
    status, verdicts, result = checked(unpacked)
    assert status == 1
    assert [title for title in verdicts if "WRONG" in verdicts[title]] == [
        "torch_tensors of scores",
        "times of scores",
    ]
    assert verdicts["values of scores"] == "identical" and result["kernels of scores"]["launches"]
    tests = {verdict for title, verdict in verdicts.items() if title.startswith("kernel_test")}
    assert tests == {"identical", "refused, as it should be"}
    assert len(result["tilings of dense"]["seconds"]) == len(result["tilings of dense"]["tilings"]) > 1
    refit.refit(result, cards := Path(shutil.copy(CARDS, tmp_path)))
    written = json.loads(cards.read_text())
    assert (written["90"]["name"], written["90"]["is_measured"], written["80"]["is_measured"]) == (
        "host shim",
        True,
        False,
    )


def test_it_stops_at_its_limit(unpacked):
    status, verdicts, _ = checked(unpacked, "--minutes=0")
    assert (status, verdicts) == (1, {"card": "WRONG: the time ran out before it"})


def test_another_result_is_wrong():
    output = np.array([1, 2, np.nan, -0.0], "float32")
    found = [
        cases.verdict(np.array(other, "float32"), cases.expecting(output, tolerance)).split()[0]
        for other, tolerance in [
            ([1, 2, -np.nan, 0], 0),
            ([1, 2.001, np.nan, 0], 0),
            ([1, 2.001, np.nan, 0], 0.01),
            ([1, 2, 3, 0], 0.01),
            ([1, np.nan, np.nan, 0], 0.01),
        ]
    ]
    assert found == ["identical", "WRONG:", "within", "WRONG:", "WRONG:"]
    assert cases.worst(["identical", "WRONG: it", "within 1"]) == "WRONG: it"


def test_an_exact_result_is_wrong_by_its_last_number_alone():
    output = np.arange(10_000)
    assert cases.verdict(np.append(output[:-1], 0), cases.expecting(output, 0)).startswith("WRONG")


def test_a_refit_finds_the_best_tilings_of_a_card_that_is_not_as_was_thought():
    card = Card.of(90)
    truth = dataclasses.replace(
        card, costs=tuple((dict(card.costs) | {"latency": 6000, "result": 0.01, "start": 9000}).items())
    )
    measured = []
    for sizes in [
        (128, 1536, 384),
        (1024, 384, 1536),
        (8192, 256, 64),
        (8192, 2048, 2048),
        (100352, 64, 256),
    ]:
        chosen = products.candidates(shape := ProductShape(90, "mma", 1, *sizes, 16))
        measured.append(
            (shape, chosen, np.array([3e-6 + cycles(shape, each, truth) / 1.7e9 for each in chosen]))
        )
    assert (
        refit.regret(card, measured) > 1.03 and refit.regret(refit.fitted(card, measured), measured) < 1.005
    )


def test_pytorchs_side_runs_from_the_packed_files(unpacked):
    done = python(unpacked, "-c", _PYTORCHS_SIDE)
    assert done.stdout == "2 49 49 24 24\n", done.stderr


@pytest.mark.gpu
@pytest.mark.slow
def test_every_workload_on_a_card(tmp_path):
    done = python(
        unpack(tmp_path, NAMES, [], {}, 32, f"sm_{host.first_card()}"), "-m", "benchmarks.gpu.check"
    )
    assert done.returncode == 0 and done.stdout.count("PyTorch fp16") == len(NAMES), done.stdout + done.stderr
