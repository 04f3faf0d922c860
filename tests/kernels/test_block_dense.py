import numpy as np
import pytest

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.qnn.accumulation import exact_fma
from tests.blocks import CASES, block_weights, operands
from tests.harness import ARM, artifact_of, check_exact, each_isa, tiled
from tests.kernels.open_harness import check_sizes, open_module


@each_isa
@pytest.mark.parametrize("case", CASES)
def test_the_reference_bits(isa, case):
    function, inputs = operands(**CASES[case])
    check_exact(isa, function, *inputs, launches=1)


@pytest.mark.parametrize("isa", ["avx2", "vbmi", *ARM])
@pytest.mark.parametrize("case", ["rows of codes", "rows with scales", "rows of floats"])
def test_tilings_that_a_record_may_name(isa, case):
    function, inputs = operands(**CASES[case])
    packed = {"algorithm": "packed", "rows": 2, "blocks": 3}
    if isa == "i8mm" and inputs[0].dtype == "int8":
        packed["microkernel"] = "signed_dot"
    for changes in (packed, {"rows": 7, "vectors": 1, "blocks": 2}):
        check_exact(isa, function, *inputs, choose=tiled(prefetch=True, **changes))


@pytest.mark.parametrize("isa", ["avx2", "vbmi", "portable", *ARM])
@pytest.mark.parametrize("data", ["int8", "float32"])
def test_open_rows_share_one_copy_of_the_weights(isa, data):
    codes, kernel = block_weights(np.random.default_rng(0), (200, 330), 32, zeros="whole")
    mod = open_module(
        lambda emit, x: qnn.BlockDense(kernel)(x, qnn.constant(codes)), ((sizes.axis("rows"), 330), data)
    )
    built = check_sizes(isa, mod, [1, 2, 3, 4, 5, 13, 300])
    if isa != "portable":
        assert artifact_of(built).weights.size < codes.size


def test_the_fused_multiply_add_rounds_once():
    """The product is just under half a step, by too little for float64 to hold beside the sum."""
    a, b, c = np.float32([[1 + 2**-23], [(1 - 2**-23) * 2**-24], [1 + 2**-23]])
    assert (a.astype("float64") * b + c).astype("float32") != c
    assert exact_fma(a, b, c) == c


def test_the_reference_is_the_product_with_dequantized_weights():
    rng = np.random.default_rng(0)
    codes, kernel = block_weights(rng, (9, 70), 16, zeros="fractional")
    x = rng.standard_normal((5, 70), "float32")
    scale, zero_point = (np.repeat(each, 16, 1)[:, :70] for each in (kernel.scale, kernel.zero_point))
    expected = x.astype("float64") @ ((codes - zero_point) * scale).T
    np.testing.assert_allclose(qnn.BlockDense(kernel).reference(x, codes), expected, atol=2e-6)
