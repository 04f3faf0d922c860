import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from tests.harness import check_exact, each_isa, epilogue, module, random_codes, run

CASES = [
    ((3, 2, 13, 32), (3, 2, 32, 49), True),
    ((2, 1, 7, 71), (3, 71, 18), True),
    ((5, 9, 70), (5, 70, 67), False),
    ((4, 6, 3), (3, 5), False),
    ((1, 1), (2, 1, 1), True),
]


def swap_last(rank):
    return [*range(rank - 2), rank - 1, rank - 2]


@each_isa
@pytest.mark.parametrize(("left", "right", "transposed"), CASES)
def test_broadcast_batches_zero_points_and_transposes(isa, left, right, transposed):
    rng = np.random.default_rng(sum(left))
    lhs, rhs = (random_codes(rng, shape, rng.choice(["uint8", "int8"])) for shape in (left, right))
    product = qnn.BatchMatmul(*(int(random_codes(rng, (), side.dtype)) for side in (lhs, rhs)))
    accumulators = product.reference(lhs, rhs)
    stage = epilogue(rng, accumulators, accumulators.ndim - 1, "uint8")
    order = swap_last(rhs.ndim) if transposed else list(range(rhs.ndim))
    stored = np.ascontiguousarray(rhs.transpose(order))
    check_exact(isa, lambda a, b: stage(product(a, relax.op.permute_dims(b, order))), lhs, stored, launches=1)


@pytest.mark.parametrize("isa", ["vbmi", "avx2"])
@pytest.mark.parametrize(("left", "right", "transposed"), CASES)
def test_float_matmul(isa, left, right, transposed):
    rng = np.random.default_rng(0)
    lhs, rhs = (rng.standard_normal(shape, "float32") for shape in (left, right))
    order = swap_last(rhs.ndim) if transposed else list(range(rhs.ndim))
    stored = np.ascontiguousarray(rhs.transpose(order))
    weight = rng.standard_normal((right[-1], 19), "float32")

    def network(a, b):
        return relax.op.matmul(relax.op.matmul(a, relax.op.permute_dims(b, order)), qnn.constant(weight))

    np.testing.assert_allclose(
        run(isa, module(network, lhs, stored), lhs, stored), lhs @ rhs @ weight, atol=2e-4
    )
