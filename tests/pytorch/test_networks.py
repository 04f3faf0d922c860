"""Whole networks: every product is an integer op, and the result is as good as the source's own."""

import pytest
import torch
from torch import nn
from torch.ao.nn.quantized import FloatFunctional

import bridge
from benchmarks import workloads
from benchmarks.networks import conv_bn
from tests.pytorch import flows
from tests.pytorch.flows import assert_within_bound, float_products


class Joining(nn.Module):
    """`join(functional, x, *results of the branches)`, written so that eager mode can run it."""

    def __init__(self, join, *branches):
        super().__init__()
        self.join, self.branches, self.functional = join, nn.ModuleList(branches), FloatFunctional()

    def forward(self, x):
        return self.join(self.functional, x, *[branch(x) for branch in self.branches])


def head(width):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.0), nn.Linear(width, 40)]


def mobilenet_v3():
    squeeze = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 8, 1), nn.ReLU(), nn.Conv2d(8, 24, 1), nn.Hardsigmoid()
    )
    block = nn.Sequential(
        conv_bn(8, 24, 1),
        nn.Hardswish(inplace=True),
        conv_bn(24, 24, 5, groups=24),
        nn.ReLU6(inplace=True),
        Joining(lambda f, x, gate: f.mul(x, gate), squeeze),
        conv_bn(24, 8, 1),
    )
    return nn.Sequential(
        conv_bn(3, 8, 3, 2), nn.Hardswish(), Joining(lambda f, x, y: f.add(x, y), block), *head(8)
    )


def unet():
    def level(width, inner, up):
        down = nn.Sequential(nn.MaxPool2d(2), conv_bn(width, 2 * width, 3), nn.LeakyReLU(0.1), inner, up)
        return nn.Sequential(
            Joining(lambda f, x, y: f.cat([x, y], 1), down), conv_bn(3 * width, width, 3), nn.ReLU()
        )

    deep = level(12, nn.Identity(), nn.Upsample(scale_factor=2, mode="bilinear"))
    return nn.Sequential(
        conv_bn(3, 6, 3), nn.ReLU(), level(6, deep, nn.ConvTranspose2d(12, 12, 2, 2)), nn.Conv2d(6, 2, 1)
    )


def inception():
    branches = (
        nn.Sequential(conv_bn(12, 6, 1), nn.ReLU()),
        nn.Sequential(
            nn.Conv2d(12, 4, (1, 7), padding=(0, 3)), nn.ReLU(), nn.Conv2d(4, 5, (7, 1), padding=(3, 0))
        ),
        nn.Sequential(nn.AvgPool2d(3, 1, 1), conv_bn(12, 7, 1)),
        nn.MaxPool2d(3, 1, 1),
    )
    mixed = Joining(lambda f, _, *parts: f.cat(parts, 1), *branches)
    return nn.Sequential(conv_bn(3, 12, 3), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), mixed, *head(30))


@pytest.mark.parametrize("engine", ["fbgemm"], indirect=True)  # oneDNN's transposed convolution is wrong.
@pytest.mark.parametrize("flow", [flows.eager, flows.fx])
@pytest.mark.parametrize("make", [mobilenet_v3, unet, inception])
def test_small_networks(engine, make, flow):
    x = torch.randn(4, 3, 16, 16)
    model = workloads.settle(make(), (x,))
    quantized = flow(model, (x,))
    mod = bridge.from_pytorch_quantized(quantized, x)
    assert not float_products(mod)
    assert_within_bound(bridge.compile(mod)(x), quantized(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["fx", "pt2e"])
@pytest.mark.parametrize(
    "name", ["linear3d", "siren", "scores", "encoder", "resnet18", "resnet50", "mobilenet_v2"]
)
def test_workloads(name, flow):
    model, inputs = workloads.workload(name)
    quantized = (
        workloads.best_pytorch_int8(name, model, inputs) if flow == "fx" else flows.pt2e(model, inputs)
    )
    mod = bridge.from_pytorch_quantized(quantized, inputs)
    assert not float_products(mod)
    assert_within_bound(bridge.compile(mod)(*inputs), quantized(*inputs), model(*inputs))
