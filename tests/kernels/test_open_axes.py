"""Each kernel, with each of its extents open, at sizes on both sides of every vector and tile."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.ranges import Range, take_ranges
from tests.harness import ARM, each_isa, epilogue, random_codes, run
from tests.kernels.open_harness import check_sizes, open_module

op, nn = relax.op, relax.op.nn
A, B, C = map(sizes.axis, "abc")
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33, 49, 64, 65, 130]
PAIRS = [(1, 1), (1, 70), (67, 1), (3, 17), (16, 64), (9, 33), (35, 131)]
IMAGES = [(1, 1, 1), (3, 1, 2), (2, 5, 1), (1, 2, 3), (2, 9, 13), (1, 23, 70), (5, 4, 4)]
_CODES = Quantization.of(0.02, 120)
both_widths = pytest.mark.parametrize("isa", ["avx512_vnni", "avx2", *ARM])


def by_torch(function):
    return lambda mod, values, inputs: function(*map(torch.from_numpy, inputs)).numpy()


def stage_for(rng, channels, depth, axis):
    return epilogue(rng, np.full((1,) * axis + (channels,), 4000 * depth**0.5), axis, "uint8")


@each_isa
@pytest.mark.parametrize(("depth", "units", "zero"), [(128, 80, 0), (37, 19, 77)])
def test_dense_with_any_number_of_rows(isa, depth, units, zero):
    rng = np.random.default_rng(depth)
    weight, stage = qnn.constant(random_codes(rng, (units, depth), "int8")), stage_for(rng, units, depth, 1)
    dense = qnn.Dense(5, np.array(zero))
    mod = open_module(lambda emit, x: stage(dense(x, weight)), ((A, depth), "uint8"))
    check_sizes(isa, mod, [*LENGTHS, 6, 11, 12, 3000])


@each_isa
@pytest.mark.parametrize("transposed", [False, True])
def test_integer_matmul_with_every_extent_open(isa, transposed):
    def network(emit, x, y):
        return qnn.BatchMatmul(3, -9)(x, op.permute_dims(y, [0, 2, 1]) if transposed else y)

    mod = open_module(network, ((2, A, B), "uint8"), ((2, C, B) if transposed else (2, B, C), "int8"))
    check_sizes(isa, mod, [(1, 1, 1), (7, 2, 16), (4, 7, 17), (13, 64, 64), (9, 67, 131), (2, 130, 5)])


@both_widths
def test_attention(isa):
    def network(emit, q, k, mask):
        q, k = (emit(op.permute_dims(op.reshape(x, (A, B, 3, 8)), [0, 2, 1, 3])) for x in (q, k))
        scores = op.add(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])), op.reshape(mask, (A, 1, 1, B)))
        return op.reshape(op.permute_dims(op.matmul(nn.softmax(scores), k), [0, 2, 1, 3]), (A, B, 24))

    def expected(q, k, mask):
        q, k = (x.unflatten(2, (3, 8)).transpose(1, 2) for x in (q, k))
        return ((q @ k.mT + mask[:, None, None]).softmax(-1) @ k).transpose(1, 2).flatten(2)

    mod = open_module(network, *[((A, B, 24), "float32")] * 2, ((A, B), "float32"))
    check_sizes(isa, mod, [*PAIRS[:-1], (2, 131), (0, 5), (2, 0)], by_torch(expected), atol=2e-5)


CONVOLUTIONS = {
    "direct": (20, 24, 3, 2, 1, 1, 1),
    "first layer": (3, 16, 5, 2, 2, 1, 1),
    "pointwise": (32, 40, 1, 1, 0, 1, 1),
    "strided pointwise": (16, 16, 1, 2, 0, 1, 1),
    "Winograd": (32, 32, 3, 1, 1, 1, 1),
    "grouped and dilated": (12, 18, 3, 1, 2, 2, 3),
    "depthwise": (40, 40, 3, 2, 1, 1, 40),
}


def convolution(rng, inputs, outputs, kernel, *window, groups):
    weight = random_codes(rng, (outputs, inputs // groups, *kernel), "int8") // 2
    conv, stage = (
        qnn.Conv2d(120, np.array(0), *window, groups),
        stage_for(rng, outputs, weight[0].size / 4, 1),
    )
    return lambda emit, x: stage(conv(qnn.Quantize(_CODES)(x), qnn.constant(weight)))


@each_isa
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_an_open_batch_and_image(isa, name):
    inputs, outputs, size, stride, pad, gap, groups = CONVOLUTIONS[name]
    window = (stride,) * 2, (pad,) * 4, (gap,) * 2
    network = convolution(np.random.default_rng(0), inputs, outputs, (size, size), *window, groups=groups)
    built = check_sizes(isa, open_module(network, ((A, inputs, B, C), "float32")), IMAGES)
    takes_winograd = name == "Winograd" and isa not in ("portable", "dotprod", "i8mm")
    assert any("Winograd" in each.kernel for each in built.lowered.launches) == takes_winograd


@both_widths
@pytest.mark.parametrize(("channels", "image"), [(64, 7), (32, 24), (8, 5)])
def test_convolution_with_an_open_batch_alone(isa, channels, image):
    network = convolution(np.random.default_rng(0), channels, 64, (3, 3), (1, 1), (1,) * 4, (1, 1), groups=1)
    check_sizes(isa, open_module(network, ((A, channels, image, image), "float32")), [1, 2, 9])


@both_widths
@pytest.mark.parametrize(
    ("inputs", "size", "stride", "pad", "gap", "groups"),
    [(1, 10, 5, 5, 1, 1), (2, 3, 1, 2, 2, 1), (80, 3, 2, 1, 1, 1), (24, 7, 1, 3, 1, 4), (24, 5, 1, 2, 1, 24)],
)
def test_convolution_along_an_open_length(isa, inputs, size, stride, pad, gap, groups):
    window = (1, stride), (0, pad, 0, pad), (1, gap)
    network = convolution(np.random.default_rng(0), inputs, 24, (1, size), *window, groups=groups)
    check_sizes(isa, open_module(network, ((A, inputs, 1, B), "float32")), [*PAIRS, (2, 9001)])


POOLS = {
    "max": (lambda x: nn.max_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "average": (
        lambda x: nn.avg_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    "adaptive": (lambda x: nn.adaptive_avg_pool2d(x, (2, 3)), lambda x: F.adaptive_avg_pool2d(x, (2, 3))),
}


@both_widths
@pytest.mark.parametrize("name", POOLS)
def test_pools(isa, name):
    ours, theirs = POOLS[name]
    check_sizes(
        isa,
        open_module(lambda emit, x: ours(x), ((A, 19, B, C), "float32")),
        IMAGES,
        by_torch(theirs),
        atol=1e-6,
    )


REDUCTIONS = {
    "softmax": (lambda x: nn.softmax(x), lambda x: x.softmax(-1)),
    "log softmax down": (lambda x: nn.log_softmax(x, 0), lambda x: x.log_softmax(0)),
    "mean along": (lambda x: op.mean(x, 1), lambda x: x.mean(1)),
    "sum down": (lambda x: op.sum(x, 0), lambda x: x.sum(0)),
    "least": (lambda x: op.min(x, 1), lambda x: x.amin(1)),
    "layer norm": (
        lambda x: nn.layer_norm(x, *(op.broadcast_to(relax.const(n), [B]) for n in (2.0, 1.0)), [-1]),
        lambda x: 2 * F.layer_norm(x, x.shape[-1:]) + 1,
    ),
}


@both_widths
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_give_the_bits_of_the_static_build(isa, name):
    ours, theirs = REDUCTIONS[name]
    mod = open_module(lambda emit, x: ours(x), ((A, B), "float32"))
    check_sizes(isa, mod, [*PAIRS, (0, 3), *[(3, 0)] * (name != "least")], by_torch(theirs), atol=2e-5)
    if name != "layer norm":  # There, LLVM fuses other multiplies and adds.
        check_sizes(
            isa,
            mod,
            [(35, 125), (3, 43)],
            lambda mod, values, x: run(isa, pipeline.fix_sizes(mod, values), *x),
        )


_TABLE = qnn.constant(np.arange(200 * 6, dtype="float32").reshape(200, 6))
MOVES = {
    "flat": lambda x: qnn.Quantize(_CODES)(x),
    "transposed": lambda x: op.permute_dims(x, [2, 1, 0]),
    "transposed codes": lambda x: op.permute_dims(qnn.Quantize(_CODES)(x), [0, 2, 1]),
    "all but the first": lambda x: take_ranges(x, [Range(0, A), Range(0, 6), Range.sliced(B, 1)]),
    "every third": lambda x: take_ranges(x, [Range(0, A), Range(1, 2), Range.sliced(B, step=3)]),
    "last": lambda x: take_ranges(x, [Range(0, A), Range(0, 6), Range(B - 1, 1)]),
    "joined along": lambda x: op.concat([x, op.negative(x)], 2),
    "joined across": lambda x: op.concat([x, op.abs(x)], 1),
    "mask": lambda x: op.greater(
        x, op.permute_dims(op.strided_slice(_TABLE, [0], [0], [B], assume_inbound=True))
    ),
    "channel scales": lambda x: qnn.Quantize(Quantization.of(np.arange(1, 7) / 50, 9, "uint8", 1))(x),
}


@both_widths
@pytest.mark.parametrize("name", MOVES)
def test_views_and_elementwise_ops(isa, name):
    check_sizes(isa, open_module(lambda emit, x: MOVES[name](x), ((A, 6, B), "float32")), PAIRS)


@each_isa
def test_dynamic_quantization_sees_no_element_beyond_the_tensor(isa):
    def network(emit, x):
        chosen = qnn.scale_and_zero_point(emit(qnn.ChooseParams(0, 255)(x)))
        return qnn.DynamicQuantize("uint8", 0, 255)(x, *chosen)

    check_sizes(isa, open_module(network, ((A, B), "float32")), PAIRS)


@pytest.mark.parametrize("isa", ["avx512_vnni", "avx2", "neon"])
def test_wide_winograd_gives_way_to_the_direct_kernel_on_small_images(isa):
    weights = np.random.default_rng(0).integers(-20, 21, (208, 208, 3, 3)).astype("int8")
    conv = qnn.Conv2d(60, np.array(0, "int32"), (1, 1), (1,) * 4, (1, 1), 1)
    mod = open_module(lambda emit, x: conv(x, qnn.constant(weights)), ((1, 208, A, B), "uint8"))
    built = check_sizes(isa, mod, [(1, 1), (4, 44), (4, 45), (13, 17)])
    assert any("direct if small" in launch.kernel for launch in built.lowered.launches)
