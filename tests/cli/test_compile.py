import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import tvm

import bridge
from benchmarks import workloads
from bridge.frontend.pytorch import load_model
from bridge.runtime.formats.artifact import Artifact
from bridge.targets import host
from tests.onnx_source.graphs import theirs

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot trace")


def test_help_imports_neither_torch_nor_tvm():
    printed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bridge", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in printed.stderr.splitlines()}
    assert "bridge.terminal" in imported and not imported & {"torch", "tvm", "tvm_ffi", "onnx"}
    assert all(name in printed.stdout for name in ("compile", "run", "inspect", "benchmark"))


def test_every_public_name_resolves():
    assert all(callable(getattr(bridge, name)) for name in bridge.__all__)
    assert not hasattr(bridge, "no_such_name")


def test_pt2_to_the_default_output(tvmc, source):
    assert tvmc("compile model.pt2").err == "Wrote module.tar\n"
    source.check(bridge.load("module.tar")(x=source.x.numpy()))


@needs_torchscript
def test_torchscript_takes_its_names_from_input_shapes(tvmc, source):
    torch.jit.trace(source.quantized, source.x).save("mon modèle-1.0.pth")
    tvmc("compile 'mon modèle-1.0.pth' --input-shapes 'l entrée.0:(2, 9, 16)' -o 'a b.tar'")
    np.savez("named.npz", **{"l entrée.0": source.x.numpy()})
    tvmc("run 'a b.tar' -i named.npz -o 'ré sultat.npz'")
    source.check(np.load("ré sultat.npz")["output_0"])


@needs_torchscript
def test_a_traced_script_needs_no_shapes(tvmc, source):
    torch.jit.trace(source.quantized, source.x).save("model.bin")
    assert "--model-format" in tvmc("compile model.bin", 4)
    tvmc("compile model.bin --model-format pytorch")
    source.check(bridge.load("module.tar")(source.x.numpy()))


def test_a_script_that_torch_2_13_saved_compiles_on_any_torch(tvmc):
    """The file is a traced FX-quantized Linear(16, 8). Newer versions can load one, but not make one."""
    path = Path(__file__).with_name("traced.pt")
    x = torch.randn(1, 9, 16, generator=torch.Generator().manual_seed(1))
    tvmc(f"compile {shlex.quote(str(path))}")
    assert torch.equal(bridge.load("module.tar")(x), load_model(path)(x))


def test_onnx(tvmc, source):
    workloads.onnx_int8(source.model, (source.x,), Path())
    assert "float32 in the model" in tvmc("compile int8.onnx --input-shapes x0:[2,9,16]:int64", 4)
    tvmc("compile int8.onnx --input-shapes x0:[2,9,16]:float32")
    feed = {"x0": source.x.numpy()}
    found, [exact] = bridge.load("module.tar")(**feed), theirs("int8.onnx", feed)
    assert np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)

    np.savez("feed.npz", **feed)
    command = "benchmark module.tar --against int8.onnx -i feed.npz --seconds .01 --warmup .01 --json"
    [row, _] = json.loads(tvmc(command).out)
    [usual] = onnxruntime.InferenceSession("int8.onnx").run(None, feed)  # Not exact without VNNI.
    assert row["difference"] == pytest.approx(np.linalg.norm(found - usual) / np.linalg.norm(usual), abs=1e-6)


@pytest.mark.skipif(host.architecture() != "x86_64", reason="names an x86 CPU")
def test_target_flags_and_dumps(tvmc):
    log = tvmc("compile model.pt2 --target-llvm-mcpu haswell --dump-code relax,tir,ll,asm -o a.tar -v").err
    assert "Importing model.pt2" in log and "Stage link" in log
    assert Artifact.read("a.tar").manifest.target == "llvm -mcpu=haswell"
    for suffix, expected in {"relax": "qnn.dense", "tir": "prim_func", "ll": "haswell", "asm": "ymm"}.items():
        assert expected in Path(f"a.tar.{suffix}").read_text()
    assert "zmm" not in Path("a.tar.asm").read_text()


@pytest.mark.skipif(host.architecture() != "x86_64", reason="names x86 CPUs")
def test_a_repeated_target(tvmc):
    tvmc("compile model.pt2 --target 'llvm -mcpu=haswell' --target 'llvm -mcpu=cascadelake' --dump-code asm")
    assert all(word in Path("module.tar.asm").read_text() for word in ("vpdpbusd", "vpmaddubsw"))
    targets = [
        line.split()[-1] for line in tvmc("inspect module.tar").out.splitlines() if line.startswith("target")
    ]
    assert targets == ["-mcpu=cascadelake", "-mcpu=haswell"]
    assert "must all be CPUs" in tvmc("compile model.pt2 --target llvm --target 'cuda -arch=sm_90'", 4)


@pytest.mark.filterwarnings("ignore")
def test_a_cuda_artifact_is_built_without_a_card(tvmc):
    tvmc("compile model.pt2 --target cuda --target-cuda-arch sm_80 --dump-code cuda")
    assert "__global__" in Path("module.tar.cuda").read_text()
    manifest = Artifact.read("module.tar").manifest
    assert (manifest.cuda_arch, manifest.cpu_features) == (80, ())
    if not tvm.cuda().exist:
        assert "no NVIDIA driver" in tvmc("run module.tar", 4)


def test_relay_output(tvmc):
    tvmc("compile model.pt2 --output-format relay")
    text = Path("model.relay").read_text()
    assert "qnn.dense" in text and "#[metadata]" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pt", "absent.pt is missing"),
        ("weights.pth", "state_dict"),
        ("cut.pt2", "truncated"),
        ("float.pt2", "quantized"),
        ("model.pt2 --input-shapes x:[2,9", "Cannot read 'x:[2,9'"),
        ("model.pt2 --input-shapes x:[2,9,17]", "[2, 9, 16]"),
        ("model.pt2 --target 'llvm -mcpu=nope'", "'nope'"),
        ("model.pt2 --target-cuda-arch sm_90", "no option 'arch'"),
        ("model.pt2 --dump-code ptx", "'ptx'"),
        ("model.pt2 --dump-code cuda", "needs a CUDA target"),
        ("model.pt2 --cross-compiler no-such-cc", "No system linker"),
        ("model.pt2 --cross-compiler-options=-lno-such-library", "no-such-library"),
        ("model.pt2 -o model.pt2", "would replace the input"),
        ("model.pt2 -o no/model.tar", "does not exist"),
        ("model.pt2 -o folder/", "it is a folder"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(tvmc, source, arguments, message):
    torch.save(source.model.state_dict(), "weights.pth")
    Path("cut.pt2").write_bytes(Path("model.pt2").read_bytes()[:1000])
    if arguments == "float.pt2":
        torch.export.save(torch.export.export(source.model, (source.x,)), "float.pt2")
    Path("module.tar").write_text("old")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    printed = tvmc(f"compile {arguments}", 4)
    assert printed.startswith("Error: ") and message in printed
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before
