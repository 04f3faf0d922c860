"""Without VNNI, segments of products are summed in 16 bits where their norms prove that safe."""

import numpy as np
import pytest

from bridge.relay_ops import qnn
from tests.harness import random_codes
from tests.kernels.test_byte_pairs import check_on

PRODUCTS = {
    "dense": (qnn.Dense(70, np.array(0)), (61, 256), (131, 256)),
    "convolution": (qnn.Conv2d(70, np.array(0), (2, 1), (1, 0, 1, 2), (1, 1)), (2, 96, 9, 8), (21, 96, 3, 3)),
    "small convolution": (
        qnn.Conv2d(70, np.array(0), (1, 1), (1, 1, 1, 1), (1, 1)),
        (2, 64, 7, 7),
        (64, 64, 3, 3),
    ),
}
each_isa = pytest.mark.parametrize("isa", ["avx512", "avx2"])


def bell(rng, shape, mean, spread, dtype):
    limits = np.iinfo(dtype)
    return rng.normal(mean, spread, shape).round().clip(limits.min, limits.max).astype(dtype)


@each_isa
@pytest.mark.parametrize("kind", PRODUCTS)
def test_exact_whether_segments_pass_or_fail(isa, kind):
    rng, (product, shape, weight_shape) = np.random.default_rng(0), PRODUCTS[kind]
    weight = bell(rng, weight_shape, 5, 30, "int8")
    batches = [
        bell(rng, shape, *moments, "uint8") for moments in [(0, 20), (64, 10), (64, 30), (110, 25), (200, 40)]
    ]
    batches += [random_codes(rng, shape, "uint8"), np.zeros(shape, "uint8"), np.full(shape, 255, "uint8")]
    check_on(isa, lambda x: product(x, qnn.constant(weight)), shape, f"{kind} in uint8.*16-bit sums", batches)


@each_isa
@pytest.mark.parametrize(("words", "size"), [(8, 64), (16, 32), (32, 16)])
def test_exact_on_both_sides_of_the_bound(isa, words, size):
    """Activations parallel to a column's weights meet the inequality exactly, so one step more overflows."""
    rng, depth, rows = np.random.default_rng(words), 256, 512
    signs = rng.choice([-1, 1], (128, depth))
    signs[::2], signs[2::4] = 1, -1
    steps = 2**15 // (2 * words * size) + np.arange(-3, 4)
    batches = []
    for step in steps:
        codes = np.full((rows, depth), 64)
        # Each row and its opposite keep the mean at 64. One half of each word is enough to overflow.
        halves = np.arange(depth) // 2 % 2 == np.arange(32)[:, None] // 4 % 2
        codes[0::16] += step * signs[::4] * halves
        codes[1::16] -= step * signs[::4] * halves
        codes[8::16] += step * signs[1::4] * halves
        codes[9::16] -= step * signs[1::4] * halves
        batches.append(codes)
    weight = qnn.constant((size * signs).astype("int8"))
    dense = qnn.Dense(64, np.array(0))
    check_on(isa, lambda x: dense(x, weight), (rows, depth), f"dense.*16-bit sums of {words},", batches)
