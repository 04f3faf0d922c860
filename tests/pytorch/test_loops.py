"""Recurrent layers and embedding bags are one op each, on any target and for any length."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import bridge
from bridge.relay_ops.ir.graph import Graph
from tests import harness
from tests.pytorch import flows

ISAS = ["avx512_vnni", "avx2", "portable"]


class Beside(nn.Module):
    """A layer, and one quantized number for those that are float."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return *tree_leaves(self.layer(*inputs)), flows.rounded(inputs[0].flatten()[:1].float())


def assert_agrees(model, inputs, found, atol):
    with torch.no_grad():
        expected = model(*inputs)
    assert expected[0].std() > 0.05
    torch.testing.assert_close(list(map(torch.as_tensor, found)), list(expected), rtol=0, atol=atol)


def arrays(inputs):
    return [tensor.numpy() for tensor in inputs]


LAYERS = {
    "lstm": lambda: nn.LSTM(6, 70, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(6, 33),
    "tanh": lambda: nn.RNN(6, 5, bias=False, bidirectional=True),
    "relu": lambda: nn.RNN(6, 64, nonlinearity="relu"),
}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("name", "is_quantized"), [*((name, False) for name in LAYERS), ("lstm", True), ("gru", True)]
)
def test_recurrent_layers(isa, name, is_quantized):
    torch.manual_seed(0)
    model, inputs = Beside(LAYERS[name]()).eval(), [torch.randn(7, 7, 6)]
    model = tq.quantize_dynamic(model) if is_quantized else model
    found = harness.run(isa, bridge.from_pytorch_quantized(model, tuple(inputs)), *arrays(inputs))
    # One flipped code of a state moves what follows by about a step times a weight.
    assert_agrees(model, inputs, found, 3e-3 if is_quantized else 1e-5)


def test_the_number_of_steps_is_open_and_costs_no_code():
    torch.manual_seed(0)
    model = tq.quantize_dynamic(Beside(nn.LSTM(6, 20, bidirectional=True)).eval())
    mod = bridge.from_pytorch_quantized(
        model, torch.randn(5, 2, 6), dynamic_shapes=({0: Dim("steps"), 1: Dim("batch")},)
    )
    compiled = bridge.compile(mod)
    assert len(compiled.manifest.launches) < 20
    for shape in [(1, 1, 6), (5000, 1, 6), (9, 13, 6)]:
        assert_agrees(model, [x := torch.randn(shape)], compiled(x), 3e-3)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_loop_has_one_meaning(is_quantized):
    """In NumPy, in TVM's plain loops, unrolled, and exported."""
    torch.manual_seed(0)
    model, x = Beside(nn.LSTM(6, 5)).eval(), torch.randn(3, 2, 6)
    model = tq.quantize_dynamic(model) if is_quantized else model
    mod = bridge.from_pytorch_quantized(model, x)
    unrolled = bridge.pipeline.UNROLL(mod)
    assert not any(node.op == "bridge.recurrence" for node in Graph(unrolled).nodes)
    for found in (
        harness.reference(mod, x.numpy()),
        harness.run_plainly(mod, x.numpy()),
        harness.run("avx2", unrolled, x.numpy()),
        bridge.export_quantized(model, x).module()(x),
    ):
        assert_agrees(model, [x], found, 1e-5)


KEYS, OFFSETS = torch.arange(40) * 7 % 30, torch.tensor([0, 0, 1, 9, 9, 35])
GAINS = torch.linspace(-1, 2, 40)


def quantized_bags(width, **options):
    bags = nn.EmbeddingBag(30, width, mode="sum", **options)
    bags.qconfig = tq.float_qparams_weight_only_qconfig
    return torch.ao.nn.quantized.EmbeddingBag.from_float(bags)


BAGS = {
    "sum": lambda: (
        nn.EmbeddingBag(30, 150, mode="sum", include_last_offset=True),
        KEYS[:35],
        OFFSETS,
        GAINS[:35],
    ),
    "mean": lambda: (nn.EmbeddingBag(30, 3, padding_idx=7), KEYS.int(), OFFSETS.int()),
    "max": lambda: (nn.EmbeddingBag(30, 17, mode="max"), KEYS, OFFSETS),
    "matrix": lambda: (nn.EmbeddingBag(30, 16), KEYS.view(8, 5)),
    "bytes": lambda: (quantized_bags(77), KEYS, OFFSETS, GAINS),
}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", BAGS)
def test_embedding_bags(isa, name):
    torch.manual_seed(0)
    layer, *inputs = BAGS[name]()
    model = Beside(layer).eval()
    mod = bridge.from_pytorch_quantized(model, tuple(inputs))
    assert_agrees(model, inputs, harness.run(isa, mod, *arrays(inputs)), 2e-5)
    if isa == "portable":
        assert_agrees(model, inputs, harness.run_plainly(mod, *arrays(inputs)), 2e-5)
        assert_agrees(model, inputs, bridge.export_quantized(model, tuple(inputs)).module()(*inputs), 2e-5)


@pytest.mark.filterwarnings("ignore:there are no tuned kernels")
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=x86-64"])
def test_open_bags_and_bad_ones(target):
    model = Beside(quantized_bags(8)).eval()
    mod = bridge.from_pytorch_quantized(
        model, (KEYS, OFFSETS), dynamic_shapes=({0: Dim("keys")}, {0: Dim("bags")})
    )
    compiled = bridge.compile(mod, target)
    assert_agrees(model, inputs := (KEYS.repeat(9), OFFSETS[2:] * 9 - 9), compiled(*inputs), 2e-4)
    for keys, offsets, cause in [
        (KEYS + 1, OFFSETS, "30 entries"),
        (KEYS - 1, OFFSETS, "30 entries"),
        (KEYS[:30], OFFSETS, "offsets"),
        (KEYS, torch.tensor([0, 9, 4]), "offsets"),
        (KEYS, OFFSETS - 1, "offsets"),
    ]:
        with pytest.raises(bridge.InputError, match=cause):
            compiled(keys, offsets)
