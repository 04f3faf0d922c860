"""Ops that hold a loop are spelled out for TVM 0.19, as are zero points by channel. A grid is sampled there too."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

import bridge
from tests import harness
from tests.kernels.test_channels import depthwise_by_channel
from tests.pytorch.flows import Fn
from tests.pytorch.test_loops import BAGS, Beside, arrays, assert_agrees

LAYERS = {
    "bytes": BAGS["bytes"],
    "max": BAGS["max"],
    "grid": lambda: (
        Fn(lambda _, x: F.grid_sample(x, x[..., :2], align_corners=True)),
        torch.randn(1, 2, 4, 5),
    ),
    "lstm": lambda: (tq.quantize_dynamic(nn.Sequential(nn.LSTM(6, 5))), torch.randn(2, 2, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(old_tvm, name):
    torch.manual_seed(0)
    layer, *inputs = LAYERS[name]()
    text = bridge.to_relay(bridge.from_pytorch_quantized(model := Beside(layer).eval(), tuple(inputs)))
    assert_agrees(model, inputs, old_tvm.run(text, *arrays(inputs), has_floats=True), 2e-5)


def test_a_zero_point_for_each_channel(old_tvm):
    mod = harness.module(*(case := depthwise_by_channel(np.random.default_rng(0), 5, "uint8")))
    (found,) = old_tvm.run(bridge.to_relay(mod), case[1], has_floats=True)
    assert np.abs(found.astype(int) - harness.reference(mod, case[1])).mean() < 0.01
