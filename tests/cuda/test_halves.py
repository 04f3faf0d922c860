import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from tests.cuda.harness import artifact, check_exact, run
from tests.halves import assert_same_bits, each_half, every_value, hard_floats, narrowed, table_module
from tests.harness import random_codes

op = relax.op


@each_half
def test_casts_are_exact(card, dtype):
    """One size takes whole words, and the other single elements."""
    halves, reals = every_value(dtype), hard_floats(dtype)
    halves, reals = (
        np.concatenate([halves[::29], halves[0x7BF0:0x7C10]]),
        reals[np.r_[:4096:5, : reals.size : 199, -10:0]],
    )
    inputs = halves[:-4], halves[-7:], reals[-2048:], reals[:801]

    def casts(*values):
        return (*map(qnn.Widen(dtype), values[:2]), *map(qnn.Narrow(dtype), values[2:]))

    expected = [x.astype("float32") for x in inputs[:2]] + [narrowed(x, dtype) for x in inputs[2:]]
    assert_same_bits(run(card, casts, *inputs), expected)


@each_half
def test_a_table_stays_at_16_bits(card, dtype):
    mod, table, ids = table_module(dtype)
    packed = artifact(mod)
    assert packed.weights.size < table.nbytes * 0.55
    assert_same_bits(card.run(packed, [ids]).outputs, [table[ids]])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_shifts_are_fused(card, dtype):
    codes, counts = (
        random_codes(np.random.default_rng(0), (40, 1), dtype),
        qnn.constant(np.array([1, 4], dtype)),
    )
    check_exact(
        card, lambda x: op.right_shift(op.left_shift(x, counts), counts), codes, kernels=["elementwise"]
    )
