import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tvm import relax

import bridge
from bridge.relay_ops import qnn
from bridge.targets import host
from tests.c_api.binding import ARTIFACT_ERROR, INPUT_ERROR, TARGET_ERROR, CallError, Model, tensor
from tests.runtime.modules import ROWS, dense_module, large, large_answer, module
from tests.runtime.test_artifact import members, write_tar

ROOT = Path(__file__).parents[2]
NAME = 'é "; */ \\ %s ??/'
TABLE = np.arange(16, dtype="float32").reshape(8, 2) * [1, -1] + [-6, 9]
IDS, MASK = np.array([[1, 7, 2, 0, 0, 0]]), np.array([[1, 1, 1, 0, 0, 0]])


def text_model(ids_name="input_ids", has_extra=False):
    def body(ids, mask):
        rows = relax.op.take(qnn.constant(TABLE.astype("float32")), ids, 0)
        logits = relax.op.sum(rows * relax.op.reshape(mask.astype("float32"), (1, 6, 1)), 1)
        return (logits, relax.op.equal(ids, mask)) if has_extra else logits

    return bridge.compile(module(dict.fromkeys([ids_name, "attention_mask"], ((1, 6), "int64")), body))


@pytest.fixture(scope="module")
def text(api, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "model.tar"
    text_model(NAME, has_extra=True).save(path)
    return Model(api, path)


@pytest.fixture
def path(tmp_path):
    large().save(tmp_path / "model.tar")
    return tmp_path / "model.tar"


def call(model, x=ROWS):
    result = np.zeros((96, 256), "float32")
    model.run([("x", x)], [("output_0", result)])
    return result


def test_ports_are_listed(text):
    assert text.ports("input") == [(NAME, 0, 64, [1, 6]), ("attention_mask", 0, 64, [1, 6])]
    assert text.ports("output") == [("output_0", 2, 32, [1, 2]), ("output_1", 6, 8, [1, 6])]


def test_tensors_go_by_name_in_any_order(text):
    logits, same = np.zeros((1, 2), "float32"), np.zeros((1, 6), "bool")
    shifted = tensor(IDS, data=IDS.ctypes.data - 64, byte_offset=64, strides=None)
    text.run([("attention_mask", MASK), (NAME, shifted)], [("output_1", same), ("output_0", logits)])
    assert logits.tolist() == [TABLE[[1, 7, 2]].sum(0).tolist()] and same.tolist() == (IDS == MASK).tolist()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], '"attention_mask" is missing'),
        ([("mask", MASK)], 'no input named "mask"'),
        ([(NAME, IDS)], "given twice"),
        (
            [("attention_mask", MASK[:, :5])],
            r"is int64\[1, 5\], and the model was compiled for int64\[1, 6\]",
        ),
        ([("attention_mask", MASK[0])], r"is int64\[6\]"),
        ([("attention_mask", MASK.astype("float64"))], "is float64"),
        ([("attention_mask", MASK[:, ::-1])], "must be contiguous"),
        ([("attention_mask", tensor(MASK, byte_offset=4))], "must be aligned"),
        ([("attention_mask", tensor(MASK, data=None))], "NULL"),
        ([("attention_mask", tensor(MASK, device=(2, 0)))], "kDLCPU"),
    ],
)
def test_bad_inputs(text, more, message):
    outputs = [("output_0", np.zeros((1, 2), "float32")), ("output_1", np.zeros((1, 6), "bool"))]
    with pytest.raises(CallError, match=f"^{INPUT_ERROR} .*{message}"):
        text.run([(NAME, IDS), *more], outputs)


def test_bad_outputs_and_values_leave_the_model_usable(text):
    mask, logits, same = MASK.copy(), np.zeros((1, 2), "float32"), ("output_1", np.zeros((1, 6), "bool"))
    for ids, outputs, message in (
        (IDS, [same], '"output_0" is missing'),
        (IDS, [same, ("output_0", mask.view("float32")[:, 10:])], 'overlaps "attention_mask"'),
        (IDS + 1, [same, ("output_0", logits)], "out of range for a table of 8"),
    ):
        with pytest.raises(CallError, match=f"^{INPUT_ERROR} .*{message}"):
            text.run([(NAME, ids), ("attention_mask", mask)], outputs)
    text.run([(NAME, IDS), ("attention_mask", mask)], [same, ("output_0", logits)])
    assert logits.any()


