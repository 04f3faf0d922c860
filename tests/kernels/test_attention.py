"""Attention is one kernel for any mix of products and masks, and skips only keys that have no weight."""

import numpy as np
import pytest
from tvm import relax

from bridge import pipeline
from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.ir.views import counting
from bridge.relay_ops.quantization import Quantization
from tests.harness import backend_of, build_for, execute, module, random_codes, run
from tests.kernels.open_harness import check_sizes, open_module

op = relax.op
each_isa = pytest.mark.parametrize("isa", ["avx512_vnni", "avx2"])
LEAST = np.finfo("float32").min
FINE = Quantization.of(2.0**-14, 0, "int8")
"""Its steps are so small that it shows the error of 16 bits, where the values are small too."""


def softmax(scores):
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attend(q, k, v, mask=None):
    scores = op.matmul(q, op.permute_dims(k, [0, 2, 1]))
    return op.matmul(op.nn.softmax(scores if mask is None else op.add(scores, mask)), v)


def exact(q, k, v, mask=0.0):
    return softmax(((q.astype("float64") @ k.swapaxes(1, 2)).astype("float32") + mask).astype("float64")) @ v


def operands(queries, keys, depth, width, heads=2):
    rng = np.random.default_rng(queries)
    return [
        rng.normal(0, 0.7, (heads, *shape)).astype("float32")
        for shape in ((queries, depth), (keys, depth), (keys, width))
    ]


def only_kernel(built):
    (launch,) = built.lowered.launches
    return launch.kernel


@each_isa
@pytest.mark.parametrize("shape", [(1, 70, 16, 9), (53, 131, 7, 40), (14, 3, 33, 70)])
def test_floats(isa, shape):
    inputs = operands(*shape)
    built = build_for(isa, module(attend, *inputs))
    assert only_kernel(built).startswith("attention in float32")
    np.testing.assert_allclose(execute(built, *inputs), exact(*inputs), atol=3e-6)


def masks(queries, keys):
    rows, columns = np.arange(queries)[:, None], np.arange(keys)
    is_open = [
        columns <= rows,
        abs(columns - 2 * rows) < 20,
        (columns < 70) & (rows >= 0),
        (columns > 140) & (rows != 30),
    ]
    return np.stack(
        [
            np.where(each, 0, closed)
            for each, closed in zip(is_open, (-np.inf, -1e9, LEAST, LEAST), strict=True)
        ],
        dtype="float32",
    )


@each_isa
def test_closed_keys_are_skipped_unless_a_query_has_no_other(isa):
    (q, k, v), mask = operands(75, 201, 8, 8, heads=4), masks(75, 201)
    built, expected = build_for(isa, module(attend, q, k, v, mask)), exact(q, k, v, mask)
    assert "skipping masked keys" in only_kernel(built)
    np.testing.assert_allclose(expected[3, 30], v[3].mean(0), atol=1e-6)
    v[0, 128:] = v[2, 128:] = np.nan  # Any product with these would show.
    np.testing.assert_allclose(execute(built, q, k, v, mask), expected, atol=3e-6)


@each_isa
@pytest.mark.parametrize(("zero", "weights_zero"), [(128, 0), (9, 0), (131, 100)])
def test_integer_products_keep_the_codes_of_separate_kernels(isa, zero, weights_zero):
    rng, mask = np.random.default_rng(0), masks(45, 150)[:3]
    inputs = [
        random_codes(rng, (3, rows, 22), dtype)
        for rows, dtype in ((45, "uint8"), (150, "int8"), (150, "uint8"))
    ]

    def network(q, k, v, mask, also_scores=False):
        sums = qnn.BatchMatmul(zero, -3)(q, op.permute_dims(k, [0, 2, 1]))
        scores = op.add(qnn.Dequantize(Quantization.of(4e-5, 0, "int32"))(sums), mask)
        weights = qnn.Quantize(Quantization.of(1 / 255, weights_zero))(op.nn.softmax(scores))
        result = qnn.BatchMatmul(weights_zero, 7)(weights, v)
        return (result, weights) if also_scores else result

    built = build_for(isa, module(network, *inputs, mask))
    apart = build_for(isa, module(lambda *given: network(*given, True), *inputs, mask))
    assert only_kernel(built).startswith("attention in") and len(apart.lowered.launches) == 3
    expected = execute(apart, *inputs, mask)[0]
    assert len(np.unique(expected)) > 1000
    np.testing.assert_array_equal(execute(built, *inputs, mask), expected)


@each_isa
@pytest.mark.parametrize("guards_nan", [False, True])
def test_16_bit_products_stay_within_their_bound(isa, guards_nan):
    q, k, v = operands(20, 601, 64, 19)
    k[1], v = np.abs(k[1]) * 0.05, np.abs(v) * 0.002
    q[1], k[1, 0] = (
        np.abs(q[1]),
        0.35,
    )  # One key takes nearly all the weight, and the rest are too small to round up.

    def network(q, k, v):
        weights = op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1])))
        weights = op.where(op.isnan(weights), relax.const(0.0), weights) if guards_nan else weights
        return qnn.Quantize(FINE)(op.matmul(weights, v))

    built, expected = build_for(isa, module(network, q, k, v)), exact(q, k, v) / FINE.scale
    assert "int16, rounded from float" in only_kernel(built) and 20 < expected.max() < 127
    norms = np.linalg.norm(q, axis=-1).max() * np.linalg.norm(k, axis=-1).max()
    bound = (2 * norms * 64**0.5 / 32767 + 2**-8 + 2**-16) * v.max() / FINE.scale
    error = np.abs(execute(built, q, k, v) - expected)
    assert error.max() <= 0.5 + bound and error.mean() < 0.27


