"""Common ops reach kernels of our own, with no gather, and agree with PyTorch."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import bridge
from tests import harness
from tests.pytorch import flows
from tests.pytorch.flows import Fn
from tests.pytorch.test_float_ops import Applied, assign

torch.manual_seed(0)
X, FILTERS = torch.randn(2, 6, 11, 38), torch.randn(6, 6, 1, 1) / 3
each_isa = pytest.mark.parametrize("isa", ["avx512_vnni", "avx2"])


def between_convolutions(function):
    return lambda x: F.conv2d(function(F.conv2d(x, FILTERS)), FILTERS)


def sampled(channels, **options):
    return lambda x: F.grid_sample(x[:, :channels], x[:, 4:].permute(0, 2, 3, 1) * 0.9, **options)


def woven(x):
    y = torch.zeros_like(x)
    y[..., 0::2], y[..., 1::2] = -x[..., 1::2], x[..., 0::2]
    return y


RESIZES = [
    partial(F.interpolate, scale_factor=3, mode="bilinear"),
    partial(F.interpolate, size=(40, 17), mode="bilinear", align_corners=True),
    partial(F.interpolate, size=(5, 45), mode="bicubic"),
    partial(F.interpolate, scale_factor=2),
]
CASES = {
    "resizes": [
        *RESIZES,
        *map(between_convolutions, RESIZES),
        lambda x: F.interpolate(x[0], 50, mode="linear"),
    ],
    "grids": [
        sampled(channels, mode=mode, padding_mode=padding, align_corners=aligns)
        for channels, mode, padding, aligns in [
            (1, "bilinear", "zeros", False),
            (6, "bilinear", "zeros", True),
            (3, "bilinear", "reflection", True),
            (6, "bilinear", "reflection", False),
            (2, "nearest", "border", True),
            (5, "nearest", "zeros", False),
        ]
    ],
    "slices": [
        woven,
        lambda x: assign(x, (slice(None), slice(1, 4), slice(2, 9), slice(3, 30)), x[:, :3, :7, :27] * 2),
        lambda x: assign(x, (1, slice(None), 4), 7.0),
        lambda x: assign(x.mT, (..., slice(3, None), slice(None)), x[..., 3:].mT + 1),
        lambda x: x.select_scatter(x[:, 0], 1, 3),
        lambda x: F.pad(x, (2, 1, 1, 3), "circular"),
        lambda x: F.pad(x, (2, 1, 0, 3, 1, 0), value=2.5),
        between_convolutions(lambda x: F.pad(x, (2, 1, 1, 3))),
        between_convolutions(lambda x: F.channel_shuffle(x, 2)),
        lambda x: torch.stack([x, -x], -1),
    ],
}


@each_isa
@pytest.mark.parametrize("kind", CASES)
def test_ops(isa, kind):
    model = Applied(CASES[kind])
    built = harness.build_for(isa, bridge.from_pytorch_quantized(model, X))
    assert not [each for each in built.lowered.launches if each.kernel.startswith(("TVM", "gather"))]
    found = list(map(torch.from_numpy, harness.execute(built, X.numpy())))
    torch.testing.assert_close(found, tree_leaves(model(X)), rtol=0, atol=3e-5)


@pytest.mark.parametrize(("start", "kernels"), [(4, ["concatenate"]), (3, ["elementwise", "concatenate"])])
def test_a_cheap_op_is_stored_only_if_its_slices_overlap(start, kernels):
    model = Fn(lambda _, x: torch.cat([(y := x * 2)[:, :, start:], y[:, :, :4]], 2))
    built = harness.build_for("avx2", bridge.from_pytorch_quantized(Applied([model]), X))
    found = [each.kernel.split(",")[0] for each in built.lowered.launches if "qnn.quantize" not in each.ops]
    assert found == kernels
    np.testing.assert_array_equal(harness.execute(built, X.numpy())[0], model(X))


@pytest.mark.parametrize("kind", ["resizes", "grids"])
def test_open_images(kind):
    model = Applied(CASES[kind][::2])
    compiled = bridge.compile(
        bridge.from_pytorch_quantized(model, X, dynamic_shapes=({2: Dim("height"), 3: Dim("width")},))
    )
    for x in (X[..., :3, :2], torch.randn(2, 6, 37, 70)):
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (nn.ConvTranspose2d(6, 6, 4, 2, 1, groups=6), "depthwise"),
        (nn.Conv2d(6, 18, 3, groups=6), "depthwise"),
        (nn.Conv2d(6, 8, 3, padding=1, padding_mode="circular"), "convolution"),
        (nn.Conv2d(6, 1, 1), "one column"),
    ],
)
def test_convolutions_run_in_integers(layer, kernel):
    ops = torch.ops.quantized_decomposed
    scales = layer.weight.detach().flatten(1).abs().amax(1) / 127
    parameters = (scales, torch.zeros(len(scales), dtype=torch.long), 0, -127, 127, torch.int8)
    codes = ops.quantize_per_channel(layer.weight.detach(), *parameters)

    def forward(self, x):
        weights = {"weight": ops.dequantize_per_channel(codes, *parameters)}
        return torch.func.functional_call(self.layer, weights, flows.rounded(x))

    model = Fn(forward, layer=layer).eval()
    mod = bridge.from_pytorch_quantized(model, X)
    compiled = bridge.compile(mod)
    assert not flows.float_products(mod) and any(
        each.kernel.startswith(kernel) for each in compiled.manifest.launches
    )
    torch.testing.assert_close(compiled(X), model(X).detach(), rtol=0, atol=1e-5)


def by_einsum(x):
    scores = torch.einsum("bhqd,bhkd->bhqk", x, x.flip(1)) / math.sqrt(x.shape[-1])
    return torch.einsum("bhqk,bhkd->bhqd", torch.tanh(scores / 5).mul(5).softmax(-1), x)


def by_baddbmm(x):
    rows = x.flatten(0, 1)
    scores = torch.baddbmm(rows[..., :1].mT, rows, rows.mT, alpha=0.1).unflatten(0, x.shape[:2])
    return scores.masked_fill(x[:, :1, None, :, 0] > 1, -1e9).softmax(-1).flatten(0, 1).bmm(rows)


HEADS = nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)
SPELLINGS = [
    lambda x: F.scaled_dot_product_attention(x, x * 0.5, -x, is_causal=True),
    lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:4], x[:, :1, None, :, 0] > 0, enable_gqa=True
    ),
    lambda x: F.scaled_dot_product_attention(
        x, x[:, :1], x[:, 1:2], x[:, :1, :, :1] > x[:, :1, None, :, 1], enable_gqa=True
    ),
    lambda x: HEADS(x[:, 0], x[:, 1], x[:, 2], key_padding_mask=x[:, 0, :, 0] > 1)[0],
    by_einsum,
    by_baddbmm,
]


@pytest.mark.parametrize("axes", [None, ({0: Dim("batch"), 2: Dim("tokens")},)])
def test_every_spelling_of_attention_is_fused(axes):
    torch.manual_seed(0)
    model, x = Applied(SPELLINGS), torch.randn(2, 6, 70, 8)
    compiled = bridge.compile(bridge.from_pytorch_quantized(model, x, dynamic_shapes=axes))
    kernels = [launch.kernel for launch in compiled.manifest.launches]
    assert sum(kernel.startswith("attention") for kernel in kernels) == len(SPELLINGS), kernels
    for given in [x, *[torch.randn(3, 6, 133, 8)] * bool(axes)]:
        torch.testing.assert_close(compiled(given), model(given), rtol=0, atol=2e-5)
