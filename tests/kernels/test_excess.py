"""Without VNNI, activations that look calibrated to 7 bits take pmaddubsw, whatever their codes turn out to be."""

import numpy as np
import pytest

from relay_ops import qnn
from relay_ops.quantization import Quantization
from tests.harness import build_for, execute, module, random_codes, reference

PRODUCTS = {
    "dense": (qnn.Dense(64, np.array(0)), (23, 150), (37, 150)),
    "convolution": (
        qnn.Conv2d(64, np.array(0), (2, 1), (1, 1, 1, 1), (1, 1), 2),
        (2, 22, 9, 8),
        (20, 11, 3, 3),
    ),
    "small convolution": (
        qnn.Conv2d(64, np.array(0), (1, 1), (1, 1, 1, 1), (1, 1)),
        (1, 66, 7, 7),
        (64, 66, 3, 3),
    ),
}


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_exact_with_no_few_or_many_top_bits(isa, kind):
    rng, (product, shape, weight_shape) = np.random.default_rng(0), PRODUCTS[kind]
    weight = random_codes(rng, weight_shape, "int8")
    weight[0], weight[1] = -128, 127
    mod = module(
        lambda x: product(qnn.Quantize(Quantization.of(1, 64))(x), qnn.constant(weight)), np.zeros(shape, "f")
    )
    built = build_for(isa, mod)
    assert any(launch.kernel.startswith(f"{kind} in uint8") for launch in built.launches)
    for share in (0, 0.002, 0.5, 1):
        codes = random_codes(rng, shape, "uint8") // 2 + 128 * (rng.random(shape) < share)
        data = codes.astype("float32") - 64
        np.testing.assert_array_equal(execute(built.executable, data), reference(mod, data))
