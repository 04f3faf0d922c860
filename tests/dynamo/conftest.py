import logging

import pytest
import torch

from bridge.runtime.model import CompiledModel


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """A fresh Dynamo and an empty cache, with no gradients unless a test asks."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield tmp_path / "tvm-qnn-bridge" / "torch-compile"


class Seen:
    """What the backend has logged, and the compiled model of each call that it has made."""

    def __init__(self, caplog):
        self._caplog, self.runs = caplog, []

    def lines(self, text):
        records = (record for record in self._caplog.records if record.name == "bridge.dynamo")
        return [record.getMessage() for record in records if text in record.getMessage()]

    @property
    def compiled(self):
        return len(self.lines(" is compiled"))

    @property
    def stayed(self):
        return "\n".join(self.lines(" in PyTorch"))

    @property
    def ops(self):
        return [op for model in self.runs for launch in model.manifest.launches for op in launch.ops]


@pytest.fixture
def seen(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "bridge.dynamo")
    found, run_flat = Seen(caplog), CompiledModel.run_flat

    def noting(model, values):
        outputs = run_flat(model, values)
        found.runs.append(model)
        return outputs

    monkeypatch.setattr(CompiledModel, "run_flat", noting)
    return found
