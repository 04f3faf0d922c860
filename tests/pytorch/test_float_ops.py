"""Float and integer ops, with awkward arguments, against PyTorch: no converter may be silently wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import bridge
from bridge.frontend.pytorch import capture_model
from bridge.frontend.pytorch.primitives import PRIMITIVES

torch.manual_seed(0)
X = torch.randn(2, 4, 7, 6)
W = torch.randn(4, 2, 3, 3)
ROWS = torch.tensor([2, 0, -1])
MASK = torch.rand(7, 7) > 0.4


def ints(x):
    return (x * 4).long()


def assign(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def write_through_view(x):
    y = x * 2
    earlier_view = y.transpose(1, 2)
    y[:, 1::2].relu_().add_(1)
    y.view(-1)[5] = 9
    return earlier_view + 0, y


def fill_zeros(x):
    y = torch.zeros(3, 7, 6)
    before = x[0, 0] + y
    y[1] = x[1, 2]
    y[2, :, 0] += x[0, 0, :, 1]
    return y, before


def change_a_constant(x):
    offset = torch.ones(6)
    first = x + offset
    offset *= 3
    return first, x + offset


def change_shape_in_place(x):
    y = x + 1
    y.unsqueeze_(0).transpose_(1, 2).squeeze_(0).data.mul_(2)
    return y


def into_out(x):
    y = torch.empty(0)
    torch.mul(x, x, out=y)
    return y


def module(layer, shape=None):
    layer.eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    for name, buffer in layer.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 2)
    return lambda x: layer(x if shape is None else x.reshape(shape))


UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac isfinite isinf isnan log "
    "log10 log1p log2 logit logical_not neg reciprocal round rsqrt sigmoid sign sin sinc sinh sqrt square "
    "tan tanh trunc"
)
ACTIVATIONS = "relu relu6 selu silu mish gelu hardsigmoid hardswish logsigmoid softsign tanhshrink"
BINARY = (
    "add sub mul div maximum minimum eq ne lt le gt ge atan2 hypot logaddexp logical_and logical_or logical_xor "
    "remainder fmod floor_divide pow"
)

CASES = {
    "unary": [lambda x, name=name: getattr(torch, name)(x * 2) for name in UNARY.split()],
    "activations": [
        *(
            lambda x, name=name: getattr(F, name)(x * 40) + getattr(F, name)(x)
            for name in ACTIVATIONS.split()
        ),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.hardtanh(x, -0.3, 2.0),
        lambda x: F.leaky_relu(x, 3),
        lambda x: F.elu(x, 0.5),
        lambda x: F.celu(x, 2.0),
        lambda x: F.softplus(x * 50, 2, 10),
        lambda x: F.softshrink(x, 0.2),
        lambda x: F.hardshrink(x, 0.7),
        lambda x: F.threshold(x, 0.1, -2),
        lambda x: F.prelu(x, W[:, 0, 0, 0]),
        lambda x: F.glu(x, 1),
        lambda x: F.dropout(x, 0.5, False),
        lambda x: torch.log1p(x * 1e-6) * 1e6,
        lambda x: torch.expm1(x * 1e-6) * 1e6,
        lambda x: torch.logaddexp(x * 200, x.flip(0) * 200),
    ],
    "binary": [lambda x, name=name: getattr(torch, name)(x, x[0, 0, 0] + 0.01) for name in BINARY.split()],
    "scalars": [
        lambda x: torch.add(x, x[0], alpha=3),
        lambda x: torch.sub(x, 2, alpha=0.5),
        lambda x: torch.rsub(x, 2, alpha=3),
        lambda x: 2 / x + 2**x + x**3 + x**-2 + x**0,
        lambda x: x.abs() ** 0.5 + x.abs() ** 1.7,
        lambda x: x.clamp(min=0.2) + x.clamp(max=-0.1) + x.clamp(1, -1) + x.clamp(x[0], x[1]),
        lambda x: x.round(decimals=1),
        lambda x: torch.div(x, 0.3, rounding_mode="trunc"),
        lambda x: x.masked_fill(x > 0, -math.inf),
        lambda x: torch.where(x > 0, 1, x),
        lambda x: torch.lerp(x, x[0], 0.3) + torch.addcmul(x, x, x[1], value=2),
        lambda x: (1 / x.relu()).nan_to_num(posinf=7.0),
        lambda x: (x.double() * 1e-60 * 1e60).float(),
    ],
    "integers": [
        lambda x: (torch.where(x > 0, x > 1, x < -1), torch.where(x > 0, True, x < -1), (x > 0).tril()),
        lambda x: ints(x) * 0.5,
        lambda x: ints(x) / 3,
        lambda x: ints(x) // -3,
        lambda x: ints(x) % -3,
        lambda x: ints(x) // (ints(x[0]).abs() + 1),
        lambda x: torch.fmod(ints(x), 3),
        lambda x: torch.div(ints(x), 3, rounding_mode="trunc"),
        lambda x: ints(x) > 0.5,
        lambda x: ints(x) ** 5,
        lambda x: ints(x).int() + ints(x) - 2**40,
        lambda x: ints(x).sin(),
        lambda x: ints(x).clamp(-1, 2).floor().relu().abs().neg().sign(),
        lambda x: (ints(x) & 5) | (~ints(x) ^ 3),
        lambda x: (x > 0) + (x < -1),
        lambda x: ~(x > 0) & (x > -1) | (x == 0),
        lambda x: (x > 0) * x + (x * 0.1).bool(),
        lambda x: (x > 0).sum(1) + (x > 0).cumsum(-1).sum(1),
        lambda x: ints(x).abs().to(torch.uint8).sum(),
        lambda x: F.one_hot(ints(x).abs().clamp(max=4), 5),
        lambda x: torch.isin(ints(x), ROWS),
    ],
    "reductions": [
        lambda x: (x.sum(), x.sum((0, -1), True), x.mean(), x.mean(-2), x[0, 0, 0, 0].sum()),
        lambda x: (x.max(), x.amin((1, 2)), *x.max(1), *x.min(-1, True)),
        lambda x: (x.argmax(), x.argmin(keepdim=True), ints(x).argmax(2)),
        lambda x: ((x > 1).any(1), (x > -1).all(-1, True), ints(x).any(), x.all()),
        lambda x: (
            x.var(1),
            x.std((0, 2), correction=0, keepdim=True),
            *torch.var_mean(x),
            *torch.std_mean(x, 1),
        ),
        lambda x: (x.prod(1), x[0, 0, 0].prod(), x.cumsum(-2)),
        lambda x: (x.norm(), x.norm(1, 1), x.norm(math.inf, (1, 2)), F.normalize(x), x.logsumexp(2)),
        lambda x: F.cosine_similarity(x[0], x[1]),
        lambda x: (x.softmax(1), (x * 100).log_softmax(-1), F.softmin(x, 0)),
    ],
    "sorting": [
        lambda x: (*(x + X * 0.01).topk(3), *(x + X * 0.01).topk(2, 1, largest=False)),
        lambda x: (*(x + X * 0.01).sort(2, descending=True), (x + X * 0.01).argsort()),
    ],
    "shapes": [
        lambda x: (x[1, ::2, -3:, None], x[..., 1:-1:3], x[:, -1], x.narrow(2, 2, 3), x[:, 2:99]),
        lambda x: (
            x.permute(3, -4, 1, 2),
            x.mT,
            x[0, 0].t(),
            x.movedim(1, -1).flatten(1),
            x.unflatten(3, (2, 3)),
        ),
        lambda x: (
            x[:1, :, :1].squeeze(),
            x.squeeze(1),
            x[:, :1].expand(3, -1, 5, -1, -1),
            x[0, 0, 0, 0].view(1),
        ),
        lambda x: (*x.chunk(3, 2), *x.split([1, 5], -1), *x.unbind(0), *x.tensor_split(2, 2)),
        lambda x: (torch.cat([x, ints(x), x[:, :0], torch.empty(0)], -3), torch.stack([x, X], -1)),
        lambda x: (x.repeat(2, 1, 2, 1, 3), x.repeat_interleave(2, 1), x.tile(2)),
        lambda x: (x.flip(1, 3), x.roll((1, -2), (1, 2)), x.roll(5), x.rot90(1, (2, 3))),
        lambda x: (x.tril(1), x.triu(-2), x.diagonal(1, 2, 3), x.unfold(2, 3, 2)),
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, :6], 3), F.channel_shuffle(x, 2)),
        lambda x: (F.pad(x, (1, -2, 0, 3), value=1.5), F.pad(ints(x), (0, 0, 0, 0, 1, 1))),
        lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
        lambda x: F.unfold(x, 3, padding=1, stride=2),
        lambda x: (x.new_ones(3) + torch.zeros_like(x).sum(), torch.full_like(x, 2), x.detach().contiguous()),
    ],
    "indexing": [
        lambda x: (
            x[:, ROWS],
            x[:, ROWS, :, ROWS],
            x[:, ROWS[:, None], ROWS],
            x[:, :, MASK[0]],
            x[:, [1, 3]],
        ),
        lambda x: (x[:, ints(x[0, 0]).clamp(-4, 3)], X[:, x[0, 0].argmax(0) % 4, x[0, 1].argmin(0)]),
        lambda x: (
            x.gather(2, ints(x[:1, :3]).abs().clamp(max=6)),
            x.take(ROWS),
            x.index_select(-1, ROWS[:2]),
            x.index_copy(-1, x.flatten()[:2].argmax(0, keepdim=True), 2 * x[..., :1]),
            x.transpose(0, -1).index_put([x.flatten()[:2].argmin(0, keepdim=True) - 2], torch.tensor(7.0)),
        ),
        lambda x: F.embedding(ints(x).abs().clamp(max=6).int(), X[0, 0]),
        lambda x: (assign(x, x > 0, 2), assign(x, (0, ROWS), x[1, :3]), assign(x, (..., 0), ints(x[..., 1]))),
        lambda x: x.scatter(3, torch.tensor([[[[4, 1]]]]), x * 2),
        lambda x: torch.slice_scatter(x, x[:, :2] * 2, 1, 1, 3),
        write_through_view,
        fill_zeros,
        change_a_constant,
        change_shape_in_place,
        into_out,
    ],
    "products": [
        lambda x: (x @ x[0].mT, x @ x[0, 0, 0], x[0, 0, :, 0] @ x, x[0, 0, 0] @ x[1, 1, 1]),
        lambda x: (
            torch.addmm(MASK.float(), x[0, 0], x[0, 1].t(), beta=2, alpha=3),
            torch.outer(x[0, 0, 0], ROWS),
        ),
        lambda x: torch._int_mm(ints(x[0, 0]).char(), ints(x[0, 1]).char().t()),
        lambda x: (torch.einsum("bhqd,bhkd->bqk", x, x), F.linear(x[0, 0, 0], X[0, 0], X[0, 0, :, 0])),
        lambda x: F.scaled_dot_product_attention(x, x.flip(2), x, scale=0.9, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], MASK, enable_gqa=True),
        lambda x: F.scaled_dot_product_attention(x[0], x[1], x[0], x[0, 0, :, :1].expand(7, 7) > 0),
        module(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), (8, 7, 6)),
    ],
    "convolutions": [
        lambda x: F.conv2d(x, W, X[0, :, 0, 0], (2, 1), (0, 2), (1, 2), 2),
        lambda x: F.conv2d(x[0], W[..., :2], padding="same", groups=2),
        lambda x: F.conv1d(x[:, :, 0], W[:, :, 0], None, 2, 1, 2, 2),
        lambda x: F.conv3d(x[:, None], W[:, None], None, 2, 1),
        lambda x: F.conv_transpose2d(x, W, X[0, :, 0, 0], (2, 3), 1, (1, 2), 2),
        lambda x: F.conv_transpose2d(x, W, None, 2, dilation=2),
        lambda x: F.conv_transpose1d(x[:, :, 0], W[:, :, 0], None, 2, 1, 1, 2, 2),
        lambda x: F.conv_transpose3d(x[:, :, None], W[:, :, None], None, 2, (0, 1, 1), 1),
    ],
    "pools": [
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x[0], 2, ceil_mode=True),
            F.max_pool2d(x, 2, 1, 0, 2),
        ),
        lambda x: (F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, (2, 3), 3, 1, ceil_mode=True)),
        lambda x: (
            F.max_pool1d(x[0], 3, 2),
            F.max_pool3d(x, 2, 1, 1),
            F.max_pool2d(x, 2, return_indices=True)[0],
        ),
        lambda x: [
            F.avg_pool2d(x, 3, 2, 1, ceil, padding) for ceil in (False, True) for padding in (False, True)
        ],
        lambda x: (F.avg_pool2d(x, 2, 2, 1, True), F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3)),
        lambda x: (F.avg_pool1d(x[0], 4, 3, 1, True), F.avg_pool3d(x, 2), F.lp_pool2d(x, 2, 2)),
        lambda x: (
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool2d(x[0], 1),
            F.adaptive_avg_pool2d(x, 9),
        ),
        lambda x: (F.adaptive_avg_pool1d(x[0], 4), F.adaptive_avg_pool3d(x, (3, None, 2))),
        lambda x: (
            F.adaptive_max_pool2d(x, (3, 2)),
            F.adaptive_max_pool1d(x[0], 4),
            F.adaptive_max_pool3d(x, 1),
        ),
    ],
    "resizing": [
        lambda x: [F.interpolate(x, scale_factor=factor) for factor in (2, 3, 1.7, (0.5, 7))],
        lambda x: (F.interpolate(x, (9, 4), mode="nearest-exact"), F.interpolate(x, (3, 4), mode="area")),
        lambda x: (F.interpolate(x[0], 10), F.interpolate(x[None], scale_factor=2)),
        lambda x: [
            F.interpolate(x, (10, 4), mode="bilinear", align_corners=aligned) for aligned in (False, True)
        ],
        lambda x: [F.interpolate(x, scale_factor=factor, mode="bilinear") for factor in (2, 1.7)],
        lambda x: F.interpolate(x, (1, 3), mode="bilinear", align_corners=True),
        lambda x: (
            F.interpolate(x[0], 9, mode="linear"),
            F.interpolate(x[None], (5, 3, 8), mode="trilinear"),
        ),
        lambda x: F.interpolate(x, (9, 9), mode="bicubic"),
        lambda x: F.grid_sample(x, x[:, :, :, :2], align_corners=False),
    ],
    "normalization": [
        module(nn.BatchNorm2d(4, eps=0.1)),
        module(nn.BatchNorm1d(6, affine=False, track_running_stats=False), (-1, 6)),
        module(nn.LayerNorm((7, 6), eps=0.1)),
        module(nn.LayerNorm(6, elementwise_affine=False)),
        module(nn.GroupNorm(2, 4)),
        module(nn.InstanceNorm2d(4, affine=True)),
        module(nn.InstanceNorm2d(4, track_running_stats=True)),
        module(nn.RMSNorm(6)),
        module(nn.LocalResponseNorm(3, alpha=1.0)),
    ],
    "recurrent": [
        module(nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True), (28, 2, 6)),
        module(nn.GRU(6, 5), (2, 28, 6)),
        module(nn.RNNCell(6, 5), (-1, 6)),
    ],
}


class Applied(nn.Module):
    """The functions of one input, and one quantized output so that the model is taken."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return [function(x) for function in self.functions], torch.fake_quantize_per_tensor_affine(
            x, 0.125, 0, -128, 127
        )


QUICK = ("unary", "scalars", "integers", "reductions", "pools")


@pytest.mark.parametrize(
    "kind", [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in CASES]
)
def test_compiled_ops_agree_with_pytorch(kind):
    model = Applied(CASES[kind])
    compiled = bridge.compile(bridge.from_pytorch_quantized(model, torch.zeros_like(X)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(X), model(X), rtol=2e-5, atol=2e-5, equal_nan=True)


def test_the_rules_agree_with_pytorch_and_reach_every_float_primitive():
    model = Applied([function for functions in CASES.values() for function in functions])
    module = capture_model(model, torch.zeros_like(X)).module
    torch.testing.assert_close(module(X), tree_leaves(model(X)), rtol=2e-5, atol=2e-5, equal_nan=True)
    assert {op for op in PRIMITIVES if op.namespace == "aten"} <= {node.target for node in module.graph.nodes}
