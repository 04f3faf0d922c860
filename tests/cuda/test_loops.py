"""Bags, recurrent layers and zero points by channel, which the CPU's tests define."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq

import bridge
from tests.cuda.harness import artifact, check_exact
from tests.kernels.test_channels import depthwise_by_channel
from tests.pytorch.test_loops import BAGS, KEYS, OFFSETS, Beside, arrays, assert_agrees


@pytest.mark.parametrize("name", ["mean", "max", "bytes"])
def test_embedding_bags(card, name):
    torch.manual_seed(0)
    layer, *inputs = BAGS[name]()
    packed = artifact(bridge.from_pytorch_quantized(model := Beside(layer).eval(), tuple(inputs)))
    assert_agrees(model, inputs, card.run(packed, arrays(inputs)).outputs, 2e-5)


def test_a_bag_checks_its_keys_and_offsets(card):
    packed = artifact(bridge.from_pytorch_quantized(Beside(nn.EmbeddingBag(30, 4)).eval(), (KEYS, OFFSETS)))
    for inputs, cause in [((KEYS + 1, OFFSETS), "30 entries"), ((KEYS, OFFSETS.flip(0)), "offsets")]:
        with pytest.raises(bridge.InputError, match=cause):
            card.run(packed, arrays(inputs))


def test_a_recurrent_layer_is_unrolled(card):
    torch.manual_seed(0)
    model, x = tq.quantize_dynamic(Beside(nn.GRU(6, 5)).eval()), torch.randn(3, 2, 6)
    assert_agrees(
        model, [x], card.run(artifact(bridge.from_pytorch_quantized(model, x)), [x.numpy()]).outputs, 1e-5
    )


def test_a_zero_point_for_each_channel(card):
    network, x = depthwise_by_channel(np.random.default_rng(0), 12, "uint8")
    check_exact(card, network, x)
