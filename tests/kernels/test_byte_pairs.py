"""Without VNNI, activations that look calibrated to 7 bits take pmaddubsw, whatever their codes turn out to be."""

import re

import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from tests.harness import build_for, check_exact, execute, module, random_codes, reference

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


def check_on(isa, network, shape, kernel, batches):
    mod = module(lambda x: network(qnn.Quantize(Quantization.of(1, 64))(x)), np.zeros(shape, "f"))
    built = build_for(isa, mod)
    assert any(re.match(kernel, launch.kernel) for launch in built.lowered.launches), built.lowered.launches
    for codes in batches:
        data = codes.astype("float32") - 64
        np.testing.assert_array_equal(execute(built, data), reference(mod, data))


def more_and_more_large_codes(rng, shape):
    for share in (0, 0.002, 0.1, 0.5, 1):
        yield random_codes(rng, shape, "uint8") // 2 + 128 * (rng.random(shape) < share)
    yield from (rng.choice([128, largest], shape) for largest in (128, 129, 130))


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_exact_with_no_few_or_many_large_pairs(isa, kind):
    rng, (product, shape, weight_shape) = np.random.default_rng(0), PRODUCTS[kind]
    weight = random_codes(rng, weight_shape, "int8")
    weight[0], weight[1] = -128, 127
    batches = more_and_more_large_codes(rng, shape)
    check_on(isa, lambda x: product(x, qnn.constant(weight)), shape, f"{kind} in uint8", batches)


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_row_sums_count_the_excess(isa):
    rng, shape = np.random.default_rng(1), (3, 11, 37)
    weight, zeros = random_codes(rng, (20, 37), "int8"), rng.integers(-99, 99, (20, 1), "int32")

    def dense(x):
        return qnn.Dense(64, zeros)(relax.op.reshape(x, (33, 37)), qnn.constant(weight))

    def matmul(x):
        return qnn.BatchMatmul(64, 70)(x, relax.op.permute_dims(x, [0, 2, 1]))

    for network in (dense, matmul):
        check_on(isa, network, shape, f"{network.__name__} in uint8", more_and_more_large_codes(rng, shape))


@pytest.mark.parametrize(("high", "element"), [(127, "uint8"), (255, "int16")])
def test_a_dynamic_range_of_7_bits_takes_bytes(high, element):
    rng = np.random.default_rng(2)
    data, weight = rng.standard_normal((9, 40), "float32"), random_codes(rng, (20, 40), "int8")

    def network(x):
        params = qnn.scale_and_zero_point(qnn.ChooseParams(0, high)(x))
        return qnn.Dense(0, np.array(0))(
            qnn.DynamicQuantize("uint8", 0, 255)(x, *params), qnn.constant(weight)
        )

    assert (
        build_for("avx2", module(network, data)).lowered.launches[-1].kernel.startswith(f"dense in {element}")
    )
    check_exact("avx2", network, data)
