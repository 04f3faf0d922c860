"""Each tutorial runs, and its own checks hold."""

import runpy
from pathlib import Path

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


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = (TUTORIALS.parent / "README.md").read_text().split("```")[1].removeprefix("python"), {}
    exec(code, names)
    expected = names["model"](names["x"])
    assert (names["y"] - expected).norm() < 1e-3 * expected.norm()
