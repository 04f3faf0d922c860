"""Each tutorial runs, and its own checks hold."""

import runpy
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

TUTORIALS = Path(__file__).parents[2] / "tutorials"


def output_of(name, capsys):
    runpy.run_path(str(TUTORIALS / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear3d", "identical to PyTorch's"),
        ("sine", "tables in the module: 2"),
        ("matmul", "distance from the float model"),
        ("axis1", "steps from the fake-quantized model"),
    ],
)
def test_tutorial(name, expected, capsys):
    assert expected in output_of(name, capsys)


@pytest.mark.usefixtures("no_definitions")
def test_custom_op_tutorial(capsys):
    output = output_of("custom_op", capsys)
    assert 'bridge.register_op("tutorial::wave", function)' in output
    assert "tables in the module: 1" in output
    assert output.count("one kernel") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package", "expected"),
    [
        ("pretrained_resnet18", "skimage", "espresso"),
        ("embeddings", "transformers", "'bread' finds 'Sourdough"),
        ("pretrained_distilbert", "transformers", "NEGATIVE  Dull."),
    ],
)
def test_pretrained_tutorial(name, package, expected, capsys):
    pytest.importorskip(package)
    assert expected in output_of(name, capsys)


def printed_by(name, *arguments):
    command = [sys.executable, TUTORIALS / f"{name}.py", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_generating_text(tmp_path):
    printed_by("generate", "export", tmp_path / "smol.tar")
    assert "Paris" in printed_by("generate", "ask", tmp_path / "smol.tar", "What is the capital of France?")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the recording")
def test_transcribing(tmp_path):
    sentence = "My name is Peter, and I like to listen to music."
    speak = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", sentence]
    samples = np.frombuffer(subprocess.run(speak, capture_output=True, check=True).stdout[44:], "<i2")
    resampled = np.interp(np.arange(0, len(samples), 22050 / 16000), np.arange(len(samples)), samples)
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(resampled.astype("<i2").tobytes())
    assert sentence[:-1] in printed_by("transcribe", tmp_path / "speech.wav")


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = (TUTORIALS.parent / "README.md").read_text().split("```")[1].removeprefix("python"), {}
    exec(code, names)
    expected = names["model"](names["x"])
    assert (names["y"] - expected).norm() < 1e-3 * expected.norm()
