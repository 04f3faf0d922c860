"""One artifact for several CPUs."""

import pickle
import subprocess

import numpy as np
import pytest
from tvm import relax

import bridge
from bridge.targets import host
from bridge.targets.spec import parse_target, required_features
from tests.harness import can_run
from tests.runtime.modules import LARGE, ROWS, dense_module, large_answer, large_module, module

pytestmark = [
    pytest.mark.skipif(not can_run("avx2"), reason="needs an x86 CPU with AVX2"),
    pytest.mark.filterwarnings("ignore:there are no tuned kernels"),
]
OLDEST, AVX2, VNNI = (f"llvm -mcpu={cpu}" for cpu in ("x86-64-v2", "x86-64-v3", "cascadelake"))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    path = tmp_path_factory.mktemp("fleet") / "model.tar"
    bridge.compile(large_module(), [AVX2, VNNI, OLDEST, AVX2]).save(path)
    return path


def pretend(monkeypatch, target):
    features = frozenset(required_features(parse_target(target)))
    monkeypatch.setattr(host, "features", lambda: features)


@pytest.mark.parametrize(("cpu", "chosen"), [("nehalem", OLDEST), ("znver2", AVX2), ("znver4", VNNI)])
def test_each_cpu_takes_the_best_that_it_runs(fleet, tmp_path, monkeypatch, cpu, chosen):
    can_really_run = host.features().issuperset(required_features(parse_target(chosen)))
    pretend(monkeypatch, f"llvm -mcpu={cpu}")
    model = bridge.load(fleet)
    assert model.manifest.target == pickle.loads(pickle.dumps(model)).manifest.target == chosen
    assert ("TVM" in model.manifest.launches[0].kernel) == (chosen == OLDEST)
    if can_really_run:
        np.testing.assert_array_equal(model(ROWS), large_answer(ROWS))
    model.save(tmp_path / "again.tar")
    assert (tmp_path / "again.tar").read_bytes() == fleet.read_bytes()


def test_a_tvm_host_chooses_too(fleet):
    model = bridge.load(fleet)
    np.testing.assert_array_equal(model.run_flat([ROWS], model.new_machine()["main"])[0], large_answer(ROWS))


def test_a_cpu_that_runs_none_is_told_of_the_oldest(fleet, monkeypatch):
    pretend(monkeypatch, "llvm -mcpu=core2")
    with pytest.raises(
        bridge.TargetError, match=r'x86-64-v2" and later CPUs, and this CPU lacks popcnt, sse4.1'
    ):
        bridge.load(fleet)


def test_targets_that_pack_alike_share_their_weights():
    model = bridge.compile(large_module(), (AVX2, "llvm -mcpu=znver3", "llvm -mcpu=alderlake"))
    assert len(model.manifest.builds) == 3 and model._artifact.weights.size < 1.5 * LARGE.nbytes


def test_the_helpers_that_targets_share_suit_the_oldest(tmp_path):
    """TVM gives each target its own weak copy of the float16 conversions, and the linker keeps one."""
    mod = module({"x": ((4,), "float32")}, lambda x: relax.op.astype(x, "float16"))
    (tmp_path / "model.so").write_bytes(bridge.compile(mod, [VNNI, OLDEST, AVX2])._artifact.library)
    command = ["objdump", "--no-show-raw-insn", "--disassemble=__truncsfhf2", tmp_path / "model.so"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "\tmovd" in listing and "\tv" not in listing


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([], "from 1 to 16 targets, not 0"),
        ([AVX2] * 17, "not 17"),
        ([AVX2, "cuda -arch=sm_90"], "must all be CPUs"),
        ([[AVX2]], "A target is a string"),
    ],
)
def test_lists_that_are_refused(targets, message):
    with pytest.raises(bridge.TargetError, match=message):
        bridge.compile(dense_module(), targets)
