"""The references, which follow from the ops' formulas, against docs/arithmetic.md spelled out in NumPy."""

import numpy as np
import pytest

from bridge.relay_ops import qnn
from tests.harness import epilogue, random_parameters

each_case = pytest.mark.parametrize(
    ("seed", "dtype"), [(seed, ("uint8", "int8")[seed % 2]) for seed in range(6)]
)


def to_codes(steps, output):
    assert steps.dtype == "float32"
    return (np.rint(steps) + int(output.zero_point)).clip(output.low, output.high).astype(output.dtype)


def centered(codes, parameters):
    return (codes.astype("int32") - parameters.zero_point).astype("float32")


@each_case
def test_quantize_and_dequantize(seed, dtype):
    given, codes = random_parameters(np.random.default_rng(seed), dtype), qnn.all_codes(dtype)
    real = (np.arange(-1200, 1200) / 4 * given.scale).astype("float32")
    expected = to_codes(real * (np.float32(1) / given.scale), given)
    np.testing.assert_array_equal(qnn.Quantize(given).reference(real), expected, strict=True)
    np.testing.assert_array_equal(
        qnn.Dequantize(given).reference(codes), centered(codes, given) * given.scale, strict=True
    )


@each_case
def test_requantize(seed, dtype):
    rng = np.random.default_rng(seed)
    accumulators = rng.integers(-(2**26), 2**26, (4000, 5), "int32")
    op = epilogue(rng, accumulators, 1, dtype, relu=seed > 3)
    steps = (accumulators.astype("float32") + op.bias / op.input_scale) * (op.input_scale / op.output.scale)
    np.testing.assert_array_equal(op.reference(accumulators), to_codes(steps, op.output), strict=True)


@each_case
def test_add_and_mul_of_every_pair_of_codes(seed, dtype):
    rng = np.random.default_rng(seed)
    lhs, rhs, output = (random_parameters(rng, dtype, scale) for scale in (0.03, 0.05, 0.1))
    a, b = qnn.all_codes(dtype)[:, None], qnn.all_codes(dtype)
    left, right = centered(a, lhs), centered(b, rhs)
    fused = left.astype("float64") * (lhs.scale / output.scale) + right * (rhs.scale / output.scale)
    product = left * right * (lhs.scale * rhs.scale * (np.float32(1) / output.scale))
    for op, steps in ((qnn.Add, fused.astype("float32")), (qnn.Mul, product)):
        np.testing.assert_array_equal(
            op(lhs, rhs, output).reference(a, b), to_codes(steps, output), strict=True
        )
