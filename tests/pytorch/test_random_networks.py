"""Random small networks, each quantized by a random flow, are held to the whole-network bound."""

import copy
import itertools
import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import DeQuantStub, QuantStub

import bridge
from benchmarks.workloads import settle
from bridge.targets.registry import backend_for
from bridge.targets.spec import parse_target
from tests.harness import build, loaded
from tests.pytorch import flows
from tests.pytorch.flows import Fn, distance
from tests.pytorch.test_networks import Joining

SEEDS = int(os.environ.get("RANDOM_NETWORKS", 300))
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
    groups = choose(
        [count for count in (1, 1, 2, 3, channels) if channels % count == 0 == (out or count) % count]
    )
    kernel, dilation = choose([1, 3, 3, 5]), choose([1, 1, 2])
    out = out or groups * choose([1, 2] if groups > 3 else [1, 3, 8, 17])
    options = (stride or choose([1, 1, 2]), dilation * (kernel // 2), dilation, groups, choose([True, False]))
    return getattr(nn, f"Conv{rank}d")(channels, out, kernel, *options)


def any_convolution(choose, shape):
    return convolution(choose, len(shape) - 2, shape[1], stride=1)


def rearranging_layer(choose, shape):
    """Views, transposes and softmax, which the channels-last layout has to pass through."""
    (batch, channels, *image), rank = shape, len(shape)
    first, second = choose(list(itertools.combinations(range(1, rank), 2)))
    order, axis = (0, *choose(list(itertools.permutations(range(1, rank))))), choose(range(1, rank))
    groups = choose([count for count in (1, 2, 3, 4) if channels % count == 0])

    def moving(function):
        return Fn(lambda _, x: function(x))

    layers = [
        moving(lambda x: x.transpose(first, second)),
        moving(lambda x: x.permute(order).contiguous()),
        moving(lambda x: x.reshape(batch, groups, -1, *image).transpose(1, 2).reshape(shape)),
        moving(lambda x: x.transpose(first, second).reshape(shape)),
        moving(lambda x: x.reshape(batch, channels // groups, groups * image[0], *image[1:])),
        moving(lambda x: x[:, channels // 2 :, ::2]),
        nn.Softmax(axis),
        nn.Sequential(moving(lambda x: x.flatten(2)), nn.Softmax(-1), moving(lambda x: x.reshape(shape))),
        Joining(lambda f, x, y: f.mul(x, y), nn.Softmax(axis)),
        Joining(lambda f, x, y: f.add(x, y), moving(lambda x: x.transpose(first, second).reshape(shape))),
        Joining(lambda f, x, y: f.cat([x, y], axis), moving(lambda x: x.permute(order).reshape(shape))),
    ]
    if shape[-1] == shape[-2]:
        layers += [
            Joining(lambda f, x, y: f.add(x, y), moving(lambda x: x.transpose(-1, -2))),
            Joining(lambda f, x, y: f.mul(y, x), moving(lambda x: x.transpose(-1, -2))),
            Joining(lambda f, x, y: f.matmul(y, x.transpose(-1, -2)), nn.Softmax(-1)),
        ]
    return choose(layers)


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
            lambda: named("ConvTranspose", channels, choose([3, 8]), choose([2, 3, 4, 6]), 2, choose([0, 1]))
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
        image = [choose([7, 8, 13]) for _ in range(rank)]
        x = torch.randn(choose([2, 3]), choose([1, 3, 6, 16]), *choose([image, image[:1] * rank]))
    else:
        x = torch.randn(*choose([(32,), (2, 19), (2, 3, 9)]), choose([5, 16, 33]))
    layers, y = [], x
    kinds = [image_layer if is_image else token_layer] * choose([2, 3, 4, 6])
    if is_image and choose([True, False]):
        kinds[1:] = [any_convolution, *[rearranging_layer] * choose([1, 2, 3]), any_convolution]
    for kind in kinds:
        layer = kind(choose, tuple(y.shape))
        if (result := layer(y)).numel():  # Cropping can leave nothing, which PyTorch cannot quantize.
            layers.append(layer)
            y = result
    # Every flow quantizes a Linear, and it gives enough outputs for a distance to mean something.
    return settle(nn.Sequential(*layers, nn.Linear(y.shape[-1], 24)), (x,)), x


def with_stubs_around_float_layers(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm1d | nn.Softmax | nn.ConstantPad3d):
                setattr(parent, name, nn.Sequential(DeQuantStub(), child, QuantStub()))
    return model


def with_small_tiles(mod):
    """The same passes and kernels in half the time, most of which goes to unrolling the default tiles."""

    def choose(space):
        if space.default.microkernel == "tile_dot":  # Its height is fixed.
            return space.default
        return replace(space.default, rows=min(space.default.rows, 2), vectors=1, unroll=1)

    model = loaded(build(mod, backend_for(parse_target("llvm")), choose))
    return lambda x: torch.from_numpy(model(x.numpy()))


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
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 14)) for n in range(SEEDS)]
)
def test_random_network(engine, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    model, x = random_network(choose)
    imported, runnable = list(FLOWS.values())[seed % len(FLOWS)]
    source = imported(model, (x,))
    theirs = source if runnable is imported else runnable(model, (x,))
    try:
        theirs(x)
    except RuntimeError:  # Eager mode leaves some layers as they are, and then cannot run them.
        theirs = flows.eager(with_stubs_around_float_layers(copy.deepcopy(model)), (x,))
    mod = bridge.from_pytorch_quantized(source, torch.zeros_like(x))
    ours = bridge.compile(mod) if seed < 14 or seed % 10 == 0 else with_small_tiles(mod)

    def is_within_bound(inputs):
        found, bound, exact = (torch.cat([run(x) for x in inputs]) for run in (ours, theirs, model))
        return distance(found, exact) <= 1.2 * distance(bound, exact)

    # A pool can leave so few values that how a handful of ties round decides both distances.
    assert is_within_bound([x]) or is_within_bound([x, *(x + 0.02 * torch.randn(31, *x.shape))])
