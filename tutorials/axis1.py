"""Compile weights that have a scale for each input channel, by importing the model before `convert`.

On such weights PyTorch's `convert` raises IndexError, or silently gives a wrong model.
"""

import warnings

import torch
from torch import nn
from torch.ao import quantization

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.
torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.randn(64, 100)
model = nn.Sequential(quantization.QuantStub(), nn.Linear(100, 90), quantization.DeQuantStub())
model[1].weight *= torch.logspace(-1, 0, 100)  # Columns of unlike sizes are the reason to choose this axis.
weight = quantization.default_per_channel_weight_fake_quant.with_args(ch_axis=1)
model.qconfig = quantization.QConfig(activation=quantization.default_fake_quant, weight=weight)
quantization.prepare_qat(model, inplace=True)
model(x)  # Training would go here.
model.apply(quantization.disable_observer).eval()

compiled = bridge.compile(bridge.from_pytorch_quantized(model, x))


def steps_off(output):
    return ((output - model(x)).abs() / model[1].activation_post_process.scale).round().max()


print(f"compiled:          up to {steps_off(compiled(x)):.0f} steps from the fake-quantized model")
print(f"PyTorch's convert: up to {steps_off(quantization.convert(model)(x)):.0f} steps")
assert steps_off(compiled(x)) <= 1
