import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.quantization import Quantization
from bridge.targets.cuda.product.costs import default_tiling
from bridge.targets.cuda.product.tiling import ProductShape, Tiling, fits, tilings
from tests import blocks
from tests.cuda.harness import check_exact, each_arch, run
from tests.harness import epilogue, random_codes, random_parameters
from tests.kernels.test_batch_matmul import CASES, swap_last
from tests.kernels.test_dense import layer

DOT = {75: "dp4a", 80: "mma"}


@each_arch
@pytest.mark.parametrize(
    "shape", [(37, 147, 45), (70, 208, 48), (19, 24, 40), (33, 100, 22), (13, 1, 1)], ids=str
)
def test_dense_on_every_alignment(card, arch, shape):
    rng = np.random.default_rng(sum(shape) + arch)
    data, apply = layer(rng, *shape, rng.choice(["uint8", "int8"]))
    check_exact(card, apply, data, arch=arch, kernels=[DOT[arch]])


@each_arch
@pytest.mark.parametrize("data_type", ["uint8", "int8"])
@pytest.mark.parametrize("weight_type", ["uint8", "int8"])
def test_weights_with_zero_points(card, arch, data_type, weight_type):
    rng = np.random.default_rng(0)
    data, weight = random_codes(rng, (21, 80), data_type), random_codes(rng, (35, 80), weight_type)
    dense = qnn.Dense(77, random_codes(rng, (35, 1), weight_type).astype("int32"))
    check_exact(card, lambda x: dense(x, qnn.constant(weight)), data, arch=arch)


@each_arch
@pytest.mark.parametrize(
    ("dtype", "zeros"), [("int16", (1, 137)), ("int16", (21, 1)), ("uint8", (1, 137))], ids=str
)
def test_wide_activations_and_zero_points_along_the_depth(card, arch, dtype, zeros):
    rng = np.random.default_rng(2)
    weight, dense = random_codes(rng, (21, 137), "int8"), qnn.Dense(3, rng.integers(-99, 99, zeros, "int32"))
    data = random_codes(rng, (10, 137), dtype)
    check_exact(card, lambda x: dense(x, qnn.constant(weight)), data, arch=arch, kernels=[DOT[arch]])


@pytest.mark.parametrize("shape", [(1, 2064, 19), (301, 67, 3), (2, 9000, 2)], ids=str)
def test_thin_dense(card, shape):
    rng = np.random.default_rng(0)
    data, weight = random_codes(rng, shape[:2], "uint8"), random_codes(rng, shape[:0:-1], "int8")
    check_exact(card, lambda x: qnn.Dense(99, np.array(0))(x, qnn.constant(weight)), data, kernels=["thin"])


@each_arch
def test_quantize_residual_and_table_join_the_product(card, arch):
    rng = np.random.default_rng(3)
    given, weight = random_parameters(rng, "uint8"), random_codes(rng, (80, 272), "int8")
    data = (rng.integers(-150, 150, (3, 15, 272)) / 2 * given.scale).astype("float32")
    dense = qnn.Dense(int(given.zero_point), np.array(0))
    stage = epilogue(rng, dense.reference(qnn.Quantize(given).reference(data[0]), weight), 1, "uint8")
    add = qnn.Add(stage.output, random_parameters(rng, "int8"), random_parameters(rng, "uint8", 0.1))
    table, real = qnn.Lookup(random_codes(rng, 256, "int8")), qnn.Dequantize(Quantization.of(0.1, 3, "int8"))

    def network(x, skip):
        rows = relax.op.reshape(qnn.Quantize(given)(x), (45, 272))
        return real(table(add(stage(dense(rows, qnn.constant(weight))), skip)))

    check_exact(card, network, data, random_codes(rng, (45, 80), "int8"), arch=arch, kernels=[DOT[arch]])


TILINGS = [
    (80, Tiling(128, 128, 64, 64, 64, 4)),
    (80, Tiling(128, 128, 32, 64, 128, 2)),
    (80, Tiling(128, 16, 32, 16, 32, 3)),
    (80, Tiling(64, 64, 32, 32, 128, 3)),
    (75, Tiling(128, 64, 32, 32, 64, 2)),
    (75, Tiling(64, 32, 16, 32, 32, 2)),
]


@pytest.mark.parametrize(("arch", "tiling"), TILINGS, ids=str)
def test_tilings_give_the_same_bits_without_bank_conflicts(card, arch, tiling):
    data, apply = layer(np.random.default_rng(4), 131, 384, 144)
    assert check_exact(card, apply, data, arch=arch, choose=lambda space: tiling).bank_conflicts == 0


@pytest.mark.slow
@each_arch
def test_every_candidate(card, arch):
    data, apply = layer(np.random.default_rng(4), 131, 400, 80)
    for tiling in tilings(ProductShape(arch, DOT[arch], 1, 131, 80, 400, 16)):
        check_exact(card, apply, data, arch=arch, choose=lambda space, tiling=tiling: tiling)


def test_every_shape_has_a_tiling_that_fits():
    rng = np.random.default_rng(0)
    for arch, dot in [(75, "dp4a"), (75, "fma"), (80, "mma"), (90, "fma")] * 100:
        sizes = (int(2 ** rng.uniform(0, most)) for most in (8, 20, 12, 13))
        shape = ProductShape(arch, dot, *sizes, int(rng.choice([4, 8, 16])))
        assert default_tiling(shape) in tilings(shape)
        assert all(fits(shape, option) and option.threads <= 256 for option in tilings(shape))


@each_arch
@pytest.mark.parametrize(("left", "right", "transposed"), [*CASES, ((2, 33, 128), (2, 128, 32), False)])
def test_batch_matmul(card, arch, left, right, transposed):
    rng = np.random.default_rng(sum(left) + arch)
    lhs, rhs = (random_codes(rng, shape, rng.choice(["uint8", "int8"])) for shape in (left, right))
    zeros = [int(random_codes(rng, (), side.dtype)) for side in (lhs, rhs)]
    product = qnn.BatchMatmul(zeros[0] * (left[-1] != 128), zeros[1] * (left[-1] != 70))
    order = swap_last(rhs.ndim) if transposed else list(range(rhs.ndim))
    stored = np.ascontiguousarray(rhs.transpose(order))

    def network(a, b):
        return product(a, relax.op.permute_dims(b, order))

    check_exact(card, network, lhs, stored, arch=arch, kernels=[DOT[arch]])


@each_arch
@pytest.mark.parametrize(
    ("left", "right", "units"), [((5, 9, 70), (5, 70, 67), 19), ((2, 7, 32), (32, 64), 2)]
)
def test_float_matmul(card, arch, left, right, units):
    rng = np.random.default_rng(0)
    lhs, rhs, weight = (rng.standard_normal(shape, "float32") for shape in (left, right, (right[-1], units)))

    def network(a, b):
        return relax.op.matmul(relax.op.matmul(a, b), qnn.constant(weight))

    np.testing.assert_allclose(run(card, network, lhs, rhs, arch=arch)[0], lhs @ rhs @ weight, atol=2e-4)


@pytest.mark.parametrize("case", blocks.CASES)
def test_weights_in_blocks(card, case):
    function, inputs = blocks.operands(**blocks.CASES[case])
    check_exact(card, function, *inputs, kernels=["in blocks"])
