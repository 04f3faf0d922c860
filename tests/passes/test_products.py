import numpy as np
import pytest
import torch
from tvm import relax

from bridge.layers import describe_layers
from bridge.pipeline import to_qnn
from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.quantization import Quantization
from tests.harness import module, ops, run
from tests.passes.graphs import check, floats, rounded, rounded_dynamically, weights

op, nn = relax.op, relax.op.nn


def test_dense_sits_between_two_reshapes():
    def network(x):
        return rounded(nn.relu(op.linear(rounded(x), weights((8, 32)), floats(8))))

    converted = to_qnn(module(network, np.zeros((1, 9, 32), "float32")))
    assert ops(converted) == [
        "qnn.quantize",
        "reshape",
        "qnn.dense",
        "qnn.requantize",
        "reshape",
        "qnn.dequantize",
    ]
    check(network, (1, 9, 32))


def test_gains_of_either_sign_fold_into_the_epilogue():
    def network(x):
        return rounded((nn.conv2d(rounded(x), weights((6, 4, 3, 3))) + floats(6, 1, 1)) * floats(1, 6, 1, 1))

    assert check(network, (2, 4, 7, 7)) == ["quantize", "conv2d", "requantize", "dequantize"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "given", [rounded, rounded_dynamically, lambda x: x], ids=["static", "dynamic", "float"]
)
def test_weights_on_either_axis_stay_integers(axis, given):
    found = check(lambda x: rounded(op.linear(given(x), weights((40, 100), axis), floats(40))), (3, 20, 100))
    keeps_floats = given not in (rounded, rounded_dynamically) and axis == 0
    assert ("block_dense" if keeps_floats else "dense") in found
    assert "matmul" not in found


def test_a_sum_that_could_overflow_is_split():
    depth, given = 70_000, Quantization.of(1 / 255, 0)
    weight = qnn.Dequantize(Quantization.of(1 / 127, 0, "int8"))(
        qnn.constant(np.full((2, depth), 127, "int8"))
    )
    data = np.ones((1, depth), "float32")
    converted = to_qnn(
        module(lambda x: op.linear(qnn.Dequantize(given)(qnn.Quantize(given)(x)), weight), data)
    )
    assert ops(converted).count("qnn.dense") == 2
    np.testing.assert_allclose(run("avx2", converted, data), depth, rtol=1e-6)


def test_a_matmul_that_could_overflow_is_refused():
    inputs = np.zeros((1, 200_000), "float32"), np.zeros((200_000, 1), "float32")
    with pytest.raises(UnsupportedModelError, match="past int32"):
        to_qnn(module(lambda a, b: op.matmul(rounded(a), rounded(b)), *inputs))


@pytest.mark.parametrize("left", [rounded, rounded_dynamically])
@pytest.mark.parametrize("right", [rounded, rounded_dynamically])
def test_matmul_with_fixed_or_chosen_scales(left, right):
    def network(a, b):
        return op.matmul(
            left(a) * relax.const(0.5) if left is rounded else left(a), op.permute_dims(right(b), [0, 2, 1])
        )

    assert "matmul" not in check(network, (2, 3, 9, 20), (3, 11, 20), step=None)


def test_convolution_of_a_dynamically_quantized_input():
    found = check(
        lambda x: nn.conv2d(rounded_dynamically(x), weights((6, 4, 3, 3)), padding=(1, 0, 2, 1)),
        (2, 4, 7, 7),
        step=None,
    )
    assert "conv2d" in found


def test_one_dimensional_convolution():
    found = check(
        lambda x: rounded(nn.conv1d(rounded(x), weights((6, 2, 3)), 2, (1, 2), 2, groups=2)), (2, 4, 31)
    )
    assert found == ["quantize", "conv2d", "requantize", "dequantize"]


@pytest.mark.parametrize("seed", range(8))
def test_transposed_convolution_agrees_with_pytorch(seed):
    rng, rank, groups = np.random.default_rng(seed), [2, 2, 1, 3][seed % 4], 1 + seed % 2
    kernel, strides, dilation = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
    padding, extra = rng.integers(0, 3, rank).tolist(), rng.integers(0, strides).tolist()
    given, weight = Quantization.of(0.05, 120), weights((4, 3, *kernel), axis=1)
    data = rng.standard_normal((2, 4, *[6] * rank), "float32")

    def network(x):
        convolve = getattr(nn, f"conv{rank}d_transpose")
        return convolve(rounded(x), weight, strides, padding, extra, dilation, groups)

    converted = to_qnn(module(network, data))
    assert not any(name.startswith("nn.") for name in ops(converted))
    image = qnn.Dequantize(given).reference(qnn.Quantize(given).reference(data))
    filters = qnn.Dequantize.from_call(weight).reference(weight.args[0].value.numpy())
    convolve = getattr(torch, f"conv_transpose{rank}d")
    expected = convolve(
        torch.tensor(image), torch.tensor(filters), None, strides, padding, extra, groups, dilation
    )
    np.testing.assert_allclose(run("avx2", converted, data), expected, atol=1e-5)


def _codes(shape, axis):
    scales = np.linspace(0.01, 0.02, shape[axis])
    return qnn.Dequantize(Quantization.of(scales, 0, "int8", axis))(qnn.constant(np.ones(shape, "int8")))


def _by_channel(x, axis):
    parameters = Quantization.of(np.linspace(0.01, 0.02, 4), 0, "int8", axis)
    return qnn.Dequantize(parameters)(qnn.Quantize(parameters)(x))


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (lambda x: op.matmul(rounded(x), op.tanh(x)), "its second operand is not quantized to 8 bits"),
        (lambda x: op.matmul(x, floats(4, 4)), "its first and second operands are not quantized to 8 bits"),
        (lambda x: op.matmul(_by_channel(x, 3), rounded(x)), "cannot be applied after the sum"),
        (lambda x: nn.conv2d(rounded(x), rounded(x)), "its weights are not constant"),
        (lambda x: nn.conv2d(rounded(x), _codes((2, 4, 1, 1), 1)), "scales on an axis that it sums over"),
        (lambda x: nn.conv2d(_by_channel(x, 1), _codes((2, 4, 1, 1), 0)), "a scale for each channel"),
    ],
)
def test_a_product_that_stays_float_says_why(network, reason):
    (layer,) = (
        layer
        for layer in describe_layers(to_qnn(module(network, np.zeros((4,) * 4, "float32"))), ())
        if layer.multiply_adds
    )
    assert layer.arithmetic == "float" and reason in layer.why_float
