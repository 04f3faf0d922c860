"""Artifacts for Arm, and for both architectures, through the C API."""

import ctypes
import pickle

import numpy as np
import pytest

import bridge
from benchmarks.arm.emulator import COMPILER, CORES, EmulatedSession
from benchmarks.arm.models import instructions
from bridge.cli import main
from bridge.linker.toolchain import find_linkers
from bridge.runtime.formats.artifact import Artifact
from bridge.targets import host
from bridge.targets.spec import parse_target
from tests.arm.harness import needs_qemu
from tests.c_api import binding
from tests.runtime import test_sessions
from tests.runtime.modules import LARGE, ROWS, dense_module, large_answer, large_module

pytestmark = [needs_qemu, pytest.mark.skipif(host.architecture() != "x86_64", reason="needs an x86 machine")]
A72, N1, V1 = CORES.values()


@pytest.fixture(scope="module", params=["x86 first", "Arm first"])
def fleet(request, tmp_path_factory):
    targets = ["llvm", *(f"llvm -mcpu={core.name}" for core in (N1, A72, V1))]
    path = tmp_path_factory.mktemp("fleet") / "model.tar"
    bridge.compile(large_module(), targets[:: 1 if request.param == "x86 first" else -1]).save(path)
    return path


def test_one_artifact_serves_every_machine(fleet):
    model, expected = pickle.loads(pickle.dumps(bridge.load(fleet))), large_answer(ROWS)
    assert model.manifest.architecture == "x86_64" and len(model.manifest.builds) == 4
    np.testing.assert_array_equal(model(ROWS), expected)
    np.testing.assert_array_equal(model.run_flat([ROWS], model.new_machine()["main"])[0], expected)
    for core in CORES.values():
        np.testing.assert_array_equal(
            EmulatedSession(Artifact.read(fleet), core).run_flat([ROWS])[0], expected
        )


def test_each_core_takes_the_best_that_it_runs(fleet):
    """A dot does 16 multiply-adds, and a matrix multiply 32."""
    plain, dot, matrix = (instructions(Artifact.read(fleet), core, [[ROWS]]) for core in CORES.values())
    multiply_adds = len(ROWS) * LARGE.size
    assert multiply_adds / 32 < matrix < 0.8 * dot and multiply_adds / 16 < dot < multiply_adds / 8 < plain


def test_the_c_api_of_x86_finds_its_code(fleet, tmp_path):
    binding.cc("-shared", "-fPIC", *binding.API, "-o", tmp_path / "api.so")
    model, found = binding.Model(ctypes.CDLL(str(tmp_path / "api.so")), fleet), np.zeros((96, 256), "float32")
    model.run([("x", ROWS)], [("output_0", found)])
    model.close()
    np.testing.assert_array_equal(found, large_answer(ROWS))


def test_inspect_names_each_architecture(fleet, capsys):
    assert main(["inspect", str(fleet)]) == 0
    shown = capsys.readouterr().out
    assert "needs  x86_64" in shown and shown.count("needs  aarch64") == 3


@pytest.mark.parametrize(("core", "lacks"), [(A72, "dotprod.*i8mm"), (N1, "i8mm")])
def test_an_older_core_refuses_i8mm(core, lacks):
    with pytest.raises(bridge.TargetError, match=f'"llvm -mcpu=neoverse-v1", and this CPU lacks .*{lacks}'):
        EmulatedSession(bridge.compile(dense_module(), V1.target)._artifact, core)


def test_another_architecture_is_refused_on_either_side():
    with pytest.raises(bridge.TargetError, match="another architecture"):
        EmulatedSession(bridge.compile(dense_module())._artifact, V1)
    with pytest.raises(bridge.TargetError, match="compiled for aarch64, and this machine is x86_64"):
        bridge.compile(dense_module(), A72.target)(ROWS[:5, :64])


def test_threads_share_the_work_call_after_call():
    session = EmulatedSession(bridge.compile(large_module(), N1.target)._artifact, N1, threads=2)
    for turn in range(20):
        rows = np.roll(ROWS, turn, 0)
        np.testing.assert_array_equal(session.run_flat([rows])[0], large_answer(rows))


def test_a_session_keeps_its_state_through_a_failed_call():
    session = EmulatedSession(bridge.compile(test_sessions.module(), N1.target)._artifact, N1)

    def call(ids, gain):
        return session.run_flat([ids, np.array(gain)])[0]

    seen = test_sessions.follow(call, 0)
    with pytest.raises(bridge.InputError, match="index"):
        call(np.array([50]), 0)
    assert len(call(np.array([1]), 0)) == len(seen) + 1
    session.reset()
    test_sessions.follow(call, 1)


def test_with_two_architectures_the_variables_name_this_machines_compiler(monkeypatch):
    targets = [parse_target(each) for each in ("llvm", N1.target)]
    monkeypatch.setenv("CXX", "gcc -O1")
    assert find_linkers(*targets) == {"x86_64": ["gcc", "-O1"], "aarch64": [COMPILER]}
    assert find_linkers(*targets, command=f"{COMPILER} -s")["aarch64"] == [COMPILER, "-s"]
    with pytest.raises(bridge.TargetError, match="apt install gcc-aarch64-linux-gnu"):
        find_linkers(*targets, command="no-such-compiler")


def test_tuning_needs_an_arm_machine():
    with pytest.raises(bridge.TargetError, match="no aarch64 CPU"):
        bridge.tune(dense_module(), A72.target)
