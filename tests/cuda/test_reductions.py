import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax

from tests.cuda.harness import run
from tests.harness import random_codes
from tests.kernels.test_reductions import CASES

nn = relax.op.nn


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(card, name):
    ours, theirs = CASES[name]
    data = np.random.default_rng(0).standard_normal((2, 21, 9, 37), "float32")
    np.testing.assert_allclose(run(card, ours, data)[0], theirs(torch.tensor(data)), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("length", [1, 6, 128, 1100, 2051])
def test_rows_for_part_of_a_warp_up_to_more_than_a_block_holds(card, length):
    rng = np.random.default_rng(0)
    data, gain = rng.standard_normal((3, length), "float32") * 5, rng.standard_normal(length, "float32")
    soft, normal = run(card, lambda x, g: (nn.softmax(x, -1), nn.layer_norm(x, g, g, [-1])), data, gain)
    x, g = torch.tensor(data), torch.tensor(gain)
    np.testing.assert_allclose(soft, x.softmax(-1), rtol=1e-5, atol=1e-12)
    np.testing.assert_allclose(normal, F.layer_norm(x, [length], g, g), atol=1e-5)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 48), ("int8", 7)])
def test_max_pool_on_codes(card, dtype, channels):
    data = random_codes(np.random.default_rng(0), (1, channels, 8, 9), dtype)
    (result,) = run(card, lambda x: nn.max_pool2d(x, (3, 3), (2, 2), (1, 1)), data)
    np.testing.assert_array_equal(result, F.max_pool2d(torch.tensor(data).float(), 3, 2, 1))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "exclusive"),
    [
        ((3, 77), 1, "float32", False),
        ((5, 6), -1, "int64", True),
        ((2, 9, 35), 1, "float64", True),
        ((4, 40), 1, "int8", False),
        ((7, 11), None, "int32", False),
        ((70_000, 1), 1, "int32", False),  # More rows than a grid has on its second axis.
    ],
)
def test_cumulative_sums(card, shape, axis, dtype, exclusive):
    data = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    (result,) = run(card, lambda x: relax.op.cumsum(x, axis, exclusive=exclusive), data)
    expected = data.cumsum(axis, dtype)
    np.testing.assert_array_equal(result, expected - exclusive * data.reshape(expected.shape), strict=True)


def test_an_infinity_does_not_reach_the_sums_before_it(card):
    data = np.float32([[1, 2, np.inf, 3, 4], [1, 2, 3, 4, np.nan]])
    np.testing.assert_array_equal(run(card, lambda x: relax.op.cumsum(x, 1), data)[0], data.cumsum(1))
