"""Each kernel with its extents open, at sizes on both sides of its tiles and of its choice among kernels."""

import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.ir.attributes import AXES
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.rewriting import Builder, empty_module
from bridge.relay_ops.quantization import Quantization
from tests import blocks
from tests.cuda.harness import artifact, check_sizes, each_arch
from tests.harness import random_codes
from tests.kernels.open_harness import open_module
from tests.kernels.test_open_axes import (
    CONVOLUTIONS,
    MOVES,
    POOLS,
    REDUCTIONS,
    A,
    B,
    C,
    by_torch,
    convolution,
    stage_for,
)

op = relax.op
PAIRS = [(1, 1), (1, 70), (67, 1), (3, 17), (9, 300)]
IMAGES = [(1, 1, 1), (3, 1, 2), (2, 9, 13)]


@pytest.mark.parametrize(("arch", "depth", "units", "zero"), [(80, 128, 80, 0), (75, 68, 19, 77)])
def test_dense_with_any_number_of_rows(card, arch, depth, units, zero):
    rng = np.random.default_rng(depth)
    weight, stage = qnn.constant(random_codes(rng, (units, depth), "int8")), stage_for(rng, units, depth, 1)
    mod = open_module(lambda emit, x: stage(qnn.Dense(5, np.array(zero))(x, weight)), ((A, depth), "uint8"))
    (kernel,) = check_sizes(card, mod, [0, 1, 4, 5, 33, 130, 7000], arch=arch)
    assert "if small" in kernel and ("thin" in kernel) == (zero == 0)


@each_arch
def test_integer_matmul_with_every_extent_open(card, arch):
    mod = open_module(
        lambda emit, x, y: qnn.BatchMatmul(3, -9)(x, y), ((2, A, B), "uint8"), ((2, B, C), "int8")
    )
    check_sizes(card, mod, [(1, 1, 1), (4, 7, 17), (3, 0, 2), (13, 64, 64), (9, 267, 131)], arch=arch)


@pytest.mark.parametrize(
    ("arch", "data", "options"),
    [
        (80, "int8", {"zeros": "whole", "scales": "float16"}),
        (75, "int8", {"bits": 8}),
        (80, "float32", {"zeros": "fractional"}),
    ],
)
def test_weights_in_blocks_for_one_row_and_for_many(card, arch, data, options):
    codes, kernel = blocks.block_weights(np.random.default_rng(0), (45, 224), 32, **options)
    mod = open_module(lambda emit, x: qnn.BlockDense(kernel)(x, qnn.constant(codes)), ((A, 224), data))
    assert "thin" in check_sizes(card, mod, [1, 4, 5, 70], arch=arch)[0]


def test_a_scale_for_each_token_joins_the_product(card):
    weight = qnn.constant(random_codes(np.random.default_rng(0), (40, 96), "int8"))

    def network(emit, x, scale):
        codes = qnn.DynamicQuantize("int8", -127, 127)(x, op.abs(scale), relax.const(0.0))
        sums = qnn.Dequantize(Quantization.of(1 / 64, 0, "int32"))(qnn.Dense(0, np.array(0))(codes, weight))
        return op.multiply(sums, scale)

    mod = open_module(network, ((A, 96), "float32"), ((A, 1), "float32"))
    assert check_sizes(card, mod, [1, 37])[-1].startswith("dense by mma")


@pytest.mark.parametrize("name", ["direct", "first layer", "grouped and dilated", "depthwise"])
def test_convolution_with_an_open_batch_and_image(card, name):
    inputs, outputs, size, stride, pad, gap, groups = CONVOLUTIONS[name]
    window = (stride,) * 2, (pad,) * 4, (gap,) * 2
    network = convolution(np.random.default_rng(0), inputs, outputs, (size, size), *window, groups=groups)
    check_sizes(card, open_module(network, ((A, inputs, B, C), "float32")), IMAGES)


@pytest.mark.parametrize("name", POOLS)
def test_pools(card, name):
    ours, theirs = POOLS[name]
    mod = open_module(lambda emit, x: ours(x), ((A, 6, B, C), "float32"))
    check_sizes(card, mod, IMAGES, by_torch(theirs), atol=1e-6)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(card, name):
    ours, theirs = REDUCTIONS[name]
    mod = open_module(lambda emit, x: ours(x), ((A, B), "float32"))
    check_sizes(card, mod, [*PAIRS, (0, 3)], by_torch(theirs), atol=2e-5)


@pytest.mark.parametrize("name", ["transposed codes", "every third", "joined along", "mask"])
def test_views_and_elementwise_ops(card, name):
    check_sizes(card, open_module(lambda emit, x: MOVES[name](x), ((A, 6, B), "float32")), PAIRS[:-1])


def test_dynamic_quantization(card):
    def network(emit, x):
        chosen = qnn.scale_and_zero_point(emit(qnn.ChooseParams(0, 255)(x)))
        return qnn.DynamicQuantize("uint8", 0, 255)(x, *chosen)

    check_sizes(card, open_module(network, ((A, B), "float32")), [*PAIRS, (130, 131)])


def test_sizes_past_the_limit_are_refused_before_any_launch(shim):
    mod = open_module(lambda emit, x, y: op.add(x, y), ((A, 1), "float32"), ((1, B), "float32"))
    with pytest.raises(InputError, match="elements"):
        shim.run(artifact(mod), [np.zeros((2**16, 1), "float32"), np.zeros((1, 2**16), "float32")])


def test_a_users_names_do_not_reach_the_source(card):
    name = "x[0] */ int"
    given = relax.Var(name, relax.TensorType((sizes.axis("ax'is"), 3), "float32"))
    AXES.set(mod := empty_module([given], returns_tuple=False), {"ax'is": 8})
    builder = Builder(Graph(mod))
    mod = builder.finish([builder.emit(op.tril(op.tile(given, [2, 1])))])
    assert "TVM" in check_sizes(card, mod, [5], lambda mod, values, x: np.tril(np.tile(x[0], (2, 1))))[0]
