"""Unpacked weights are checked against the op that uses the packed ones."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq

import bridge
from bridge.frontend.pytorch import capture_model, unpacking
from tests.pytorch import flows
from tests.pytorch.flows import distance, steps_apart

AFFINE = tq.QConfig(tq.default_observer, tq.MinMaxObserver.with_args(dtype=torch.qint8))


def converted_and_true(layer, x, qconfig=tq.default_qconfig):
    """The second has the same codes and scales, and computes in float."""
    observed = flows.eager_observed(nn.Sequential(layer), (x,), qconfig)
    return tq.convert(observed), capture_model(observed, x).module


@pytest.mark.parametrize("engine", ["fbgemm", "x86", "onednn", "qnnpack"], indirect=True)
@pytest.mark.parametrize(
    ("arguments", "batch"),
    [
        ((16, 16, (2, 4), (1, 2)), 1),
        ((32, 16, 2, 2), 2),
        ((8, 24, (2, 6), (2, 1)), 1),
        ((8, 8, 2, 2, 0, 0, 1, False), 1),
        ((6, 10, 4, 2, 1), 2),
    ],
)
def test_transposed_convolutions_get_their_true_weights(engine, arguments, batch):
    x = torch.randn(batch, arguments[0], 7, 9)
    converted, true = converted_and_true(nn.ConvTranspose2d(*arguments), x)
    (ours,) = capture_model(converted, torch.zeros_like(x)).module(x)
    assert steps_apart(ours, true(x)[0]).max() <= 1
    assert torch.backends.quantized.engine == engine


@pytest.mark.parametrize("engine", ["fbgemm"], indirect=True)
@pytest.mark.parametrize("qconfig", [tq.default_qconfig, AFFINE])
def test_the_check_leaves_the_source_right(engine, qconfig):
    x = torch.randn(1, 16, 16, 16)
    layer = nn.ConvTranspose2d(16, 16, (2, 4), (1, 2))
    layer.weight += 0.03
    converted, true = converted_and_true(layer, x, qconfig)
    assert steps_apart(flows.run(converted, x), true(x)[0]).max() <= 1
    assert steps_apart(converted(x), true(x)[0]).max() <= 1


@pytest.mark.parametrize("engine", ["qnnpack", "fbgemm"], indirect=True)
@pytest.mark.parametrize("make", [lambda: nn.Linear(40, 56), lambda: nn.GRUCell(40, 8)])
def test_dynamic_layers_follow_the_engine_that_packed_them(engine, make):
    model, x = flows.dynamic(nn.Sequential(make())), torch.randn(14, 40)
    torch.backends.quantized.engine = "fbgemm" if engine == "qnnpack" else "qnnpack"
    assert distance(capture_model(model, x).module(x)[0], model(x)) < 1e-3


@pytest.mark.parametrize("engine", ["qnnpack"], indirect=True)
def test_weights_that_cannot_be_unpacked(engine):
    x = torch.randn(1, 2, 5, 5, 5)
    converted, _ = converted_and_true(nn.Conv3d(2, 3, 3), x)
    with pytest.raises(bridge.UnsupportedModelError, match=r"1\.0 .* cannot unpack .* before `convert`"):
        capture_model(converted, x)


@pytest.mark.parametrize("flow", [flows.eager, flows.dynamic])
def test_wrong_weights_that_cannot_be_recovered_are_refused(flow, monkeypatch):
    x = torch.randn(5, 24)
    model, unpacked = flow(nn.Sequential(nn.Linear(24, 24)), (x,)), unpacking.Unpacked

    def with_columns_reversed(packed, weight, bias):
        codes = weight.int_repr().flip(1)
        scale = weight.dequantize().abs().max().item() / 127
        return unpacked(packed, torch._make_per_tensor_quantized_tensor(codes, scale, 0), bias)

    monkeypatch.setattr(unpacking, "Unpacked", with_columns_reversed)
    with pytest.raises(bridge.UnsupportedModelError, match="unpacks other weights"):
        capture_model(model, x)
