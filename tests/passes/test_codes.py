"""Tables, sums and products of codes, and data movement on them."""

import numpy as np
import pytest
from tvm import relax

from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests.harness import module, run
from tests.passes.graphs import check, number, rounded

op, nn = relax.op, relax.op.nn

CHAINS = {
    "sine": lambda x: op.sin(x * number(100)),
    "x * f(x)": lambda x: x * op.sigmoid(x),
    "gelu": nn.gelu,
    "no op of ours knows these": lambda x: op.asinh(op.power(op.abs(x), number(1.5))) - op.atan(x),
    "select": lambda x: op.where(x > number(0.3), op.floor(x), op.exp(x)),
    "through a view": lambda x: op.exp(op.reshape(op.negative(x), [2000])),
    "two tables": lambda x: op.cos(rounded(op.tanh(x), 0.01)) * number(3),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_table(name):
    assert check(lambda x: rounded(CHAINS[name](rounded(x))), (40, 50)) == [
        "quantize",
        "lookup",
        "dequantize",
    ]


def test_a_chain_that_ends_in_float_is_a_table_of_floats():
    assert check(lambda x: op.sin(rounded(x)) * number(2), (40, 50), step=None) == ["quantize", "lookup"]


def test_nan_in_a_table_becomes_zero_and_infinity_the_end_of_the_range():
    data = np.array([-1, 0, 1, 4], "float32")
    converted = to_qnn(module(lambda x: rounded(op.log(rounded(x, 0.25)), 0.5, 100), data))
    assert run("avx2", converted, data).tolist() == [0, -50, 0, 1.5]


def test_clamps_cost_nothing():
    def network(a, b):
        return rounded(op.clip(rounded(nn.relu(rounded(a) + rounded(b, 0.03, 9, "int8"))), 0, 2))

    assert check(network, (40, 50), (50,)) == ["quantize", "quantize", "add", "dequantize"]


def test_a_clamp_leaves_other_readers_alone():
    def network(x):
        codes = rounded(x)
        return rounded(nn.relu(codes) * op.permute_dims(codes))

    assert check(network, (40, 40), identical=0.97) == [
        "quantize",
        "clip",
        "permute_dims",
        "mul",
        "dequantize",
    ]


def test_data_movement_is_done_on_codes():
    def network(x):
        padded = nn.pad(nn.max_pool2d(rounded(x), (2, 2), (2, 2)), [0, 0, 0, 0, 1, 0, 0, 2])
        return rounded(op.permute_dims(op.split(padded, 2, 1)[1], [0, 2, 3, 1]))

    moves = ["nn.max_pool2d", "nn.pad", "strided_slice", "permute_dims"]
    assert check(network, (1, 6, 10, 12), identical=1) == ["quantize", *moves, "dequantize"]


def test_concatenation_rescales_only_what_differs():
    found = check(
        lambda a, b: rounded(op.concat([rounded(a), rounded(b, 0.031)], 1)), (9, 20), (9, 7), identical=1
    )
    assert found == ["quantize", "quantize", "lookup", "concat", "dequantize"]


def test_an_embedding_with_a_scale_for_each_row_keeps_its_codes():
    rng = np.random.default_rng(0)
    given = Quantization.of(rng.uniform(0.01, 0.1, 30), rng.integers(0, 255, 30), "uint8", 0)
    codes, ids = rng.integers(0, 256, (30, 20), "uint8"), rng.integers(0, 30, (2, 5))
    converted = to_qnn(module(lambda i: op.take(qnn.Dequantize(given)(qnn.constant(codes)), i, 0), ids))
    assert 'R.Tensor((2, 5, 20), dtype="uint8")' in converted.script()
    np.testing.assert_array_equal(run("avx2", converted, ids), qnn.Dequantize(given).reference(codes)[ids])
