"""Activations with a scale for each channel, products with one channel, and channels that are woven."""

import numpy as np
import pytest
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.quantization import Quantization
from tests.harness import (
    build_for,
    check_exact,
    each_isa,
    epilogue,
    execute,
    module,
    ops,
    random_codes,
    run_plainly,
)
from tests.kernels.open_harness import check_sizes, open_module

op = relax.op


def by_channel(rng, count, dtype, has_zeros=True):
    zeros = rng.integers(20, 100, count) if has_zeros else 0
    return Quantization.of(rng.uniform(0.02, 0.06, count), zeros, dtype, 1)


def depthwise_by_channel(rng, channels, dtype, taps=3):
    """A network on codes, and those."""
    x, filters = (
        random_codes(rng, (2, channels, 6, 21), dtype),
        random_codes(rng, (channels, 1, 3, taps), "int8"),
    )
    zeros = rng.integers(0, 120, channels).astype("int32")
    conv = qnn.Conv2d(zeros, np.array(0, "int32"), (1, 1), (1, 2, 1, 1), (1, 1), channels)
    scales = rng.uniform(2e-5, 4e-5, channels).astype("float32") * 3 / taps
    stage = qnn.Requantize(scales, np.array(0, "float32"), 1, by_channel(rng, channels, "uint8"))
    return lambda x: stage(conv(x, qnn.constant(filters))), x


@each_isa
@pytest.mark.parametrize(("channels", "dtype"), [(70, "uint8"), (5, "int8")])
def test_a_zero_point_for_each_channel(isa, channels, dtype):
    check_exact(isa, *depthwise_by_channel(np.random.default_rng(0), channels, dtype))


@pytest.mark.parametrize(
    ("groups", "outputs", "has_zeros", "is_integer"),
    [(6, 6, True, True), (6, 12, False, True), (6, 12, True, False), (1, 6, False, False)],
)
def test_scales_by_channel_run_in_integers_where_no_sum_mixes_them(groups, outputs, has_zeros, is_integer):
    rng = np.random.default_rng(0)
    x, given = rng.normal(size=(1, 6, 8, 8)).astype("float32"), by_channel(rng, 6, "int8", has_zeros)
    filters = qnn.constant(random_codes(rng, (outputs, 6 // groups, 3, 3), "int8"))

    def network(x):
        pooled = op.nn.max_pool2d(qnn.Dequantize(given)(qnn.Quantize(given)(x)), 2)
        conv = op.nn.conv2d(
            pooled, qnn.Dequantize(Quantization.of(0.004, 0, "int8"))(filters), padding=1, groups=groups
        )
        return qnn.Quantize(by_channel(rng, outputs, "uint8", False))(op.nn.relu(conv))

    mod = module(network, x)
    formed = pipeline.to_qnn(mod)
    assert (ops(formed) == ["qnn.quantize", "nn.max_pool2d", "qnn.conv2d", "qnn.requantize"]) == is_integer
    found, expected = execute(build_for("avx2", formed), x), run_plainly(mod, x)
    assert len(np.unique(expected)) > 30 and np.abs(found.astype(int) - expected).mean() < 0.01


def test_joined_channels_and_weights_that_are_quantized_twice():
    rng = np.random.default_rng(0)
    x, filters = (
        random_codes(rng, (1, 3, 5, 5), "uint8"),
        qnn.constant(random_codes(rng, (6, 1, 3, 3), "int8")),
    )
    again = Quantization.of(0.005, 0, "int8")

    def network(x):
        parts = [qnn.Dequantize(each)(x) for each in (by_channel(rng, 3, "uint8"), Quantization.of(0.1, 7))]
        weights = qnn.Quantize(again)(qnn.Dequantize(Quantization.of(0.004, 0, "int8"))(filters))
        return op.nn.conv2d(op.concat(parts, 1), qnn.Dequantize(again)(weights), padding=1, groups=6)

    mod = module(network, x)
    formed = pipeline.to_qnn(mod)
    assert ops(formed) == ["concat", "qnn.conv2d", "qnn.dequantize"]
    np.testing.assert_allclose(execute(build_for("avx2", formed), x), run_plainly(mod, x), atol=1e-4)


@each_isa
@pytest.mark.parametrize(("depth", "units"), [(1, 1), (1, 75), (3, 1), (141, 1)])
def test_thin_products(isa, depth, units):
    rng = np.random.default_rng(depth)
    x, weights = random_codes(rng, (171, depth), "uint8"), random_codes(rng, (units, depth), "int8") | 1
    dense = qnn.Dense(117, np.array(0 if depth > 100 else 5, "int32"))
    stage = epilogue(rng, dense.reference(x, weights), 1, "uint8")
    check_exact(isa, lambda x: stage(dense(x, qnn.constant(weights))), x, launches=1)


@pytest.mark.parametrize(("depth", "units"), [(1, 1), (1, 9), (19, 1)])
def test_thin_float_products_with_open_rows(depth, units):
    weights = qnn.constant(np.random.default_rng(0).normal(size=(depth, units)).astype("float32"))
    mod = open_module(lambda _, x: op.matmul(x, weights), ((sizes.axis("rows"), depth), "float32"))
    built = check_sizes("avx2", mod, [1, 8, 33, 100], atol=1e-5)
    assert built.lowered.launches[0].kernel.startswith(("outer product", "one column"))


@each_isa
@pytest.mark.parametrize("groups", [2, 4])
def test_a_channel_shuffle_needs_no_kernel(isa, groups):
    rng = np.random.default_rng(0)
    x, weights = (
        random_codes(rng, (1, 5, 5, 116), "uint8"),
        qnn.constant(random_codes(rng, (8, 116, 1, 1), "int8")),
    )
    conv = qnn.Conv2d(3, np.array(0, "int32"), (1, 1), (0,) * 4, (1, 1), channels_last=True)

    def network(x):
        return conv(
            op.reshape(op.permute_dims(op.reshape(x, (25, groups, -1)), [0, 2, 1]), (1, 5, 5, 116)), weights
        )

    check_exact(isa, network, x, launches=1)