def test_threads_call_at_once_and_closing_frees_all(api, path, text):
    def held():
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("/bridge-")

    def is_right(shift):
        x = np.roll(ROWS, shift)
        return np.array_equal(call(model, x), large_answer(x))

    before, model = held(), Model(api, path)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(100)))
    model.close()
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_a_file_that_is_touched_and_then_written_over(api, path):
    model = Model(api, path)
    os.utime(path, (1, 1))
    np.testing.assert_array_equal(call(model), large_answer(ROWS))
    path.write_bytes(b"")
    with pytest.raises(CallError, match=f"^{ARTIFACT_ERROR} .*written over"):
        call(model)


def test_files_that_cannot_be_opened(api, path, tmp_path, monkeypatch):
    good = members(path)
    cases = {
        tmp_path / "missing": "No such file",
        tmp_path: "Is a directory",
        write_tar(tmp_path / "zipped", good, "w:gz"): "not an uncompressed tar",
        write_tar(tmp_path / "cut", {**good, "model.so": good["model.so"][:-1]}): "checksum",
        write_tar(tmp_path / "edited", {**good, "manifest.json": b"{}"}): "checksum",
        ROOT / "tests/pinned/avx2-1.tar": "not of format 2",
    }
    for file, message in cases.items():
        with pytest.raises(CallError, match=f"^{ARTIFACT_ERROR} .*{message}"):
            Model(api, file)
    with pytest.raises(CallError, match=f"^{INPUT_ERROR} .*threads"):
        Model(api, path, -1)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(CallError, match=f"^{ARTIFACT_ERROR} .*TMPDIR"):
        Model(api, path)


def test_damage_gives_the_same_model_or_an_error(api, path):
    random, whole, refused = np.random.default_rng(0), path.read_bytes(), 0
    for trial in range(200):
        content, position = bytearray(whole), random.integers(4096 if trial % 2 else len(whole))
        content[position:] = bytes([content[position] ^ 1 << trial % 8]) + whole[position + 1 :] * (
            trial % 5 > 0
        )
        path.write_bytes(content)
        try:
            model = Model(api, path)
        except CallError:
            refused += 1
            continue
        np.testing.assert_array_equal(call(model), large_answer(ROWS))
        model.close()
    assert refused > 100


@pytest.mark.skipif(host.architecture() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.filterwarnings("ignore")
def test_the_machine_is_checked(api, tmp_path):
    foreign = "llvm -mcpu=sapphirerapids" if "xop" in host.features() else "llvm -mcpu=bdver4"
    for target, message in ((foreign, "this CPU lacks"), ("cuda -arch=sm_90", "a CUDA card")):
        bridge.compile(dense_module(), target).save(tmp_path / "other.tar")
        with pytest.raises(CallError, match=f"^{TARGET_ERROR} .*{message}"):
            Model(api, tmp_path / "other.tar")
    bridge.compile(dense_module(), [foreign, "llvm -mcpu=x86-64"]).save(tmp_path / "both.tar")
    assert Model(api, tmp_path / "both.tar").ports("input") == [("x", 2, 32, [5, 64])]


def build_tutorial(folder):
    environment = {**os.environ, "PYTHON": sys.executable}
    subprocess.run([ROOT / "tutorials/c/build.sh"], cwd=folder, env=environment, check=True)

    def run(*texts):
        command = ["./sentiment", "sentiment.tar", "vocabulary.txt", *texts]
        return subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)

    return run


def test_the_tutorial(tmp_path):
    text_model().save(tmp_path / "sentiment.tar")
    (tmp_path / "vocabulary.txt").write_text("[PAD]\n[CLS]\n[SEP]\ngood\n##ness\n!\nvery\nbad\n")
    run = build_tutorial(tmp_path)
    lines = [
        f"{'POSITIVE' if score > 0 else 'NEGATIVE'} {score:+.4f}  {text}"
        for text, ids in (("Goodness!", [1, 3, 4, 5, 2]), ("very bad", [1, 6, 7, 2]))
        for score in np.diff(TABLE[ids].sum(0))
    ]
    assert run("Goodness!", "very bad").stdout.splitlines() == lines
    assert "more tokens" in run("very " * 5).stderr


@pytest.mark.slow
def test_the_tutorial_with_its_real_model(tmp_path):
    pytest.importorskip("transformers")
    subprocess.run([sys.executable, ROOT / "tutorials/c/export.py"], cwd=tmp_path, check=True)
    answers = build_tutorial(tmp_path)("What a joy!", "I wanted my two hours back.").stdout.splitlines()
    assert [line.split()[0] for line in answers] == ["POSITIVE", "NEGATIVE"]
