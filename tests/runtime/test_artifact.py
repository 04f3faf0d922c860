import contextlib
import dataclasses
import io
import json
import os
import resource
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.formats.manifest import parse_manifest, read_fields
from bridge.targets import host
from bridge.targets.weights import spooled
from tests.runtime.modules import X, dense, dense_answer, dense_module, pair

x86_only = pytest.mark.skipif(host.architecture() != "x86_64", reason="needs an x86 CPU")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "modèle v1.2-final.tar"
    dense().save(path)
    return path


def members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def write_tar(path, contents, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def test_a_loaded_model_gives_the_same_answers_and_saves_the_same_bytes(saved, tmp_path):
    loaded = bridge.load(saved, threads=1)
    np.testing.assert_array_equal(loaded(x=X), dense_answer(X))
    assert (loaded.manifest, loaded.threads) == (dense().manifest, 1)
    loaded.save(str(tmp_path / "again.tar"))
    assert (tmp_path / "again.tar").read_bytes() == saved.read_bytes()


def test_a_path_that_is_saved_over_loads_the_new_model(tmp_path):
    path = tmp_path / "model.tar"
    dense().save(path)
    old = bridge.load(path)
    pair().save(path)
    assert bridge.load(path)(X[0, :3], X[0, :3])["less"].tolist() == [0, 0, 0]
    np.testing.assert_array_equal(old(X), dense_answer(X))


@x86_only
def test_an_artifact_of_format_1_still_loads():
    """The file is `dense_module("entrée")` for -mcpu=x86-64. It is pinned: never write it again."""
    loaded = bridge.load(Path(__file__).with_name("format-1.tar"))
    assert [str(spec) for spec in loaded.inputs] == ["'entrée' float32[5, 64]"]
    assert sum(launch.multiply_adds for launch in loaded.manifest.launches) == 5 * 64 * 24
    np.testing.assert_array_equal(loaded(entrée=X), dense_answer(X))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cpu_features": ("xop", "avx512fp16")}, bridge.TargetError, "this CPU lacks"),
        ({"architecture": "riscv64"}, bridge.TargetError, "compiled for riscv64"),
        ({"tvm_version": "0.26.0", "cuda_arch": 90}, bridge.ArtifactError, "Install TVM 0.26"),
        ({"cuda_arch": 999}, bridge.TargetError, "sm_999"),
    ],
)
def test_the_machine_is_checked_before_any_code_loads(tmp_path, change, error, message):
    Artifact(dataclasses.replace(dense().manifest, **change), b"not a library", spooled([])).write(
        tmp_path / "a.tar"
    )
    with pytest.raises(error, match=message):
        bridge.load(tmp_path / "a.tar")


@x86_only
@pytest.mark.filterwarnings("ignore")
def test_a_model_for_another_cpu_compiles_and_saves_but_does_not_run(tmp_path):
    cpu = "sapphirerapids" if "xop" in host.features() else "bdver4"
    compiled = bridge.compile(dense_module(), f"llvm -mcpu={cpu}")
    compiled.save(tmp_path / "other.tar")
    for attempt in (lambda: compiled(X), lambda: bridge.load(tmp_path / "other.tar")):
        with pytest.raises(bridge.TargetError, match=f"{cpu}.*this CPU lacks"):
            attempt()


def test_files_that_are_not_our_artifacts(saved, tmp_path):
    good = members(saved)
    newer = json.dumps({**json.loads(good["manifest.json"]), "format_version": 3}).encode()
    Artifact(dense().manifest, b"not a library", spooled([])).write(tmp_path / "library")
    (tmp_path / "empty").touch()
    cases = {
        tmp_path / "missing": "No such file",
        tmp_path: "directory",
        tmp_path / "empty": "not a tar",
        tmp_path / "library": "Cannot load the model's library",
        write_tar(tmp_path / "old", {"./mod.json": b"{}", "./mod.so": b""}): "TVM 0.19",
        write_tar(tmp_path / "newer", {"manifest.json": newer}): "format version 3",
        write_tar(
            tmp_path / "part", {name: good[name] for name in ("manifest.json", "model.so")}
        ): "holds no SHA256SUMS",
        write_tar(tmp_path / "cut", {**good, "model.so": good["model.so"][:-1]}): "checksum",
    }
    for path, message in cases.items():
        with pytest.raises(bridge.ArtifactError, match=message):
            bridge.load(path)


def test_other_members_are_never_extracted(saved, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "here"))
    extra = {"../outside": b"x", str(tmp_path / "absolute"): b"x", "notes.txt": b"x"}
    path = write_tar(tmp_path / "extra.tar.gz", {**extra, **members(saved)}, "w:gz")
    np.testing.assert_array_equal(bridge.load(path)(X), dense_answer(X))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["extra.tar.gz", "here"]


@settings(max_examples=300)
@given(st.data())
def test_damage_gives_the_same_artifact_or_an_error(saved, data):
    content = bytearray(saved.read_bytes())
    position = data.draw(st.integers(0, 2047) | st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= 1 << data.draw(st.integers(0, 7))
    damaged = saved.with_name("damaged.tar")
    damaged.write_bytes(content)
    with contextlib.suppress(bridge.ArtifactError):
        assert Artifact.read(damaged) == Artifact.read(saved)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(["", "int8", "self"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["tuple", "dict", "namedtuple", "name"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.data())
def test_a_changed_manifest_reads_back_as_written_or_is_refused(data):
    fields = container = json.loads(pair().manifest.to_json())
    while True:
        key = data.draw(
            st.sampled_from(list(container if isinstance(container, dict) else range(len(container))))
        )
        if not (container[key] and isinstance(container[key], dict | list) and data.draw(st.booleans())):
            break
        container = container[key]
    container[key] = data.draw(JSON)
    with contextlib.suppress(bridge.ArtifactError):
        manifest = parse_manifest(read_fields(json.dumps(fields).encode()))
        assert json.loads(manifest.to_json()) == fields
        assert repr(bridge.CompiledModel(Artifact(manifest, b"")))


def test_a_full_disk_leaves_the_old_file(tmp_path):
    path, compiled = tmp_path / "model.tar", dense()
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(bridge.ArtifactError, match="Cannot write"):
            compiled.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["model.tar"]


def test_a_kill_while_writing_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.tar"
    path.write_bytes(b"old")
    program = (
        "import os, sys\nfrom bridge.files import replacing\n"
        "with replacing(sys.argv[1]) as file:\n file.write(bytes(1 << 20)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


def test_saving_keeps_links_and_permissions(saved, tmp_path):
    real, link = tmp_path / "real.tar", tmp_path / "link.tar"
    real.touch(0o600)
    link.symlink_to(real)
    dense().save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert real.read_bytes() == saved.read_bytes()
    for path, message in ((tmp_path, "is a folder"), (tmp_path / "no" / "a.tar", "does not exist")):
        with pytest.raises(bridge.ArtifactError, match=message):
            dense().save(path)


@pytest.mark.parametrize(("variable", "value"), [("PATH", ""), ("CXX", "no-such-compiler")])
def test_no_linker(monkeypatch, variable, value):
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(bridge.TargetError, match="No system linker"):
        bridge.compile(dense_module())
