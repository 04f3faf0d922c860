"""Random small networks, each quantized by a random flow, are held to the whole-network bound."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import DeQuantStub, QuantStub

import bridge
from benchmarks.workloads import settle
from tests.pytorch import flows
from tests.pytorch.flows import Fn, distance
from tests.pytorch.test_networks import Joining

ACTIVATIONS = [
    nn.ReLU,
    nn.ReLU6,
    nn.Hardswish,
    nn.Hardsigmoid,
    nn.Sigmoid,
    nn.Tanh,
    nn.GELU,
    nn.ELU,
    nn.LeakyReLU,
]


def convolution(choose, rank, channels, out=None, stride=None):
    groups = choose([each for each in (1, 1, 2, 3, channels) if channels % each == 0 == (out or each) % each])
    kernel, dilation = choose([1, 3, 3, 5]), choose([1, 1, 2])
    out = out or groups * choose([1, 2] if groups > 3 else [1, 3, 8, 17])
    options = (stride or choose([1, 1, 2]), dilation * (kernel // 2), dilation, groups, choose([True, False]))
    return getattr(nn, f"Conv{rank}d")(channels, out, kernel, *options)


def image_layer(choose, shape):
    rank, channels, smallest = len(shape) - 2, shape[1], min(shape[2:])

    def named(name, *args, **kwargs):
        return getattr(nn, f"{name}{rank}d")(*args, **kwargs)

    def same_shape():
        return nn.Sequential(convolution(choose, rank, channels, channels, 1), choose(ACTIVATIONS)())

    layers = [
        lambda: convolution(choose, rank, channels),
        lambda: nn.Sequential(
            conv := convolution(choose, rank, channels), named("BatchNorm", conv.out_channels), nn.ReLU()
        ),
        lambda: choose(ACTIVATIONS)(),
        lambda: Joining(lambda f, x, y: f.add(x, y), same_shape()),
        lambda: Joining(lambda f, x, y: f.add_relu(x, y), same_shape()),
        lambda: Joining(
            lambda f, x, y: f.mul(x, y), nn.Sequential(named("AdaptiveAvgPool", 1), nn.Sigmoid())
        ),
        lambda: Joining(lambda f, x, y: f.cat([y, x], 1), same_shape()),
        lambda: named("ConstantPad", 1, 0.0),
        lambda: nn.GroupNorm(1, channels),
    ]
    if smallest >= 4:
        layers += [
            lambda: named(
                "MaxPool", choose([2, 3]), choose([1, 2]), choose([0, 1]), ceil_mode=choose([False, True])
            ),
            lambda: named(
                "AvgPool", 3, choose([1, 2]), choose([0, 1]), count_include_pad=choose([False, True])
            ),
            lambda: named("AdaptiveAvgPool", choose([2, 3])),
        ]
    if rank < 3 and smallest <= 12:
        layers.append(
            lambda: named("ConvTranspose", channels, choose([3, 8]), choose([2, 3, 4]), 2, choose([0, 1]))
        )
    if rank == 2 and smallest <= 12:
        layers.append(
            lambda: nn.Upsample(scale_factor=choose([2, 1.5]), mode=choose(["nearest", "bilinear"]))
        )
    return choose(layers)()


def token_layer(choose, shape):
    width = shape[-1]
    layers = [
        lambda: nn.Linear(width, choose([8, 17, 48, 65]), choose([True, False])),
        lambda: nn.Sequential(nn.Linear(width, choose([16, 31])), nn.ReLU()),
        lambda: choose(ACTIVATIONS)(),
        lambda: nn.LayerNorm(width),
        lambda: Joining(lambda f, x, y: f.add(x, y), nn.Linear(width, width)),
        lambda: Joining(lambda f, x, y: f.mul(x, y), nn.Sequential(nn.Linear(width, width), nn.Sigmoid())),
        lambda: Joining(lambda f, x, y: f.matmul(x, y.transpose(-1, -2)), nn.Linear(width, width)),
        lambda: Fn(lambda _, x: x.transpose(-1, -2)),
        lambda: Fn(lambda _, x: F.pad(x[..., 1::2], (1, 2))),
    ]
    return choose(layers)()


def random_network(choose):
    is_image = choose([True, True, False])
    if is_image:
        rank = choose([1, 2, 2, 2, 3])
        x = torch.randn(choose([2, 3]), choose([1, 3, 6, 16]), *(choose([7, 8, 13]) for _ in range(rank)))
    else:
        x = torch.randn(*choose([(32,), (2, 19), (2, 3, 9)]), choose([5, 16, 33]))
    layers, y = [], x
    for _ in range(choose([2, 3, 4, 6])):
        layers.append((image_layer if is_image else token_layer)(choose, y.shape))
        y = layers[-1](y)
    # Every flow quantizes a Linear, and it gives enough outputs for a distance to mean something.
    return settle(nn.Sequential(*layers, nn.Linear(y.shape[-1], 24)), (x,)), x


def with_stubs_around_norms(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm1d):
                setattr(parent, name, nn.Sequential(DeQuantStub(), child, QuantStub()))
    return model


# What is imported, and the model whose own run sets the bound.
FLOWS = {
    "eager": (flows.eager, flows.eager),
    "fx": (flows.fx, flows.fx),
    "fx observed": (flows.fx_observed, flows.reference),
    "fx qat": (flows.fx_qat, flows.fx_qat),
    "reference": (flows.reference, flows.reference),
    "pt2e": (flows.pt2e, flows.pt2e),
    "dynamic": (flows.dynamic, flows.dynamic),
}


@pytest.mark.parametrize("engine", ["fbgemm"], indirect=True)  # oneDNN's transposed convolution is wrong.
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 300))]
)
def test_random_network(engine, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    model, x = random_network(choose)
    imported, runnable = FLOWS[choose(list(FLOWS))]
    source = imported(model, (x,))
    try:
        theirs = (source if runnable is imported else runnable(model, (x,)))(x)
    except NotImplementedError:  # Eager mode leaves BatchNorm1d float, and then cannot run it.
        theirs = flows.eager(with_stubs_around_norms(copy.deepcopy(model)), (x,))(x)
    ours = bridge.compile(bridge.from_pytorch_quantized(source, torch.zeros_like(x)))(x)
    assert distance(ours, model(x)) <= 1.2 * distance(theirs, model(x))
