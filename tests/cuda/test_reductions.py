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
