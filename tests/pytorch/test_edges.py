"""Ops at their edges, against PyTorch: NaN, infinities, a dtype's extremes, empty tensors, deep graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import bridge
from tests.pytorch import flows
from tests.pytorch.flows import Fn, distance, steps_apart

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -2.5, 3, 100, -100, 1e17, -3e38, 3e9, 1e-30])
ROWS = torch.tensor(
    [[-INF] * 3, [INF, 1, INF], [INF] * 3, [2, NAN, NAN], [torch.finfo().min] * 3, [NAN, INF, 0]]
)
IMAGE = torch.randn(1, 4, 7, 8, generator=torch.Generator().manual_seed(0))


def assert_all_agree(functions, x, in_float64=()):
    """`functions` maps names to functions of `x`. One quantized output makes the model acceptable."""

    def forward(_, x):
        results = {name: tree_leaves(function(x)) for name, function in functions.items()}
        return results | {"": [torch.fake_quantize_per_tensor_affine(x.new_ones(1).float(), 0.5, 0, 0, 255)]}

    model, wrong = Fn(forward), []
    found = bridge.compile(bridge.from_pytorch_quantized(model, torch.zeros_like(x)))(x)
    exact = {name: [functions[name](x.double()).float()] for name in in_float64}
    for name, expected in (model(x) | exact).items():
        try:
            torch.testing.assert_close(found[name], expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        except AssertionError:
            wrong.append(f"{name}: {found[name]} != {expected}")
    assert not wrong, "\n".join(wrong)


def test_functions_of_special_values():
    names = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac log log10
        log1p log2 reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc isfinite nan_to_num"""
    activations = (
        "elu selu celu softplus softsign leaky_relu hardsigmoid hardtanh relu6 logsigmoid hardshrink"
    )
    functions = {name: getattr(torch, name) for name in names.split()}
    assert_all_agree(functions | {name: getattr(F, name) for name in activations.split()}, SPECIAL)


def test_arithmetic_of_special_values():
    names = "fmod remainder floor_divide pow maximum minimum fmax fmin atan2 hypot logaddexp"
    functions = {name: lambda x, name=name: getattr(torch, name)(x[:, None], x) for name in names.split()}
    # Where a quotient overflows float32, PyTorch's vector code gives NaN for the remainder.
    assert_all_agree(functions, SPECIAL[SPECIAL.abs() != 1e-30], in_float64=("fmod", "remainder"))


