"""Bags, recurrent layers and zero points by channel, which the CPU's tests define."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.export import Dim

import bridge
from bridge.relay_ops import qnn
from tests.cuda.harness import artifact, check_exact, kernels_of, run
from tests.kernels.test_channels import depthwise_by_channel
from tests.pytorch.test_loops import BAGS, KEYS, LAYERS, OFFSETS, Beside, arrays, assert_agrees


@pytest.mark.parametrize("name", ["mean", "max", "bytes"])
def test_embedding_bags(card, name):
    torch.manual_seed(0)
    layer, *inputs = BAGS[name]()
    packed = artifact(bridge.from_pytorch_quantized(model := Beside(layer).eval(), tuple(inputs)))
    assert_agrees(model, inputs, card.run(packed, arrays(inputs)).outputs, 2e-5)


def test_a_bag_checks_its_keys_and_offsets(card):
    packed = artifact(bridge.from_pytorch_quantized(Beside(nn.EmbeddingBag(30, 4)).eval(), (KEYS, OFFSETS)))
    for inputs, cause in [((KEYS + 1, OFFSETS), "30 entries"), ((KEYS, OFFSETS.flip(0)), "offsets")]:
        with pytest.raises(bridge.InputError, match=cause):
            card.run(packed, arrays(inputs))


@pytest.mark.parametrize(("name", "is_quantized"), [("lstm", True), ("tanh", False)])
def test_recurrent_layers(card, name, is_quantized):
    torch.manual_seed(0)
    model, inputs = Beside(LAYERS[name]()).eval(), [torch.randn(7, 7, 6)]
    model = tq.quantize_dynamic(model) if is_quantized else model
    done = card.run(artifact(bridge.from_pytorch_quantized(model, tuple(inputs))), arrays(inputs))
    assert_agrees(model, inputs, done.outputs, 3e-3 if is_quantized else 1e-5)


@pytest.mark.parametrize(("kind", "is_quantized"), [(nn.LSTM, True), (nn.GRU, False), (nn.RNN, False)])
def test_recurrent_layers_take_any_number_of_steps(card, kind, is_quantized):
    torch.manual_seed(0)
    model = Beside(kind(6, 20 + is_quantized, bidirectional=is_quantized)).eval()
    model, axes = tq.quantize_dynamic(model) if is_quantized else model, ({0: Dim("steps"), 1: Dim("batch")},)
    packed = artifact(bridge.from_pytorch_quantized(model, torch.randn(5, 2, 6), dynamic_shapes=axes))
    assert any(" loop in " in kernel for kernel in kernels_of(packed))
    calls = [[torch.randn(shape)] for shape in [(1, 1, 6), (3, 7, 6)]]
    for inputs, done in zip(calls, card.session(packed, list(map(arrays, calls))), strict=True):
        assert_agrees(model, inputs, done.outputs, 3e-3 if is_quantized else 1e-5)


@pytest.mark.parametrize("are_constant", [True, False])
def test_a_loop_with_two_products_a_step_and_sequences_that_end(card, are_constant):
    """Weights that are an input have it unrolled."""
    rng = np.random.default_rng(0)
    gates, state, weights, bias = (
        rng.standard_normal(each, "float32") for each in [(4, 3, 24), (1, 3, 8), (24, 8), 24]
    )
    loop = qnn.Recurrence("gru_reset_first", True, np.ones(24, "float32"), np.zeros(24, "int32"))
    inputs = gates, state, weights, np.array([4, 0, 2], "int32")

    def network(x, first, given, lengths):
        return loop(x, first, qnn.constant(weights) if are_constant else given, qnn.constant(bias), lengths)

    expected = loop.reference(gates, state, weights, bias, inputs[3])
    np.testing.assert_allclose(run(card, network, *inputs, ours=are_constant)[0], expected, atol=2e-6)


def test_a_zero_point_for_each_channel(card):
    network, x = depthwise_by_channel(np.random.default_rng(0), 12, "uint8")
    check_exact(card, network, x)
