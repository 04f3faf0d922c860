"""Dense products on AMX, which is emulated where the CPU lacks it."""

import numpy as np
import pytest

from bridge.relay_ops import qnn, sizes
from tests.harness import build_for, check_exact, epilogue, module, random_codes, random_parameters, tiled
from tests.kernels.open_harness import check_sizes, open_module


@pytest.mark.parametrize(
    ("shape", "dtype", "changes"),
    [
        ((5, 64, 32), "uint8", {}),
        ((16, 65, 47), "int8", {}),
        ((17, 200, 70), "uint8", {}),
        ((83, 130, 150), "int8", {"vectors": 2, "blocks": 3}),
        ((113, 70, 190), "uint8", {"vectors": 6, "prefetch": True}),
    ],
    ids=str,
)
def test_the_reference_bits_between_a_quantize_and_a_residual(shape, dtype, changes):
    rng, (rows, depth, units) = np.random.default_rng(shape), shape
    given, weight = random_parameters(rng, dtype), random_codes(rng, (units, depth), "int8")
    codes, dense = random_codes(rng, (rows, depth), dtype), qnn.Dense(int(given.zero_point), np.array(0))
    stage = epilogue(rng, dense.reference(codes, weight), 1, "uint8")
    add = qnn.Add(stage.output, random_parameters(rng, "int8"), random_parameters(rng, "uint8", 0.1))

    def network(x, skip):
        return add(stage(dense(qnn.Quantize(given)(x), qnn.constant(weight))), skip)

    inputs = qnn.Dequantize(given).reference(codes), random_codes(rng, (rows, units), "int8")
    check_exact("amx", network, *inputs, launches=1, choose=tiled(microkernel="tile_dot", rows=32, **changes))


def test_open_rows():
    weight = qnn.constant(random_codes(np.random.default_rng(9), (70, 130), "int8"))
    mod = open_module(
        lambda emit, x: qnn.Dense(3, np.array(0))(x, weight), ((sizes.axis("rows"), 130), "int8")
    )
    assert "AMX" in check_sizes("amx", mod, [1, 16, 17, 33, 300]).lowered.launches[0].kernel


def test_a_pointwise_convolution_with_a_batch():
    rng = np.random.default_rng(0)
    conv = qnn.Conv2d(9, np.array(0, "int32"), (1, 1), (0,) * 4, (1, 1), 1)
    weight, data = (
        qnn.constant(random_codes(rng, (40, 72, 1, 1), "int8")),
        random_codes(rng, (2, 72, 5, 7), "uint8"),
    )
    check_exact("amx", lambda x: conv(x, weight), data)
    assert "on AMX" in str(build_for("amx", module(lambda x: conv(x, weight), data)).lowered.launches)
