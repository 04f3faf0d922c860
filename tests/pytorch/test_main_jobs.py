"""The models that other compilers, or PyTorch itself, get wrong."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx

import bridge
from benchmarks import networks, workloads
from bridge.relay_ops.ir.graph import Graph
from tests.pytorch import flows
from tests.pytorch.flows import Fn, assert_within_bound, distance, float_products, ops_of, run, steps_apart


def test_a_linear_on_a_3d_input_is_a_dense_between_reshapes():
    model, inputs = workloads.workload("linear3d")
    quantized = flows.fx(model, inputs)
    mod = bridge.from_pytorch_quantized(flows.traced(quantized, inputs))
    ops = [node.op for node in Graph(mod).nodes]
    assert ops == ["qnn.quantize", "reshape", "qnn.dense", "qnn.requantize", "reshape", "qnn.dequantize"]
    steps = steps_apart(bridge.compile(mod)(*inputs), quantized(*inputs))
    assert steps.max() <= 1 and (steps == 0).float().mean() >= 0.999


@pytest.mark.parametrize("prepare", [flows.eager_observed, flows.eager_qat])
def test_the_sine_network_needs_no_stubs(prepare):
    model, (x,) = workloads.workload("siren")
    x = x[:2048]
    with_stubs = workloads.best_pytorch_int8("siren", model, (x,))
    unedited = tq.convert(prepare(model, (x,)))
    with pytest.raises(RuntimeError, match="empty_strided not supported"):
        unedited(x)
    mod = bridge.from_pytorch_quantized(unedited, x)
    assert (ops_of(mod)["qnn.lookup"], ops_of(mod)["qnn.dense"], ops_of(mod)["qnn.choose_params"]) == (
        2,
        3,
        0,
    )
    assert distance(bridge.compile(mod)(x), model(x)) <= distance(with_stubs(x), model(x))


def test_matmul_is_that_of_fx_mode():
    model, inputs = workloads.workload("scores")
    quantized = flows.fx(model, inputs)
    mod = bridge.from_pytorch_quantized(quantized, inputs)
    assert ops_of(mod)["qnn.batch_matmul"] == 1
    steps = steps_apart(bridge.compile(mod)(*inputs), quantized(*inputs))
    assert steps.max() <= 1 and (steps == 0).float().mean() >= 0.999


@pytest.mark.parametrize(
    ("product", "left", "right"),
    [
        (torch.matmul, (2, 1, 5, 8), (3, 8, 7)),
        (torch.bmm, (3, 5, 8), (3, 8, 7)),
        (lambda a, b: a @ b.mT, (5, 8), (7, 8)),
        (torch.matmul, (4, 5, 8), (8,)),
        (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (3, 5, 8), (3, 7, 8)),
    ],
)
def test_products_of_quantized_tensors_are_integer(product, left, right):
    class Product(nn.Module):
        def forward(self, a, b):
            return product(a, b)

    a = torch.quantize_per_tensor(torch.randn(left), 0.03, 100, torch.quint8)
    b = torch.quantize_per_tensor(torch.randn(right), 0.02, -9, torch.qint8)
    mod = bridge.from_pytorch_quantized(Product(), (a, b))
    assert not float_products(mod)
    torch.testing.assert_close(bridge.compile(mod)(a, b), product(a.dequantize(), b.dequantize()))


def axis_1_layer(units):
    layer = nn.Linear(100, units)
    layer.weight.data *= torch.logspace(-1, 0, 100)
    return nn.Sequential(layer), torch.randn(256, 100)


OBSERVERS = tq.QConfig(tq.MinMaxObserver, tq.default_per_channel_weight_observer.with_args(ch_axis=1))
FAKE_QUANTIZERS = tq.QConfig(
    tq.FakeQuantize.with_args(observer=tq.MinMaxObserver),
    tq.default_per_channel_weight_fake_quant.with_args(ch_axis=1, observer=tq.PerChannelMinMaxObserver),
)


@pytest.mark.parametrize("units", [110, 90])
@pytest.mark.parametrize("flow", ["eager_qat", "fx_qat", "eager_observed", "fx_observed", "reference"])
def test_weights_on_axis_1_match_the_fake_quantized_model(flow, units):
    model, x = axis_1_layer(units)
    source = getattr(flows, flow)(model, (x,), FAKE_QUANTIZERS if "qat" in flow else OBSERVERS)
    expected = source if "qat" in flow else flows.reference(model, (x,), OBSERVERS)
    mod = bridge.from_pytorch_quantized(source, x)
    assert not float_products(mod)
    steps = steps_apart(bridge.compile(mod)(x), expected(x))
    assert steps.max() <= 1 and (steps == 0).float().mean() >= 0.98


@pytest.mark.parametrize("units", [110, 90])
def test_a_lone_observed_linear_keeps_its_float_input(units):
    (layer,), x = axis_1_layer(units)
    observer = OBSERVERS.weight()
    observer(layer.weight)
    scales, zeros = observer.calculate_qparams()
    weight = torch.fake_quantize_per_channel_affine(layer.weight, scales, zeros.int(), 1, -128, 127)
    layer.qconfig = OBSERVERS
    tq.prepare(layer, inplace=True)(x)
    scale, zero = layer.activation_post_process.calculate_qparams()
    expected = torch.fake_quantize_per_tensor_affine(
        x @ weight.T + layer.bias, float(scale), int(zero), 0, 255
    )
    steps = steps_apart(run(layer, x), expected)
    assert steps.max() <= 1 and (steps == 0).float().mean() >= 0.98


def test_pytorch_converts_axis_1_weights_wrongly():
    """docs/pytorch.md warns of this."""
    model, x = axis_1_layer(90)
    converted = quantize_fx.convert_fx(flows.fx_observed(model, (x,), OBSERVERS))
    assert steps_apart(converted(x), flows.reference(model, (x,), OBSERVERS)(x)).max() > 10


def attention_by_sdpa(self, x):
    q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4).unbind()
    mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: networks.EncoderLayer(64, 4, 24, 1),
        lambda: Fn(attention_by_sdpa, qkv=nn.Linear(64, 192), out=nn.Linear(64, 64), norm=nn.LayerNorm(64)),
    ],
)
def test_an_eager_attention_block_meets_the_bound(make):
    model, x = make().eval(), torch.randn(1, 24, 64)
    unedited = flows.eager(model, (x,))
    with pytest.raises(RuntimeError):
        unedited(x)
    mod = bridge.from_pytorch_quantized(unedited, x)
    assert not float_products(mod) and ops_of(mod)["qnn.batch_matmul"] >= 2
    assert_within_bound(bridge.compile(mod)(x), flows.fx(model, (x,))(x), model(x))


def _softmax_between_layers():
    model = nn.Sequential(
        nn.Linear(16, 32), Fn(lambda _, x: (x * 4).softmax(-1)), nn.Linear(32, 8, bias=False)
    )
    batches = list(torch.randn(4, 32, 16))
    return model, flows.eager(model, (torch.cat(batches),)), batches


def test_a_missing_scale_is_chosen_on_each_call_and_not_from_the_example():
    model, quantized, (x, *_) = _softmax_between_layers()
    mod = bridge.from_pytorch_quantized(quantized, torch.zeros_like(x))
    assert ops_of(mod)["qnn.choose_params"] == 1 and not float_products(mod)
    assert distance(bridge.compile(mod)(x), model(x)) < 0.08


def test_calibration_fixes_a_missing_scale():
    model, quantized, batches = _softmax_between_layers()
    mod = bridge.from_pytorch_quantized(
        quantized, torch.zeros(32, 16), calibration=iter([batches[0], torch.cat(batches)])
    )
    assert ops_of(mod)["qnn.choose_params"] == 0 and not float_products(mod)
    assert distance(bridge.compile(mod)(batches[0]), model(batches[0])) < 0.08
    for bad, message in ([], "no batch"), (3, "list of batches"), ([batches], "batch has inputs"):
        with pytest.raises(bridge.InputError, match=message):
            bridge.from_pytorch_quantized(quantized, batches[0], calibration=bad)


def test_calibration_gives_each_missing_scale_its_own_range_and_skips_unused_ones():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(16, 32)
            self.narrow, self.unused, self.wide = (nn.Linear(32, 8, bias=False) for _ in range(3))

        def forward(self, x):
            shares = (self.first(x) * 4.0).softmax(-1)
            narrow, _, wide = self.narrow(shares), self.unused(shares * 7), self.wide(shares * 100)
            return narrow.dequantize() * 100 + wide.dequantize()

    model, x = Branches().eval(), torch.randn(64, 16)
    mod = bridge.from_pytorch_quantized(flows.eager(model, (x,)), x[:8], calibration=[x])
    assert (ops_of(mod)["qnn.choose_params"], ops_of(mod)["qnn.dense"]) == (0, 3)
    assert distance(bridge.compile(mod)(x[:8]), model(x[:8])) < 0.08


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.tanh(nn.functional.softplus(x)),
        lambda x: x.flip(0).view(-1).exp().view(x.shape) - 1,
        lambda x: nn.functional.silu(x, inplace=True) ** 2 / torch.tensor([3.0]),
        lambda x: torch.where(x > 0, (x + 1).log(), x.sin()),
    ],
)
def test_any_elementwise_chain_gets_its_scale_from_its_table(function):
    model = nn.Sequential(nn.Linear(16, 32), Fn(lambda _, x: function(x)), nn.Linear(32, 8, bias=False))
    x = torch.randn(64, 16)
    mod = bridge.from_pytorch_quantized(flows.eager(model, (x,), FULL_RANGE), x)
    assert (ops_of(mod)["qnn.lookup"], ops_of(mod)["qnn.choose_params"]) == (1, 0)
    assert distance(bridge.compile(mod)(x), model(x)) < 0.05


FULL_RANGE = tq.QConfig(tq.MinMaxObserver, tq.default_per_channel_weight_observer)


def test_a_function_of_two_positions_has_no_table():
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda _, x: x - x.t()), nn.Linear(8, 8, bias=False))
    x = torch.randn(8, 8)
    assert distance(run(flows.eager(model, (x,), FULL_RANGE), x), model(x)) < 0.05
