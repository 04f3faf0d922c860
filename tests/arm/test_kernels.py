"""What only Arm's kernels can get wrong. Those of tests/kernels run on them too."""

import numpy as np
import pytest

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.quantization import Quantization
from tests import every_op
from tests.arm.harness import each_level, needs_qemu
from tests.harness import build_for, check_exact, execute, module, random_codes, reference, run
from tests.kernels.open_harness import check_sizes, open_module

pytestmark = needs_qemu
ZERO = np.array(0)


@each_level
def test_every_op_gives_its_references_bits(isa):
    every_op.check(lambda mod, inputs: run(isa, mod, *inputs))


@pytest.mark.parametrize(("apart", "microkernel"), [(4, "long_bytes"), (5, "long_byte_pairs")])
def test_products_are_added_in_16_bits_only_where_they_fit(apart, microkernel):
    weights, data = np.full((5, 16), -127, "int8"), np.full((3, 16), -128, "int8")
    weights[2, [1, 1 + apart]] = -128
    mod, chosen = module(lambda x: qnn.Dense(0, ZERO)(x, qnn.constant(weights)), data), []
    built = build_for("neon", mod, lambda space: chosen.append(space.default) or space.default)
    np.testing.assert_array_equal(execute(built, data), reference(mod, data))
    assert chosen[0].microkernel == microkernel


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_matrix_multiply_takes_odd_rows_and_every_remainder_of_words(dtype):
    rng, matmul = np.random.default_rng(0), qnn.BatchMatmul(3, 90)
    shapes = (1, 7, sizes.axis("k")), (1, sizes.axis("k"), 21)
    check_sizes(
        "i8mm",
        open_module(lambda _, a, b: matmul(a, b), *((each, dtype) for each in shapes)),
        range(1, 70, 3),
    )
    weights = qnn.constant(random_codes(rng, (9, 44), "int8"))
    mod = open_module(lambda _, x: qnn.Dense(5, ZERO)(x, weights), ((sizes.axis("m"), 44), dtype))
    check_sizes("i8mm", mod, range(1, 10))


@each_level
@pytest.mark.parametrize("zeros", [(0, 0), (0, 15), (8, 8)])
def test_the_largest_sums_of_a_block(isa, zeros):
    """They start from a float's bits, and must stay within its exponent."""
    codes = np.repeat(np.array([0, 15, 0, 15], "uint8")[:, None], 512, 1)
    zero_points = np.repeat(zeros, 2)[:, None].repeat(2, 1)
    kernel = Quantization.of(np.full((4, 2), 0.5), zero_points, "uint8", 1, 0, 15, 256)
    data = np.repeat(np.array([-128, 127, 0] * 3, "int8")[:, None], 512, 1)
    check_exact(isa, lambda x: qnn.BlockDense(kernel)(x, qnn.constant(codes)), data)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (130, 200)])
def test_rounding_needs_no_guard(low, high):
    reals = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, 0.5, 1.5, -2.5, -0.0, 9]), 67)
    check_exact("neon", qnn.Quantize(Quantization.of(1, 120, "uint8", low=low, high=high)), reals)
