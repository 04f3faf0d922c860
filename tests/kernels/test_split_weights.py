"""Without VNNI, weights whose pairs are mostly small take pmaddubsw on any codes, and list the rest apart."""

import numpy as np
import pytest

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests.harness import build_for, module, random_codes
from tests.kernels.test_byte_pairs import check_on
from tests.kernels.test_short_sums import bell, each_isa

EDGES = [
    (127, 127),
    (-128, -128),
    (127, 1),
    (127, 2),
    (2, 127),
    (-128, 0),
    (-128, -1),
    (-1, -128),
    (127, -128),
]


def with_large_pairs(rng, shape, spread):
    weight = bell(rng, shape, 0, spread, "int8")
    for pair in EDGES:
        start = 2 * rng.integers(shape[1] // 2)
        weight[rng.integers(shape[0]), start : start + 2] = pair
    weight[0, :2] = weight[-1, shape[1] // 2 * 2 - 2 :][:2] = 127
    return weight


def codes_of_all_kinds(rng, shape):
    yield from (bell(rng, shape, *moments, "uint8") for moments in [(128, 10), (240, 8), (128, 45), (3, 9)])
    yield from (random_codes(rng, shape, "uint8"), np.zeros(shape, "uint8"), np.full(shape, 255, "uint8"))


@each_isa
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "spread", "kernel"),
    [
        (23, 151, 137, 20, "tiles, split weights, AVX"),
        (61, 256, 131, 24, "split weights, 16-bit sums of 8"),
        (61, 256, 131, 10, "split weights, 16-bit sums of 16"),
        (1, 600, 500, 24, "split weights, . at once"),
    ],
)
def test_exact_for_any_codes(isa, rows, depth, columns, spread, kernel):
    rng = np.random.default_rng(rows)
    weight, dense = qnn.constant(with_large_pairs(rng, (columns, depth), spread)), qnn.Dense(130, np.array(0))
    batches = codes_of_all_kinds(rng, (rows, depth))
    check_on(isa, lambda x: dense(x, weight), (rows, depth), f"dense.*{kernel}", batches)


@each_isa
def test_weights_with_a_zero_point(isa):
    rng, shape = np.random.default_rng(1), (40, 128)
    weight, zeros = with_large_pairs(rng, (144, 128), 20), rng.integers(-99, 99, (144, 1), "int32")
    dense, batches = qnn.Dense(130, zeros), codes_of_all_kinds(rng, shape)
    check_on(isa, lambda x: dense(x, qnn.constant(weight)), shape, "dense.*split weights", batches)


def test_layers_with_lists_of_different_lengths_share_their_code():
    rng, quantization = np.random.default_rng(2), Quantization.of(1, 130)

    def layers(x):
        weights = (qnn.constant(with_large_pairs(rng, (64, 256), spread)) for spread in (5, 28))
        return tuple(qnn.Dense(130, np.array(0))(x, weight) for weight in weights)

    mod = module(lambda x: layers(qnn.Quantize(quantization)(x)), np.zeros((12, 256), "f"))
    launches = [each for each in build_for("avx2", mod).lowered.launches if "split weights" in each.kernel]
    assert len(launches) == 2
    assert launches[0].symbol == launches[1].symbol
