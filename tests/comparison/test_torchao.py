"""`compare` on models from torchao's `quantize_`."""

import copy

import torch
from torch import nn

import bridge
from tests.pytorch import configs
from tests.pytorch.configs import DEPTH, quantized

CONFIGS = [
    configs.INT8["asymmetric_rows"],
    configs.INT8["static"],
    configs.WEIGHT_ONLY["packed"],
    configs.DYNAMIC_INTX["int3"],
]


def network(dtype):
    torch.manual_seed(0)
    layers = [quantized(nn.Linear(DEPTH, DEPTH, dtype=dtype), config) for config in CONFIGS]
    return nn.Sequential(*(part for layer in layers for part in (nn.LayerNorm(DEPTH, dtype=dtype), layer)))


def test_a_bfloat16_model_agrees_layer_by_layer():
    result = bridge.compare(network(torch.bfloat16), torch.randn(3, 5, DEPTH).bfloat16())
    assert result.ok, str(result)
    assert {"1", "3", "5", "7"} <= {layer.name for layer in result.layers}
    assert all(layer.native for layer in result.layers)
    assert result.layers[-1].dtype == "bfloat16"


def test_only_the_layer_with_a_wrong_scale_is_off():
    model = network(torch.float32)
    wrong = copy.deepcopy(model)
    wrong[5].weight.scale_and_zero[0, :, 0] *= 1.5
    result = bridge.compare(wrong, torch.randn(3, 5, DEPTH), reference=model)
    assert result.first_disagreement.name == "5"
    assert [layer.name for layer in result.layers if layer.max_steps > 0.01] == ["5"]
    assert all(layer.native for layer in result.layers)
