"""Weights in blocks, narrow weights and scales for each token, in products and in embeddings."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import relax

import bridge
from bridge.layers import describe_layers, integer_share
from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.quantization import Quantization
from tests.blocks import block_weights
from tests.harness import module, run, run_plainly
from tests.passes.graphs import check, floats, number, rounded, rounded_dynamically

op = relax.op


def dequantized(shape, block, **options):
    codes, parameters = block_weights(np.random.default_rng(1), shape, block, **options)
    parameters = replace(parameters, scale=np.abs(parameters.scale) + np.float32(1e-3))
    return qnn.dequantize_op(parameters)(qnn.constant(codes))


def by_token(x, symmetric=False):
    emit = relax.BlockBuilder.current().emit
    scale = emit(op.max(op.abs(x), -1, keepdims=True) / number(100))
    zero_point = number(0) if symmetric else emit(op.round(op.min(x, -1, keepdims=True) * number(5)))
    return qnn.DynamicDequantize()(
        qnn.DynamicQuantize("int8", -128, 127)(x, scale, zero_point), scale, zero_point
    )


INPUTS = {
    "float": lambda x: x,
    "static": rounded,
    "by tensor": rounded_dynamically,
    "by token": by_token,
    "symmetric": lambda x: by_token(x, True),
}


def product_of(network, shape):
    (found,) = (
        n for n in Graph(to_qnn(module(network, np.zeros(shape, "float32")))).nodes if "dense" in n.op
    )
    return found


@pytest.mark.parametrize("given", INPUTS)
@pytest.mark.parametrize(("depth", "block"), [(75, 16), (1030, 512)])
def test_a_product_is_in_integers_if_its_input_is_quantized(given, depth, block):
    def network(x):
        return op.linear(INPUTS[given](x), dequantized((21, depth), block, zeros="whole"), floats(21))

    assert "matmul" not in check(network, (2, 3, depth), step=None)
    assert product_of(network, (2, 3, depth)).inputs[0].dtype == ("float32" if given == "float" else "int8")


def test_fractional_zero_points_take_float_inputs():
    def network(x):
        return op.linear(by_token(x), dequantized((21, 64), 32, zeros="fractional"))

    assert "block_dense" in check(network, (5, 64), step=None)


@pytest.mark.parametrize(("bits", "expected"), [(8, "qnn.dense"), (3, "qnn.block_dense")])
def test_only_narrow_weights_by_channel_are_cut_into_blocks(bits, expected):
    def network(x):
        return op.linear(by_token(x), dequantized((21, 600), 600, bits=bits, zeros="whole"))

    check(network, (5, 600), step=None)
    assert product_of(network, (5, 600)).op == expected


def test_codes_outside_their_stated_range_are_not_packed():
    codes = np.random.default_rng(0).integers(-100, 100, (8, 64), "int8")
    given = Quantization.of(np.linspace(1, 2, 16).reshape(8, 2), 0, "int8", 1, -8, 7, 32)
    check(lambda x: op.linear(x, qnn.dequantize_op(given)(qnn.constant(codes))), (3, 64), step=None)


@pytest.mark.parametrize("zeros", ["none", "whole", "fractional"])
@pytest.mark.parametrize(("bits", "width", "block"), [(4, 64, 32), (2, 33, 11), (4, 50, 16), (8, 37, 8)])
def test_an_embedding_keeps_its_codes(bits, width, block, zeros):
    ids = np.array([[0, 299, 7], [7, 1, 150]])
    source = module(lambda x: op.take(dequantized((300, width), block, bits=bits, zeros=zeros), x, 0), ids)
    converted = to_qnn(source)
    np.testing.assert_array_equal(run("avx2", converted, ids), run_plainly(source, ids), strict=True)
    tables = [node.inputs[0] for node in Graph(converted).nodes if node.op == "take"]
    assert max(table.shape[1] for table in tables) <= (width + block) // (2 if bits <= 4 else 1)


@pytest.mark.parametrize("given", ["float", "by token"])
def test_an_artifact_holds_little_more_than_packed_weights_and_scales(given, tmp_path):
    shape, block = (1024, 4096), 32

    def network(x):
        return op.linear(INPUTS[given](x), dequantized(shape, block))

    bridge.compile(to_qnn(module(network, np.zeros((16, shape[1]), "float32")))).save(tmp_path / "a.tar")
    assert (tmp_path / "a.tar").stat().st_size <= 1.15 * np.prod(shape) * (1 / 2 + 4 / block)


@pytest.mark.parametrize(
    ("given", "arithmetic", "share"), [("float", "float", 0), ("by token", "integer", 1)]
)
def test_inspect_tells_weight_only_layers_apart(given, arithmetic, share):
    source = module(
        lambda x: op.linear(INPUTS[given](x), dequantized((8, 64), 32)), np.zeros((2, 64), "float32")
    )
    layers = describe_layers(to_qnn(source), [])
    (layer,) = (each for each in layers if each.multiply_adds)
    assert (layer.arithmetic, integer_share(layers)) == (arithmetic, share)
    assert any("4-bit" in scale and "blocks of 32" in scale for scale in layer.scales)
    assert ("by row" in str([each.scales for each in layers])) == (given == "by token")
