"""Attention is one kernel, whose scores never reach memory."""

import numpy as np
import pytest
from tvm import relax

from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.quantization import Quantization
from tests.cuda.harness import artifact, check_sizes, each_arch, kernels_of, run
from tests.harness import module, random_codes
from tests.kernels.open_harness import open_module
from tests.kernels.test_attention import LEAST, attend, causal, exact, masks, operands

op = relax.op


def fused(card, function, inputs, words, arch=80):
    packed = artifact(module(function, *inputs), arch)
    (kernel,) = kernels_of(packed)
    assert kernel.startswith("attention") and words in kernel, kernel
    return card.run(packed, inputs).outputs[0]


@pytest.mark.parametrize(
    ("arch", "shape", "words"),
    [(80, (1, 300, 16, 9), "direct"), (75, (70, 131, 7, 40), "one pass"), (80, (14, 3, 33, 70), "one pass")],
)
def test_floats(card, arch, shape, words):
    inputs = operands(*shape)
    np.testing.assert_allclose(fused(card, attend, inputs, words, arch), exact(*inputs), atol=3e-6)


def test_closed_keys_are_skipped_unless_a_query_has_no_other(card):
    (q, k, v), mask = operands(75, 201, 8, 8, heads=4), masks(75, 201)
    expected = exact(q, k, v, mask)
    v[0, 128:] = v[2, 128:] = np.nan  # Any product with these would show.
    np.testing.assert_allclose(fused(card, attend, [q, k, v, mask], "skipping"), expected, atol=3e-6)


@pytest.mark.parametrize(
    ("arch", "queries", "keys", "zeros", "words"),
    [
        (80, 45, 150, (9, 0), "by mma, in two passes, skipping"),
        (80, 70, 100, (131, 100), "by mma, in one pass"),
        (75, 45, 70, (131, 100), "by dp4a, in two passes"),
        (80, 2, 150, (131, 100), "direct"),
    ],
)
def test_integer_products_keep_the_codes_of_separate_kernels(card, arch, queries, keys, zeros, words):
    """But for the few weights that the order of a softmax's sum moves by a step."""
    rng, mask = np.random.default_rng(0), masks(queries, keys)[:3]
    q, k, v = (random_codes(rng, (3, rows, 22), "uint8") for rows in (queries, keys, keys))
    real, codes = Quantization.of(4e-5, 0, "int32"), Quantization.of(1 / 255, zeros[1])

    def weights(q, k, mask):
        sums = qnn.BatchMatmul(zeros[0], 3)(q, op.permute_dims(k, [0, 2, 1]))
        return qnn.Quantize(codes)(op.nn.softmax(op.add(qnn.Dequantize(real)(sums), mask)))

    mix = qnn.BatchMatmul(zeros[1], 7)
    expected = mix.reference(run(card, weights, q, k, mask, arch=arch)[0], v)
    found = fused(card, lambda q, k, v, mask: mix(weights(q, k, mask), v), [q, k, v, mask], words, arch)
    assert len(np.unique(expected)) > 100 and (found != expected).any(2).mean() < 0.01
    assert np.abs(found - expected).max() <= 255


def test_nan_is_passed_on(card):
    q, k, v = operands(20, 40, 8, 8)
    q[0, 3, 1], v[1, 5, 2] = np.nan, np.nan

    def network(q, k, v):
        return op.where(op.isnan(result := attend(q, k, v)), relax.const(9.0), result) * relax.const(0.5)

    expected = np.nan_to_num(exact(q, k, v), nan=9) / 2
    np.testing.assert_allclose(fused(card, network, [q, k, v], "one pass"), expected, atol=3e-6)


@each_arch
def test_an_open_length_with_a_causal_mask(card, arch):
    length = sizes.axis("length")

    def expected(_mod, values, inputs):
        return exact(*inputs, np.triu(np.full((values["length"],) * 2, LEAST), 1)).astype("float32")

    mod = open_module(lambda emit, *x: attend(*x, causal(emit, length)), *[((2, length, 5), "float32")] * 3)
    assert "skipping" in check_sizes(card, mod, [1, 7, 64, 131], expected, atol=1e-5, arch=arch)[-1]


def test_a_few_queries_read_a_cache_where_it_lies(card):
    queries, keys = sizes.axis("queries"), sizes.axis("keys")

    def network(emit, q, k, v):
        def by_head(cache):
            groups = op.reshape(op.permute_dims(cache, [1, 0, 2]), (2, 1, keys, 16))
            return emit(op.reshape(op.broadcast_to(groups, (2, 3, keys, 16)), (6, keys, 16)))

        return attend(q, by_head(k), by_head(v))

    def expected(_mod, _values, inputs):
        caches = (np.repeat(cache.swapaxes(0, 1), 3, 0) for cache in inputs[1:])
        return exact(inputs[0], *caches).astype("float32")

    mod = open_module(network, ((6, queries, 16), "float32"), *[((keys, 2, 16), "float32")] * 2)
    (kernel,) = check_sizes(card, mod, [(1, 1), (9, 2), (65, 4), (130, 5), (600, 1)], expected, atol=5e-5)
    assert kernel.endswith("direct if few")