@each_isa
def test_16_bit_products_pass_on_nan_and_take_zeros(isa):
    q, k, v = operands(20, 40, 8, 8)
    q[0, 3, 1], v[1, 5, 2], q[1, 7], k[0, 9], v[0, :, 4] = np.nan, np.nan, 0, 0, 0

    def network(q, k, v):
        result = attend(q, k, v)
        return qnn.Quantize(Quantization.of(0.01, 0, "int8"))(
            op.where(op.isnan(result), relax.const(9.0), result)
        )

    expected = np.nan_to_num(exact(q, k, v), nan=9) / 0.01
    assert np.abs(run(isa, module(network, q, k, v), q, k, v) - expected.clip(-128, 127)).max() < 0.6


def causal(emit, length):
    rows, columns = emit(op.reshape(counting(length, "int64"), (length, 1))), counting(length, "int64")
    return emit(op.where(op.greater_equal(rows, columns), relax.const(0.0), qnn.constant(LEAST)))


@each_isa
@pytest.mark.parametrize("is_rounded", [False, True])
def test_open_lengths_need_no_square_of_memory(isa, is_rounded):
    length, output = sizes.axis("length"), Quantization.of(0.03, 0, "int8")

    def network(emit, q, k, v):
        mask = causal(emit, length)
        result = attend(q, k, v, mask) + attend(k, q, v, mask) * relax.const(0.0)
        return qnn.Quantize(output)(result) if is_rounded else result

    def expected(_mod, values, inputs):
        result = exact(*inputs, np.triu(np.full((values["length"],) * 2, LEAST), 1)).astype("float32")
        return qnn.Quantize(output).reference(result) if is_rounded else result

    mod = open_module(network, *[((2, length, 5), "float32")] * 3)
    built = check_sizes(isa, mod, [1, 7, 64, 301], expected, atol=1 if is_rounded else 1e-5, ours=False)
    assert sum("skipping masked keys" in launch.kernel for launch in built.lowered.launches) == 2
    assert all(
        sum(map(sizes.is_open, each.shape)) <= 1 for call in built.memory.calls for each in call.outputs
    )


def test_a_fixed_causal_mask_is_stored_by_diagonals():
    inputs, mask = operands(300, 300, 4, 4), np.triu(np.full((300, 300), -np.inf, "float32"), 1)
    built = build_for("avx2", module(lambda *given: attend(*given, qnn.constant(mask)), *inputs))
    assert max(each.shape[0] for each in built.memory.calls[0].inputs) < 4000
    np.testing.assert_allclose(execute(built, *inputs), exact(*inputs, mask), atol=3e-6)


def test_a_softmax_that_is_spelled_out_is_fused_too():
    def network(q, k, v):
        scores = op.matmul(q, op.permute_dims(k, [0, 2, 1]))
        powers = op.exp(scores - op.max(scores, [-1], keepdims=True))
        return op.matmul(powers / op.sum(powers, [-1], keepdims=True), v)

    planned = pipeline.plan(pipeline.to_qnn(module(network, *operands(9, 9, 4, 4))), backend_of("avx2"))
    assert [step.pattern.name for step in planned.steps] == ["ATTENTION"]


@each_isa
@pytest.mark.parametrize(("sharers", "depth", "width"), [(3, 64, 64), (1, 20, 37), (12, 8, 8)])
def test_a_few_queries_read_a_cache_where_it_lies(isa, sharers, depth, width):
    queries, keys = sizes.axis("queries"), sizes.axis("keys")

    def network(emit, q, k, v, mask):
        def by_head(cache, size):
            groups = op.reshape(op.permute_dims(cache, [1, 0, 2]), (2, 1, keys, size))
            return emit(
                op.reshape(op.broadcast_to(groups, (2, sharers, keys, size)), (2 * sharers, keys, size))
            )

        closed = op.where(op.greater(mask, relax.const(1.0)), relax.const(LEAST), relax.const(0.0))
        return attend(q, by_head(k, depth), by_head(v, width), closed)

    def expected(_mod, _values, inputs):
        q, k, v, mask = inputs
        caches = (np.repeat(cache.swapaxes(0, 1), sharers, 0) for cache in (k, v))
        return exact(q, *caches, np.where(mask > 1, LEAST, np.float32(0))).astype("float32")

    shapes = (2 * sharers, queries, depth), (keys, 2, depth), (keys, 2, width), (queries, keys)
    mod = open_module(network, *((shape, "float32") for shape in shapes))
    cases = [(1, 1), (7, 1), (9, 2), (65, 4), (130, 5), (1100, 1)]
    assert "direct if few" in check_sizes(isa, mod, cases, expected, atol=5e-5).lowered.launches[-1].kernel
