"""The products' main loops, by llvm-mca's models. These depend on no clock."""

import shutil

import pytest

from benchmarks.arm import loops
from benchmarks.arm.emulator import CORES
from benchmarks.arm.products import PRODUCTS, assembly_of, judge, main_loop

pytestmark = pytest.mark.skipif(not shutil.which(loops.MCA), reason="run scripts/install-arm-tools")
# Every eight dots of a block of 32 need two more instructions, and one row needs as many again to unpack.
LESSER = {
    ("4 bits 128x576x1536", "dotprod"): 0.62,
    ("4 bits 1x576x1536", "dotprod"): 0.32,
    ("4 bits 1x576x1536", "i8mm"): 0.35,
}


@pytest.mark.parametrize("level", ["dotprod", "i8mm"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_near_the_peak_with_no_spills(name, level):
    found = judge(main_loop(assembly_of(name, CORES[level])), CORES[level])
    is_matrix = level == "i8mm" and not name.startswith(("floats", "4 bits"))
    assert found.share >= LESSER.get((name, level), 1.6 if is_matrix else 0.85)
    assert not found.loop.spills


def test_plain_neon_keeps_its_multiplier_busy():
    found = judge(main_loop(assembly_of("dense 900x256x256", CORES["neon"])), CORES["neon"])
    assert found.share >= 0.95 and not found.loop.spills


def test_a_poor_loop_is_found_out():
    body = ["ldr q1, [sp, #16]", "sdot v0.4s, v1.16b, v2.4b[0]", "str q0, [sp]", "subs x0, x0, #1"]
    (loop,) = loops.inner_loops(
        "\n".join([".L0:", "cbz x0, .L2", ".L1:", *body, "b.ne .L1", "b .L0", ".L2:"])
    )
    assert (loop.multiply_adds(), loop.spills) == (16, 2) and judge(loop, CORES["dotprod"]).share < 0.5
