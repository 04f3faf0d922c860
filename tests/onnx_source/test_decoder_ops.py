"""The ops that ONNX Runtime's tools write into decoders, with their caches as plain inputs and outputs."""

import numpy as np
import pytest

import bridge
from tests.onnx_source.graphs import MICROSOFT, Fed, assert_agrees, imported, one_op, ours

HEADS, GROUPS, WIDTH = 4, 2, 32
CACHES = ("y", "present_key", "present_value")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def tables(pairs, rows=24):
    angles = np.outer(np.arange(rows), 0.7 ** np.arange(pairs))
    return np.cos(angles).astype("float32"), np.sin(angles).astype("float32")


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_layer_norm(axis):
    x = normal(2, 3, 24)
    assert_agrees(*one_op("SimplifiedLayerNormalization", Fed(x), x[0] if axis > 0 else x[0, 0], axis=axis))


@pytest.mark.parametrize("bias", [None, normal(24)])
def test_skip_simplified_layer_norm(bias):
    operands = Fed(normal(2, 3, 24)), Fed(normal(1, 3, 24)), normal(1, 24)[0], bias
    op = f"{MICROSOFT}.SkipSimplifiedLayerNormalization"
    assert_agrees(*one_op(op, *operands, outputs=("y", "", "", "sum"), epsilon=0.01))


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attrs"),
    [
        ((2, 3, 64), [[5, 0, 7], [1, 2, 3]], 8, {}),
        ((2, 3, 64), [4], 8, {"interleaved": 1}),
        ((2, 4, 3, 16), [[5, 0, 7], [1, 2, 3]], 8, {"interleaved": 1}),
        ((2, 3, 64), [2], 4, {"num_heads": 4, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, positions, pairs, attrs):
    op = f"{MICROSOFT}.RotaryEmbedding"
    assert_agrees(*one_op(op, Fed(normal(*shape)), Fed(positions), *tables(pairs), **attrs))


def grouped(tokens, old, lengths, *more, packed=False, total=None, **attrs):
    batch = len(lengths)
    parts = [
        normal(batch, tokens + n, heads * WIDTH)[:, n:] for n, heads in enumerate((HEADS, GROUPS, GROUPS))
    ]
    parts = [Fed(np.concatenate(parts, 2)), None, None] if packed else list(map(Fed, parts))
    past = list(map(Fed, normal(2, batch, GROUPS, old, WIDTH))) if old else [None, None]
    lengths = Fed(np.array(lengths, "int32") - 1), np.int32(old + tokens) if total is None else total
    op = f"{MICROSOFT}.GroupQueryAttention"
    return one_op(
        op, *parts, *past, *lengths, *more, outputs=CACHES, num_heads=HEADS, kv_num_heads=GROUPS, **attrs
    )


GROUPED = {
    "padded prompt": lambda: grouped(5, 0, [5, 3], *tables(16), do_rotary=1),
    "step after padding": lambda: grouped(1, 5, [6, 4], *tables(8), do_rotary=1, rotary_interleaved=1),
    "later prompt": lambda: grouped(3, 4, [7], packed=True, scale=0.3, softcap=2.0, total=Fed(np.int32(7))),
    "window": lambda: grouped(6, 0, [6], local_window_size=3, smooth_softmax=1),
    "cache of fixed length": lambda: grouped(1, 9, [5, 3], total=np.int32(5), local_window_size=4),
    "positions of a prompt": lambda: grouped(2, 0, [2, 2], *tables(16), Fed([[3, 9], [1, 2]]), do_rotary=1),
    "positions, bias and sinks": lambda: grouped(
        1, 4, [5, 3], *tables(16), Fed([[9], [2]]), Fed(normal(2, 1, 1, 5)), normal(HEADS), do_rotary=1
    ),
}


@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(case):
    assert_agrees(*GROUPED[case]())


@pytest.mark.parametrize(("lengths", "total"), [([6], 5), ([0], 5), ([5], 4)])
def test_lengths_that_do_not_fit_the_cache_fail_the_call(lengths, total):
    model, feed = grouped(1, 4, lengths, total=Fed(np.int32(total)))
    with pytest.raises(bridge.InputError, match="out of range"):
        ours(imported(model), feed)


@pytest.mark.parametrize("tokens", [1, 3])
def test_multi_head_attention_with_a_past(tokens):
    parts = [Fed(part) for part in normal(3, 2, tokens, 32)]
    mask = Fed((np.arange(4 + tokens) >= np.array([[0], [2]])).astype("int32"))
    operands = *parts, normal(96), mask, None, *map(Fed, normal(2, 2, HEADS, 4, 8))
    op = f"{MICROSOFT}.MultiHeadAttention"
    assert_agrees(*one_op(op, *operands, outputs=CACHES, num_heads=HEADS, unidirectional=1))


def test_multi_head_attention_to_cached_keys():
    operands = Fed(normal(2, 1, 32)), *map(Fed, normal(2, 2, HEADS, 5, 8)), normal(96)
    assert_agrees(*one_op(f"{MICROSOFT}.MultiHeadAttention", *operands, num_heads=HEADS))


def test_attention_with_a_past():
    operands = Fed(normal(2, 3, 32)), normal(32, 96) / 6, normal(96), None, Fed(normal(2, 2, HEADS, 4, 8))
    op = f"{MICROSOFT}.Attention"
    assert_agrees(*one_op(op, *operands, outputs=("y", "present"), num_heads=HEADS, unidirectional=1))
