"""Without VNNI, codes that lie around zero are summed in 16 bits, and are exact wherever they turn out to lie."""

import numpy as np
import pytest

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.quantization import Quantization
from tests.harness import build_for, execute, loaded, module, random_codes, reference
from tests.kernels.open_harness import guarded, open_module
from tests.kernels.test_short_sums import bell, each_isa

PAIRS = [
    (127, 1),
    (127, 2),
    (65, 64),
    (-128, 0),
    (-128, -1),
    (-1, -128),
    (127, -128),
    (127, 127),
    (-128, -128),
]


def weights(rng, shape):
    """The first columns give the largest sums of either sign."""
    values = bell(rng, shape, 0, 38, "int8")
    values[0], values[1], values[2, ::2] = 127, -128, -128
    return values


def codes_of_all_kinds(rng, shape):
    yield from (bell(rng, shape, 0, spread, "int8") for spread in (4, 16, 24, 40))
    yield from (random_codes(rng, shape, "int8"), np.full(shape, -128), np.full(shape, 127))
    # A few segments on either side of each limit, among enough small ones that the block is not widened.
    for _ in range(3):
        codes = bell(rng, shape, 0, 3, "int8")
        segments = codes.reshape(-1, 32)
        for number in rng.permutation(len(segments))[: len(segments) // 6]:
            if rng.random() < 0.5:
                segments[number] = rng.choice([15, 16, 17, -15, -16, -17, 127, -128])
            else:
                segments[number].reshape(16, 2)[rng.integers(16)] = rng.choice(PAIRS)
        yield codes


def assert_is_chosen(built):
    assert any("signed activations" in launch.kernel for launch in built.lowered.launches)


@each_isa
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [(23, 96, 137, "int8"), (7, 1696, 130, "uint8"), (300, 32, 128, "int8")],
)
def test_exact_for_any_codes(isa, rows, depth, columns, dtype):
    rng, zero = np.random.default_rng(rows), 128 * (dtype == "uint8")
    weight, quantize = (
        qnn.constant(weights(rng, (columns, depth))),
        qnn.Quantize(Quantization.of(1, zero, dtype)),
    )
    mod = module(lambda x: qnn.Dense(zero, np.array(0))(quantize(x), weight), np.zeros((rows, depth), "f"))
    assert_is_chosen(built := build_for(isa, mod))
    for codes in codes_of_all_kinds(rng, (rows, depth)):
        np.testing.assert_array_equal(execute(built, codes.astype("f")), reference(mod, codes.astype("f")))


@each_isa
def test_open_rows_and_a_streamed_one(isa):
    rng = np.random.default_rng(0)
    weight = weights(rng, (530, 512))
    mod = open_module(
        lambda _, x: qnn.Dense(0, np.array(0))(x, qnn.constant(weight)), ((sizes.axis("rows"), 512), "int8")
    )
    assert_is_chosen(built := build_for(isa, mod))
    model = loaded(built)
    for rows in (1, 2, 5, 300):
        for codes in codes_of_all_kinds(rng, (rows, 512)):
            np.testing.assert_array_equal(
                model(guarded(codes.astype("int8"), True)), codes.astype("d") @ weight.T
            )
