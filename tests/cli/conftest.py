import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from benchmarks import workloads
from bridge.cli import main


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, x):
        return self.body(x)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """One quantized model, and a folder with its .pt2 file, its inputs and its artifact."""
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 9, 16)
    quantized, folder = workloads.fx(model, (x,)), tmp_path_factory.mktemp("source")
    torch.export.save(bridge.export_quantized(quantized, x), folder / "model.pt2")
    np.savez(folder / "inputs.npz", x=x.numpy())
    bridge.compile(bridge.from_pytorch_quantized(quantized, x)).save(folder / "model.tar")
    step = float(quantized.get_submodule("body.2").scale)

    def check(output):
        assert np.abs(output - quantized(x).numpy()).max() <= 1.001 * step

    return SimpleNamespace(model=model, quantized=quantized, x=x, folder=folder, check=check)


@pytest.fixture
def tvmc(source, tmp_path, monkeypatch, capsys):
    """Runs a command line in a copy of the source's folder; checks its status and gives what it printed."""
    shutil.copytree(source.folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed

    return run
