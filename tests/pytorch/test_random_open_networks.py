"""A random network is compiled once with open axes, and must give what its static build gives at each size."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import bridge
from benchmarks.workloads import settle
from tests.harness import _TARGETS, backend_of, build, loaded
from tests.kernels.open_harness import guarded
from tests.pytorch import flows
from tests.pytorch.flows import Fn
from tests.pytorch.test_networks import Joining
from tests.pytorch.test_random_networks import convolution

SEEDS = int(os.environ.get("RANDOM_NETWORKS", 72))
ISAS = [isa for isa in _TARGETS if isa != "portable"]
# No layer here sums floats, whose order may differ between two builds.
ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Sigmoid, nn.Tanh]


def image_layer(choose, rank, channels):
    def named(name, *args, **kwargs):
        return getattr(nn, f"{name}{rank}d")(*args, **kwargs)

    def same_shape():
        return nn.Sequential(convolution(choose, rank, channels, channels, 1), choose(ACTIVATIONS)())

    return choose(
        [
            lambda: convolution(choose, rank, channels),
            lambda: nn.Sequential(convolution(choose, rank, channels, choose([16, 24, 65])), nn.ReLU()),
            lambda: Joining(lambda f, x, y: f.add(x, y), same_shape()),
            lambda: Joining(lambda f, x, y: f.mul(x, y), same_shape()),
            lambda: Joining(lambda f, x, y: f.cat([y, x], 1), same_shape()),
            lambda: Joining(lambda f, x, y: f.cat([y, x], -1), same_shape()),
            lambda: named("MaxPool", 3, choose([1, 2]), 1, ceil_mode=choose([False, True])),
            lambda: named("ConvTranspose", channels, choose([3, 8]), choose([2, 3, 4]), 2),
            lambda: nn.Upsample(scale_factor=2),
            lambda: Fn(lambda _, x: x[..., ::2]),
        ]
    )()


def token_layer(choose, _rank, width):
    def attention(f, x, y):
        return f.matmul(f.matmul(x, y.transpose(-1, -2)), y)

    return choose(
        [
            lambda: nn.Linear(width, choose([8, 17, 48, 130]), choose([True, False])),
            lambda: nn.Sequential(nn.Linear(width, choose([16, 31, 64])), choose(ACTIVATIONS)()),
            lambda: Joining(lambda f, x, y: f.add(x, y), nn.Linear(width, width)),
            lambda: Joining(lambda f, x, y: f.cat([x, y], 1), nn.Linear(width, width)),
            lambda: Joining(attention, nn.Linear(width, width)),
        ]
    )()


def random_network(choose):
    """With an example, and its open axes."""
    rank = choose([0, 0, 1, 2, 2])
    features = choose([1, 3, 6, 16] if rank else [5, 16, 33])
    x = torch.randn(2, features, *[9, 12][:rank]) if rank else torch.randn(2, 9, features)
    layers = [convolution(choose, rank, features) if rank else nn.Linear(features, choose([12, 32]))]
    for _ in range(choose([1, 2, 3])):
        y = nn.Sequential(*layers)(x)
        layers.append((image_layer if rank else token_layer)(choose, rank, y.shape[1 if rank else -1]))
    candidates = [0, *range(2, x.ndim)] if rank else [0, 1]
    axes = choose([candidates, candidates, [choose(candidates)]])
    return settle(nn.Sequential(*layers), (x,)), x, axes


@pytest.mark.parametrize("engine", ["fbgemm"], indirect=True)
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 10)) for n in range(SEEDS)]
)
def test_one_build_has_the_bits_of_every_static_one(engine, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    model, x, axes = random_network(choose)
    source = flows.eager(model, (x,))
    mod = bridge.from_pytorch_quantized(source, x, dynamic_shapes=({axis: Dim(f"n{axis}") for axis in axes},))
    backend = backend_of(ISAS[seed % len(ISAS)])
    ours = loaded(build(mod, backend))

    # Static builds have the same bits on every instruction set, and the portable one is the quickest to make.
    for turn in range(8):
        shape = [
            choose([1, 2, 3] if axis == 0 and len(axes) > 1 else [1, 2, 3, 5, 7, 16, 17, 31, 33, 50, 64, 67])
            if axis in axes
            else size
            for axis, size in enumerate(x.shape)
        ]
        x = torch.randn(shape)
        fixed = bridge.from_pytorch_quantized(source, x)
        expected = loaded(build(fixed, backend if turn == 0 else backend_of("portable")))(x.numpy())
        for at_end in (False, True):
            np.testing.assert_array_equal(ours(guarded(x.numpy(), at_end)), expected, str(shape), strict=True)
