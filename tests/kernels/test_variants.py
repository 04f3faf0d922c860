"""Every algorithm and microkernel that a tuner may choose gives the reference's bits."""

import numpy as np
import pytest

from bridge import pipeline
from bridge.relay_ops import qnn
from bridge.targets.cpu.backend import CpuBackend
from bridge.targets.cpu.isa.x86 import AVX2
from bridge.targets.spec import parse_target
from bridge.targets.tuning.tasks import find_tasks
from tests.harness import ARM, backend_of, build, epilogue, loaded, module, random_codes, reference


def convolution(rng, image, outputs, kernel=(3, 3), strides=(1, 1), padding=(1,) * 4, dtype="uint8", zero=9):
    op = qnn.Conv2d(zero, np.array(0, "int32"), strides, padding, (1, 1), 1)
    weights = qnn.constant(random_codes(rng, (outputs, image[1], *kernel), "int8"))
    return lambda x: op(x, weights), random_codes(rng, image, dtype)


def dense(rng, rows, k, units, weight_zeros):
    weights = qnn.constant(random_codes(rng, (units, k), "uint8"))
    return lambda x: qnn.Dense(200, weight_zeros)(x, weights), random_codes(rng, (rows, k), "uint8")


PRODUCTS = {
    "odd channels": lambda rng: convolution(
        rng, (2, 3, 6, 9), 5, padding=(0, 2, 1, 0), dtype="int8", zero=-100
    ),
    "one pixel": lambda rng: convolution(rng, (1, 33, 1, 1), 9),
    "whole sums": lambda rng: convolution(rng, (1, 32, 5, 4), 9),
    "strided": lambda rng: convolution(rng, (2, 6, 9, 7), 7, (5, 2), (2, 3), (4, 1, 3, 2)),
    "dense": lambda rng: dense(rng, 3, 128, 9, rng.integers(0, 256, (9, 1), "int32")),
}


@pytest.mark.parametrize("isa", ["avx2", "avx512_vnni", *ARM])
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_variant_gives_the_same_bits(name, isa):
    rng, backend = np.random.default_rng(0), backend_of(isa)
    product, data = PRODUCTS[name](rng)
    requantize = epilogue(rng, reference(module(product, data), data), 1, "uint8")
    mod = module(product if name == "dense" else lambda x: requantize(product(x)), data)
    (task,), _ = find_tasks(pipeline.plan(mod, backend))
    leaders = {tiling.variant: tiling for tiling in reversed(task.candidates())}
    assert len(leaders) > 1 or (name == "dense" and isa not in ("avx2", "i8mm"))
    for tiling in leaders.values():
        model = loaded(build(mod, backend, lambda space, tiling=tiling: tiling))
        for codes in (data, data // 8):  # Small codes take the paths that need no widening.
            np.testing.assert_array_equal(model(codes), reference(mod, codes), str(tiling))


def test_winograd_is_not_offered_where_it_could_overflow():
    op = qnn.Conv2d(0, np.array(0, "int32"), (1, 1), (1,) * 4, (1, 1), 1)
    mod = module(
        lambda x: op(x, qnn.constant(np.full((32, 128, 3, 3), 127, "int8"))),
        np.zeros((1, 128, 24, 24), "uint8"),
    )
    (task,), _ = find_tasks(pipeline.plan(mod, backend_of("avx2")))
    assert {tiling.algorithm for tiling in task.candidates()} == {"direct", "borders"}


def test_blocks_follow_the_targets_cache():
    mod = module(*dense(np.random.default_rng(0), 4096, 1024, 1024, np.array(128, "int32")))

    def blocks(cpu):
        (plan,) = pipeline.plan(mod, CpuBackend(parse_target(f"llvm -mcpu={cpu}"), AVX2)).steps
        return plan.tiling.blocks

    assert blocks("haswell") > 1.8 * blocks("raptorlake")
