"""Each of PyTorch's quantized ops, alone, is within one step of PyTorch's own kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn import intrinsic
from torch.ao.nn.quantized import functional as QF

import bridge
from bridge.relay_ops.ir.graph import Graph
from tests.pytorch import flows
from tests.pytorch.flows import distance, float_products, run, steps_apart

ops = torch.ops.quantized
GAINS = torch.linspace(0.5, 2, 8)
STATISTICS = (GAINS, GAINS - 1, GAINS.flip(0) - 1, GAINS, 1e-3)

FUNCTIONS = {
    "arithmetic": [
        lambda a, b: ops.add(a, b, 0.06, 120),
        lambda a, b: ops.add_relu(a, b[:, :, :1, :1], 0.03, 0),
        lambda a, b: ops.mul(a, b[:1, :, :1, :1], 0.04, 128),
        lambda a, b: ops.mul_relu(a, b, 0.02, 3),
        *(lambda a, b, c=c: ops.add_scalar(a, c) for c in (0.7, 9.0, -9.0)),
        *(lambda a, b, c=c: ops.mul_scalar(a, c) for c in (2.5, -0.3)),
        lambda a, b: ops.add_scalar_relu(a, 0.4),
        lambda a, b: ops.mul(3.0, a),
        lambda a, b: ops.cat([a, b], 1, 0.04, 110),
        lambda a, b: ops.cat_relu([a, b], -1, 0.02, 0),
        lambda a, b: torch.cat([a, b], 2),
        lambda a, b: ops.matmul(a, b.mT, 0.1, 128),
    ],
    "activations": [
        lambda a, b: a.relu(),
        lambda a, b: a.clone().relu_(),
        lambda a, b: F.relu6(b),
        lambda a, b: ops.relu6(a.clone(), True),
        lambda a, b: F.hardtanh(a.clone(), -0.5, 1.0, inplace=True),
        lambda a, b: a.clamp(-1),
        lambda a, b: F.leaky_relu(a.clone(), 0.2, inplace=True),
        lambda a, b: ops.leaky_relu(a, 0.1, False, 0.02, 30),
        lambda a, b: ops.hardswish(a, 0.02, 20),
        lambda a, b: F.hardsigmoid(a),
        lambda a, b: a.sigmoid(),
        lambda a, b: ops.sigmoid(a, 0.005, 10),
        lambda a, b: a.tanh(),
        lambda a, b: F.gelu(a),
        lambda a, b: ops.elu(a, 0.02, 60, 0.8),
        lambda a, b: ops.celu(a, 0.02, 60, 0.8),
        lambda a, b: F.threshold(a, 0.5, -1.0),
        lambda a, b: ops.softmax(a, 1, 1 / 256, 0),
    ],
    "normalization": [
        lambda a, b: ops.batch_norm2d(a, *STATISTICS, 0.05, 128),
        lambda a, b: ops.batch_norm3d_relu(a[:, :, None], *STATISTICS, 0.03, 0),
        lambda a, b: ops.batch_norm1d(a[:, :, 0], *STATISTICS, 0.05, 128),
        lambda a, b: ops.layer_norm(a.mT, [8], GAINS, GAINS - 1, 1e-5, 0.04, 128),
        lambda a, b: ops.group_norm(a, 2, GAINS, GAINS - 1, 1e-5, 0.04, 128),
        lambda a, b: ops.instance_norm(a, GAINS, GAINS - 1, 1e-5, 0.04, 128),
    ],
    "pools": [
        lambda a, b: F.max_pool1d(a[0], 3, 2, 1),
        lambda a, b: F.max_pool2d(a, 3, 2, 1, ceil_mode=True),
        lambda a, b: F.max_pool3d(a[None], 2),
        lambda a, b: F.avg_pool1d(a[0], 2),
        lambda a, b: F.avg_pool2d(a, 3, 2, 1, count_include_pad=False),
        lambda a, b: F.avg_pool2d(a, 3, 1, 1),
        lambda a, b: F.avg_pool3d(a[None], 2),
        lambda a, b: F.adaptive_avg_pool1d(a[0], 4),
        lambda a, b: F.adaptive_avg_pool2d(a, (3, 4)),
        lambda a, b: F.adaptive_avg_pool2d(a, 1),
        lambda a, b: F.adaptive_avg_pool3d(a[None], 2),
        lambda a, b: a.mean((2, 3)),
        lambda a, b: a.mean(1, keepdim=True),
        lambda a, b: a.max(1).values,
    ],
    "movement": [
        lambda a, b: F.interpolate(a, scale_factor=2),
        lambda a, b: F.interpolate(a, (5, 13)),
        lambda a, b: F.interpolate(a, scale_factor=2, mode="bilinear"),
        lambda a, b: F.interpolate(a, (11, 12), mode="bilinear", align_corners=True),
        lambda a, b: F.pad(a, (1, 2, 0, 1)),
        lambda a, b: F.pad(a, (1, 1), value=0.9),
        lambda a, b: F.pad(a, (1, 2, 2, 1), "reflect"),
        lambda a, b: F.channel_shuffle(a, 2),
        lambda a, b: F.pixel_shuffle(a, 2),
        lambda a, b: a.permute(0, 2, 3, 1).flatten(1),
        lambda a, b: a.split(3, 1)[1][:, -1, ::2].unsqueeze(0),
        lambda a, b: torch.stack([a, a]).repeat(1, 2, 1, 1, 1),
        lambda a, b: torch._make_per_tensor_quantized_tensor(a.int_repr(), a.q_scale() * 2, a.q_zero_point()),
    ],
}


class Functions(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x, y):
        a, b = (
            torch.quantize_per_tensor(*arguments, torch.quint8)
            for arguments in ((x, 0.03, 120), (y, 0.05, 70))
        )
        return [function(a, b) for function in self.functions]


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_are_within_one_step(kind):
    model, (x, y) = Functions(FUNCTIONS[kind]), torch.randn(2, 2, 8, 8, 10)
    for index, (ours, theirs) in enumerate(zip(run(model, x, y), model(x, y), strict=True)):
        assert steps_apart(ours, theirs.dequantize(), theirs.q_scale()).max() <= 1, index


def test_functions_that_test_their_input_in_python_take_a_float_one():
    weight = torch.quantize_per_tensor(torch.randn(3, 8, 3, 3), 0.03, 0, torch.qint8)
    pairs = [
        (lambda y: QF.elu(y, 0.01, 100), F.elu),
        (lambda y: QF.celu(y, 0.01, 100), F.celu),
        (lambda y: QF.hardswish(y, 0.01, 100), F.hardswish),
        (QF.hardsigmoid, F.hardsigmoid),
        (lambda y: QF.hardtanh(y, -0.5, 0.5), lambda y: y.clamp(-0.5, 0.5)),
        (lambda y: QF.clamp(y, -0.5, 0.5), lambda y: y.clamp(-0.5, 0.5)),
        (lambda y: QF.threshold(y, 0.5, -1.0), lambda y: F.threshold(y, 0.5, -1.0)),
        (lambda y: QF.avg_pool2d(y, 2), lambda y: F.avg_pool2d(y, 2)),
        (lambda y: QF.adaptive_avg_pool2d(y, 3), lambda y: F.adaptive_avg_pool2d(y, 3)),
        (lambda y: QF.interpolate(y, (9, 11)), lambda y: F.interpolate(y, (9, 11))),
        (
            lambda y: QF.conv2d(y, weight, None, scale=0.2, zero_point=128),
            lambda y: F.conv2d(y, weight.dequantize()),
        ),
    ]
    model = Functions([lambda a, _, function=function: function(a.sin()) for function, _ in pairs])
    x = torch.randn(2, 8, 8, 10)
    y = torch.fake_quantize_per_tensor_affine(x, 0.03, 120, 0, 255).sin()
    for index, (ours, (_, exact)) in enumerate(zip(run(model, x, x), pairs, strict=True)):
        assert distance(ours, exact(y)) < 0.02, index


LAYERS = {
    "linear": (lambda: nn.Linear(19, 21, bias=False), (2, 3, 5, 19)),
    "linear_relu": (lambda: intrinsic.LinearReLU(nn.Linear(19, 70), nn.ReLU()), (33, 19)),
    "conv1d": (lambda: nn.Conv1d(6, 10, 3, 2, 2, 2, 2), (2, 6, 31)),
    "conv2d": (lambda: nn.Conv2d(6, 9, (3, 2), (2, 1), (1, 0), (1, 2), 3), (2, 6, 9, 8)),
    "conv2d_relu": (lambda: intrinsic.ConvReLU2d(nn.Conv2d(3, 20, 3), nn.ReLU()), (1, 3, 12, 12)),
    "reflected": (lambda: nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), (1, 4, 9, 9)),
    "depthwise": (lambda: nn.Conv2d(16, 16, 3, 1, 1, groups=16), (1, 16, 9, 9)),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2, (1, 2, 1), 1), (1, 4, 4, 5, 6)),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1), (2, 4, 15)),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 6, (3, 4), 2, 1, groups=2), (1, 4, 6, 7)),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 6, 2, 2), (1, 4, 3, 4, 3)),
}


def check_layer(name, qconfig=None):
    make, shape = LAYERS[name]
    x = torch.randn(shape)
    quantized = flows.eager(make(), (x,), qconfig)
    mod = bridge.from_pytorch_quantized(quantized, x)
    assert not float_products(mod)
    steps = steps_apart(bridge.compile(mod)(x), quantized(x), quantized[1].scale)
    assert steps.max() <= 1
    return (steps == 0).float().mean()


@pytest.mark.parametrize("engine", ["fbgemm"], indirect=True)  # oneDNN's transposed convolution is wrong.
@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_identical_but_for_ties(engine, name):
    assert check_layer(name) >= 0.999


@pytest.mark.parametrize("engine", ["x86", "onednn", "qnnpack"], indirect=True)
@pytest.mark.parametrize("name", ["linear_relu", "conv1d"])
def test_every_engine(engine, name):
    # Seven bits, since PyTorch's kernels saturate with more on a CPU without VNNI.
    assert check_layer(name, tq.default_qconfig) >= 0.98


@pytest.mark.parametrize("engine", ["fbgemm"], indirect=True)
def test_weights_with_zero_points(engine):
    weight = tq.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_affine)
    assert check_layer("conv2d", tq.QConfig(tq.default_observer, weight)) >= 0.999


@pytest.mark.parametrize("engine", ["x86", "qnnpack"], indirect=True)
def test_transposed_convolution_is_right_whichever_engine_packed_it(engine):
    make, shape = LAYERS["transposed2d"]
    layer, x = make(), torch.randn(shape)
    assert distance(run(flows.eager(layer, (x,)), x), layer(x)) < 0.04


def test_transposed_convolution_with_scales_on_axis_1():
    weight, x = torch.randn(4, 4, 3, 3) * GAINS[:4, None, None], torch.randn(1, 4, 6, 7)

    def forward(_, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 120, 0, 255)
        codes = torch.fake_quantize_per_channel_affine(
            weight, GAINS[:4] / 50, torch.zeros(4).int(), 1, -127, 127
        )
        return torch.fake_quantize_per_tensor_affine(
            F.conv_transpose2d(x, codes, None, 2, groups=2), 0.1, 128, 0, 255
        )

    quantized = flows.Fn(forward)
    mod = bridge.from_pytorch_quantized(quantized, x)
    assert not float_products(mod)
    assert steps_apart(bridge.compile(mod)(x), quantized(x)).max() <= 1


def test_prelu():
    x, layer = torch.randn(2, 8, 5, 5), nn.PReLU(8)
    layer.weight.copy_(GAINS / 4)
    quantized = flows.eager(layer, (x,), tq.default_qconfig)
    assert steps_apart(run(quantized, x), quantized(x), quantized[1].scale).max() <= 1


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (nn.Embedding(50, 12), (torch.tensor([[0, 49, 7], [3, 3, 20]]),)),
        (
            nn.EmbeddingBag(50, 12, mode="sum"),
            (torch.tensor([0, 49, 7, 3, 3, 20]), torch.tensor([0, 2, 2, 5])),
        ),
    ],
)
def test_embeddings_keep_their_codes_and_check_their_indices(layer, inputs):
    qconfigs = {type(layer): tq.float_qparams_weight_only_qconfig}
    (quantized,) = tq.quantize_dynamic(nn.Sequential(layer), qconfigs)
    mod = bridge.from_pytorch_quantized(quantized, tuple(map(torch.zeros_like, inputs)))
    tables = [each for each in Graph(mod).users if each.is_constant and each.size >= 50 * 12]
    assert [table.dtype for table in tables] == ["uint8"]
    compiled = bridge.compile(mod)
    torch.testing.assert_close(compiled(*inputs), quantized(*inputs))
    for offset in (1, -1, 2**32):
        with pytest.raises(bridge.InputError, match="out of range"):
            compiled(inputs[0] + offset, *inputs[1:])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(16, 24), (2, 5, 16)),
        (lambda: nn.LSTM(16, 8, 2, bidirectional=True), (3, 2, 16)),
        (lambda: nn.GRU(16, 8, batch_first=True), (2, 3, 16)),
        (lambda: nn.LSTMCell(16, 8), (3, 16)),
        (lambda: nn.GRUCell(16, 8), (3, 16)),
        (lambda: nn.RNNCell(16, 8, nonlinearity="relu"), (3, 16)),
    ],
)
def test_dynamically_quantized_layers(make, shape):
    quantized, x = flows.dynamic(nn.Sequential(make())), torch.randn(shape)
    mod = bridge.from_pytorch_quantized(quantized, x * 100)
    assert not float_products(mod)
    torch.testing.assert_close(bridge.compile(mod)(x), quantized(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("relu", [False, True])
def test_linear_with_half_precision_weights(relu):
    layer = intrinsic.LinearReLU(nn.Linear(16, 24), nn.ReLU()) if relu else nn.Linear(16, 24)
    mapping = tq.get_default_dynamic_quant_module_mappings()
    quantized = tq.quantize_dynamic(nn.Sequential(layer), {type(layer)}, torch.float16, mapping)
    x = torch.randn(2, 5, 16)
    expected = quantized(x)
    assert (expected - layer(x)).abs().max() > 1e-4, "the weights were not rounded"
    with pytest.raises(bridge.UnsupportedModelError, match=r"to integers.*dtype=torch\.qint8"):
        run(quantized, x)
    mixed = nn.Sequential(flows.dynamic(nn.Sequential(nn.Linear(16, 16))), quantized)
    torch.testing.assert_close(run(mixed, x), mixed(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", ["onednn"], indirect=True)
def test_the_fusions_of_onednn_are_within_one_step(engine):
    def codes(*shape):
        return torch.quantize_per_tensor(torch.randn(shape) / 8, 0.004, 0, torch.qint8)

    def seven_bits(x):  # Without VNNI, PyTorch's kernels saturate on larger codes.
        return torch.quantize_per_tensor(x.clamp(-3, 3), 0.05, 64, torch.quint8)

    linear = ops.linear_prepack(codes(12, 10), GAINS.repeat(2)[:12] - 1)
    conv = ops.conv2d_prepack(codes(8, 8, 3, 3), GAINS - 1, [1, 1], [1, 1], [1, 1], 1)
    functions = [
        lambda a, b: ops.linear_leaky_relu(a, linear, 0.02, 40, 0.2),
        lambda a, b: ops.linear_tanh(a, linear, 1 / 128, 128),
        lambda a, b: ops.conv2d_add(a, b, conv, 0.06, 120),
        lambda a, b: ops.conv2d_add_relu(a, b, conv, 0.03, 0),
    ]
    x = torch.randn(2, 2, 8, 8, 10)
    for index, function in enumerate(functions):
        model = flows.Fn(lambda _, x, function=function: function(seven_bits(x[0]), seven_bits(x[1])))
        mod, theirs = bridge.from_pytorch_quantized(model, x), model(x)
        assert not float_products(mod)
        assert steps_apart(bridge.compile(mod)(x), theirs.dequantize(), theirs.q_scale()).max() <= 1, index
