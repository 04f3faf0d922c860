"""16-bit floats at a model's edges and in its tables, and the shifts that unpack narrow codes."""

import ml_dtypes
import numpy as np
import pytest
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn, sizes
from tests.halves import assert_same_bits, each_half, every_value, hard_floats, narrowed, table_module
from tests.harness import (
    ARM,
    build_for,
    check_exact,
    each_isa,
    execute,
    module,
    ops,
    random_codes,
    reference,
    run,
    run_plainly,
)
from tests.kernels.open_harness import check_sizes, open_module

op = relax.op


def both_ways(dtype):
    inputs = every_value(dtype), hard_floats(dtype)
    mod = module(lambda half, real: (op.astype(half, "float32"), op.astype(real, dtype)), *inputs)
    return pipeline.to_qnn(mod), inputs, [inputs[0].astype("float32"), narrowed(inputs[1], dtype)]


@each_half
@each_isa
def test_casts_are_exact(isa, dtype):
    mod, inputs, expected = both_ways(dtype)
    assert_same_bits(run(isa, mod, *inputs), expected)


@each_half
def test_casts_are_exact_in_numpy_and_in_plain_tvm(dtype):
    mod, inputs, expected = both_ways(dtype)
    assert_same_bits(reference(mod, *inputs), expected)
    assert_same_bits(run_plainly(mod, *inputs), expected)


@each_half
@pytest.mark.parametrize("isa", ["avx512_vnni", "avx2", *ARM])
def test_casts_join_their_neighbours(isa, dtype):
    rng = np.random.default_rng(0)
    weights = qnn.constant(rng.integers(-4, 5, (37, 21)).astype("float32"))
    x = (rng.integers(-500, 500, (5, 37)) / 8).astype(dtype)  # Every sum is exact, in any order.

    def product(x):
        return qnn.Narrow(dtype)(op.matmul(qnn.Widen(dtype)(x), weights))

    def transposed(x):
        return qnn.Narrow(dtype)(op.permute_dims(op.multiply(qnn.Widen(dtype)(x), relax.const(1.1))))

    check_exact(isa, product, x, launches=1)
    check_exact(isa, transposed, x, launches=1)


@each_half
@pytest.mark.parametrize("isa", ["avx512_vnni", "avx2", "portable", *ARM])
def test_casts_along_an_open_axis(isa, dtype):
    def scaled(emit, x):
        return qnn.Narrow(dtype)(emit(op.multiply(emit(qnn.Widen(dtype)(x)), relax.const(1.1))))

    def expected(_mod, _sizes, inputs):
        return narrowed(inputs[0].astype("float32") * np.float32(1.1), dtype)

    check_sizes(isa, open_module(scaled, ((sizes.axis("n"),), dtype)), [0, 1, 17, 203], expected)


@each_half
@pytest.mark.parametrize("isa", ["avx2", "portable", *ARM])
def test_an_input_or_a_constant_is_returned_as_it_is(isa, dtype):
    x, constant = every_value(dtype)[:99], np.linspace(-3, 3, 7, dtype="float32")
    mod = pipeline.to_qnn(module(lambda x: (x, op.astype(qnn.constant(constant), dtype)), x))
    assert_same_bits(run(isa, mod, x), [x, constant.astype(dtype)])


@each_half
@pytest.mark.parametrize("isa", ["avx512_vnni", "avx2", "portable", *ARM])
def test_a_table_stays_at_16_bits(isa, dtype):
    mod, table, ids = table_module(dtype)
    built = build_for(isa, mod)
    assert table.nbytes / 2 <= built.lowered.weights.region.size < table.nbytes * 0.55
    assert isa == "portable" or len(built.lowered.launches) == 1
    assert_same_bits([execute(built, ids), run_plainly(mod, ids)], [table[ids]] * 2)


def test_a_table_with_one_wider_value_stays_float32():
    table, ids = np.ones((1100, 256), ml_dtypes.bfloat16).astype("float32"), np.array([1099])
    table[-1, -1] = 1 + 2**-11
    assert ops(pipeline.to_qnn(module(lambda ids: op.take(qnn.constant(table), ids, 0), ids))) == ["take"]


@each_isa
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_shifts_and_masks_are_fused(isa, dtype):
    codes = random_codes(np.random.default_rng(0), (3, 37, 1), dtype)
    counts, mask, flip = (qnn.constant(np.array(value, dtype)) for value in ([0, 4], 0x6F, 8))

    def unpack(codes):
        masked = op.bitwise_xor(op.bitwise_and(op.right_shift(codes, counts), mask), flip)
        return op.right_shift(op.left_shift(masked, counts), counts)

    check_exact(isa, unpack, codes, launches=1)
