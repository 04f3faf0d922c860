"""Products that only a slice of rows reads do only those rows, and the answers stay the same."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torchao import quantization as ao

import bridge
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.traits import Trait
from bridge.targets.passes.skip_rows import skip_rows
from tests.harness import run_plainly
from tests.pytorch import flows
from tests.pytorch.configs import DYNAMIC_INTX, INT8

X = torch.randn(3, 10, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr("bridge.targets.passes.skip_rows.LEAST_WORK", 1)


class Block(nn.Module):
    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)  # With some weights, a code lies on a tie that the two builds round apart.
        self.up, self.down, self.norm = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)
        self.ending = ending

    def forward(self, x):
        return self.ending(self, self.norm(x + self.down(self.up(x * x.amax(-1, True)).relu())))


def by_torchao(model, config):
    ao.quantize_(model.eval(), config)
    return model


def rows_of_products(mod):
    return [node.shape[0] for node in Graph(mod).nodes if node.has(Trait.PRODUCT)]


def assert_rows(model, expected):
    mod = bridge.from_pytorch_quantized(model, X)
    assert rows_of_products(skip_rows(mod)) == expected
    np.testing.assert_allclose(bridge.compile(mod)(X), run_plainly(mod, X.numpy()), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (lambda _, y: y[:, -1], [3, 3]),
        (lambda _, y: y[1], [10, 10]),
        (lambda m, y: m.up(y[:, 2:6])[:, 1], [12, 12, 3]),
        (lambda _, y: (y * torch.arange(10.0)[:, None])[:, 4], [30, 30]),
        (lambda _, y: y.sum(-1)[:, :2], [6, 6]),
        (lambda _, y: y.view(3, 10, 4, 8)[:, 0], [3, 3]),
        (lambda _, y: y[:, 0] + y[:, 1], [30, 30]),
        (lambda _, y: (y - y.mean(1, True))[:, 0], [30, 30]),
        (lambda _, y: y[..., :4], [30, 30]),
        (lambda _, y: y.view(3, 32, 10)[:, 0], [30, 30]),
        (lambda _, y: y[:, ::5], [30, 30]),
    ],
)
def test_which_slices_shorten_the_products(ending, rows):
    assert_rows(by_torchao(Block(ending), INT8["rows"]), rows)


@pytest.mark.parametrize(
    ("quantize", "rows"),
    [
        (lambda model: by_torchao(model, DYNAMIC_INTX["int4"]), [3, 3]),
        (lambda model: flows.fx(model, (X,)), [3, 3]),
        # The range of all the rows gives the second layer its scale.
        (flows.dynamic, [30, 3]),
    ],
)
def test_each_kind_of_quantization(quantize, rows):
    assert_rows(quantize(Block(lambda _, y: y[:, 0]).eval()), rows)


def test_open_axes():
    model, axes = by_torchao(Block(lambda _, y: y[:, -1]), INT8["rows"]), {0: Dim("batch"), 1: Dim("tokens")}
    mod = bridge.from_pytorch_quantized(model, X, dynamic_shapes=(axes,))
    assert list(map(str, rows_of_products(skip_rows(mod)))) == ["batch", "batch"]
    compiled = bridge.compile(mod)
    for x in (X, X[:1, :1], X[1:, 3:]):
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=1e-4)