def test_extremes_of_rows():
    assert_all_agree(
        {
            "argmax": lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x.double().argmax(0)),
            "max": lambda x: (x.max(1), x.min(1), x.amax(0)),
            "of truths": lambda x: ((x > 1).byte().argmax(1), (x > 1).long().argmin(1)),
            "sort": lambda x: (x.sort(1).values, x.topk(2, 1).values, x.sort(stable=True).indices),
            "logsumexp": lambda x: x.logsumexp(1),
            "no axes": lambda x: ((x > 0).any(dim=()), (x > 0).all(dim=()), (x > 0).byte().any(1)),
        },
        ROWS,
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_at_their_extremes(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, 1, 7, limits.min + 3, -2 if limits.min else 2], dtype=dtype)

    def by(x):
        return torch.where(x == 0, 5, x)[:, None]

    functions = {
        "floor": lambda x: (x // by(x), x % by(x), x // 7),
        "trunc": lambda x: (x.div(by(x), rounding_mode="trunc"), x.fmod(by(x))),
        "unary": lambda x: (
            x.sign(),
            x.abs(),
            -x,
            x.topk(2),
            x[:1].expand(3).argmax(),
            x[1:2].expand(3).argmin(),
        ),
    }
    assert_all_agree(functions, x)


def test_integer_division_never_ends_the_process():
    model = flows.dynamic(Fn(lambda m, x: (m.fc(x.float()), x[:, 0] // x[:, 1]), fc=nn.Linear(2, 2)))
    compiled = bridge.compile(bridge.from_pytorch_quantized(model, [("x", ((1, 2), "int64"))]))
    assert compiled(torch.tensor([[-(2**63), -1]]))[1].item() == -(2**63)
    with pytest.raises(bridge.InputError, match="integer division by zero"):
        compiled(torch.tensor([[1, 0]]))


def test_options_that_were_misread():
    weight = IMAGE[0, :, None, :3, :3]
    functions = {
        f"{mode} by {factor}": lambda x, shape=shape, mode=mode, factor=factor: F.interpolate(
            x.view(shape), scale_factor=factor, mode=mode
        )
        for mode, shape in {
            "linear": (4, 7, 8),
            "bilinear": (1, 4, 7, 8),
            "trilinear": (1, 1, 4, 7, 8),
            "bicubic": (1, 4, 7, 8),
            "nearest": (1, 4, 7, 8),
            "nearest-exact": (1, 4, 7, 8),
        }.items()
        for factor in (1.1, 1.13)
    }
    functions |= {
        "1-D": lambda x: F.conv_transpose1d(x[:, :, 0], weight[:, :, 0], output_padding=2, dilation=3),
        "2-D": lambda x: F.conv_transpose2d(x, weight, weight[0, 0, 0, :1], 1, (0, 1), 1, 1, 2),
        "3-D": lambda x: F.conv_transpose3d(x[:, :, None], weight[:, :, None], None, 2, 0, 2, 1, 3),
        "qint32": lambda x: torch.quantize_per_tensor(x, 1e-4, 5, torch.qint32).dequantize(),
        "qint32 codes": lambda x: torch.quantize_per_tensor(x, 2.0**-20, 5, torch.qint32).int_repr(),
        "dropout": lambda x: torch.ops.quantized.dropout(
            torch.quantize_per_tensor(x, 0.125, 128, torch.quint8), 0.25, 128, 0.5, False
        ).dequantize(),
    }
    assert_all_agree(functions, IMAGE)


def test_a_bag_of_rows_with_a_last_offset():
    model = nn.Sequential(nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True))
    config = {nn.EmbeddingBag: torch.ao.quantization.float_qparams_weight_only_qconfig}
    model, ids = torch.ao.quantization.quantize_dynamic(model, config), torch.randint(9, (3, 2))
    torch.testing.assert_close(flows.run(model, ids), model(ids))


def test_empty_tensors():
    assert_all_agree(
        {
            "slice": lambda x: (x[:, 3:1], x[:0].sin() + 1, x[..., :0].transpose(0, 3).reshape(-1, 5)),
            "join": lambda x: (torch.cat([x[:, :0], x], 1), torch.stack([x[:0], x[:0]]), x.split([0, 4], 1)),
            "reduce": lambda x: (x[:, :0].sum(1), x[:, :0].prod(1), x[:, :0].mean(1), (x[:, :0] > 0).all()),
            "product": lambda x: (
                x[..., :0] @ x[:, :, :0],
                x @ x.mT[..., :0],
                x[0, 0].addmm(x[0, 0, :, :0], x[0, 0, :0]),
            ),
            "index": lambda x: (x[:, torch.arange(0)], x.topk(0), x.repeat(0, 1, 1, 1), x.expand(0, 4, 7, 8)),
            "write": lambda x: (
                y := x.clone(),
                y[:, :0].add_(x[:, :1]),
                y.index_put([torch.arange(0)], x[:0]),
            ),
            "pad": lambda x: (F.pad(x[..., :0], (1, 2), value=3.0), F.pad(x, (-8, 0))),
            "layers": lambda x: (F.conv2d(x[:0], x), x[:, :0].softmax(-1), F.layer_norm(x[:0], [8])),
            "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :, :0], x[:, :, :0]),
        },
        IMAGE,
    )


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, past):
        keys = torch.cat([past, self.key(x)], 1)
        return (self.query(x) @ keys.transpose(1, 2)).softmax(-1) @ keys, keys, self.key(past)


@pytest.mark.parametrize("exported", [False, True])
def test_a_first_step_has_an_empty_cache(exported, tmp_path):
    model, inputs = flows.dynamic(Decoder()), (torch.randn(1, 3, 8), torch.zeros(1, 0, 8))
    source = [bridge.export_quantized(model, inputs)] if exported else [model, inputs]
    bridge.compile(bridge.from_pytorch_quantized(*source)).save(tmp_path / "step.tar")
    torch.testing.assert_close(bridge.load(tmp_path / "step.tar")(*inputs), model(*inputs))


@pytest.mark.parametrize("flow", [flows.dynamic, flows.eager])
def test_an_empty_batch(flow):
    model = flow(nn.Sequential(nn.Linear(4, 6)), (torch.randn(3, 4),))
    assert flows.run(model, torch.zeros(0, 4)).shape == (0, 6)


def test_a_convolution_plus_its_transpose():
    x = torch.randn(1, 5, 6, 6)
    model = flows.fx(
        Fn(lambda m, x: (y := m.conv(x)) + y.transpose(2, 3), conv=nn.Conv2d(5, 5, 3, padding=1)), (x,)
    )
    assert steps_apart(flows.run(model, x), model(x)).max() <= 2


STEPS = {
    "floats": lambda y, first: 0.9 * y + first,
    "one table": lambda y, _: y.sin() * 1.01,
    "views": lambda y, _: (y * 1.001).transpose(0, 1).reshape(4, 6),
    "codes": lambda y, _: torch.cat([y[1:], y[:1]]),
}


@pytest.mark.parametrize("depth", [400, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", STEPS)
def test_deep_graphs(kind, depth):
    """Each step is two or three ops."""

    def forward(_, x):
        y = first = torch.fake_quantize_per_tensor_affine(x, 2**-5, 128, 0, 255)
        for _ in range(depth):
            y = STEPS[kind](y, first)
        return y, torch.fake_quantize_per_tensor_affine(y, 2**-5, 128, 0, 255)

    model, x = Fn(forward), torch.randn(4, 6)
    for ours, theirs in zip(flows.run(model, x), model(x), strict=True):
        assert distance(ours, theirs) < 1e-3


def test_a_stock_encoder_layer_in_eager_mode():
    model, x = nn.TransformerEncoderLayer(64, 4, 128).eval(), torch.randn(12, 2, 64)
    quantized = flows.eager(model, (x,), torch.ao.quantization.default_qconfig)
    assert distance(flows.run(quantized, x), model(x)) < 0.1
