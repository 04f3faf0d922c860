"""The shim must notice a kernel that is wrong. Each case breaks the generated source in one way."""

import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.errors import TargetError
from bridge.targets.cuda.product.tiling import Tiling
from tests.cuda.harness import artifact
from tests.cuda.shim.card import KernelFaultError
from tests.harness import module, random_codes, reference


@pytest.fixture(scope="module")
def dense():
    """For each architecture, an artifact; then its input and its result."""
    rng = np.random.default_rng(0)
    data, weight = random_codes(rng, (37, 320), "uint8"), random_codes(rng, (24, 320), "int8")
    mod = module(lambda x: qnn.Dense(7, np.array(0))(x, qnn.constant(weight)), data)
    built = {
        arch: artifact(
            mod, arch, choose=lambda space: Tiling(32, 32, 16, 16, 64, 3 if space.shape.arch == 80 else 2)
        )
        for arch in (75, 80)
    }
    return built, data, reference(mod, data)


FAULTS = {
    "no barrier": (80, r"__syncthreads\(\);", "", "race"),
    "no barrier with dp4a": (75, r"__syncthreads\(\);", "", "race"),
    "a barrier for one warp": (80, r"__syncthreads\(\);", r"if (threadIdx.x < 32) \g<0>", "race|barrier"),
    "a copy awaited too late": (80, "wait_group 1", "wait_group 2", "race"),
    "a stage filled too soon": (80, r"(qnn_remainder\(step\w*), 3\)", r"\1 + 2, 3)", "race"),
    "a row past the last": (80, r"(min\([^;]*), 36\)", r"\1, 37)", "read is out of bounds"),
    "a store one row on": (80, r"&\(output2_ptr\[", r"\g<0>24 + ", "write is out of bounds"),
    "a load one byte on": (80, r"&\(input1_ptr\[", r"\g<0>1 + ", "misaligned"),
    "shared memory one row on": (80, r"&\(shared_ptr\[", r"\g<0>64 + ", "out of bounds"),
}

SLIPS = {
    "swapped fragments": (80, "{%4, %5, %6, %7}", "{%4, %6, %5, %7}"),
    "swapped matrices": (80, r"b16 {%0, %1, %2, %3}", "b16 {%1, %0, %2, %3}"),
    "a shifted accumulator": (80, r"&\(accumulators_ptr\[", r"\g<0>4 ^ "),
    "the wrong sign": (75, r"dp4a\.u32\.s32", "dp4a.s32.s32"),
}


@pytest.mark.parametrize("arch", [75, 80])
def test_the_kernel_is_right_before_it_is_broken(shim, dense, arch):
    built, data, expected = dense
    np.testing.assert_array_equal(shim.run(built[arch], [data]).outputs[0], expected)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported(shim, dense, name):
    (built, data, _), (arch, *mutation, message) = dense, FAULTS[name]
    with pytest.raises(KernelFaultError, match=message):
        shim.run(built[arch], [data], mutation=mutation)


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_changes_the_result(shim, dense, name):
    (built, data, expected), (arch, *mutation) = dense, SLIPS[name]
    assert (shim.run(built[arch], [data], mutation=mutation).outputs[0] != expected).mean() > 0.5


def test_banks_conflict_without_the_swizzle(shim, dense):
    built, data, expected = dense
    done = shim.run(built[80], [data], mutation=(r"\^ qnn_remainder", "^ 0 * qnn_remainder"))
    np.testing.assert_array_equal(done.outputs[0], expected)
    assert done.bank_conflicts > 0


def test_a_block_wide_sum_needs_its_barrier(shim):
    data = np.ones((1, 2051), "float32")
    with pytest.raises(KernelFaultError, match="race"):
        shim.run(
            artifact(module(lambda x: relax.op.sum(x, [1]), data)),
            [data],
            mutation=(r"__syncthreads\(\);", ""),
        )


def test_an_older_card_is_refused_and_a_newer_one_is_not(shim, dense):
    built, data, expected = dense
    with pytest.raises(TargetError, match=r"compiled for sm_80.*is sm_75"):
        shim.run(built[80], [data], arch=75)
    np.testing.assert_array_equal(shim.run(built[80], [data], arch=120).outputs[0], expected)
