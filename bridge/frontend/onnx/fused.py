"""The fused ops that ONNX Runtime's transformer optimizer writes before a model is quantized."""

import numpy as np
from tvm import relax

from bridge.frontend.onnx.integer import matmul_totals, scaled
from bridge.frontend.onnx.site import MICROSOFT, Site, Value, converts, require, type_of

op = relax.op


@converts(f"{MICROSOFT}.QuickGelu")
def _quick_gelu(site: Site) -> Value:
    return site.tensor(0) * op.sigmoid(site.tensor(0) * site.scalar(site.attrs.get("alpha", 1.702)))


@converts(f"{MICROSOFT}.FusedMatMul")
def _fused_matmul(site: Site) -> Value:
    def operand(index: int, flag: str) -> relax.Expr:
        rank = len(site.shape(index))
        flipped = site.attrs.get(flag) and rank > 1
        return (
            op.permute_dims(site.tensor(index), [*range(rank - 2), -1, -2]) if flipped else site.tensor(index)
        )

    return op.matmul(operand(0, "transA"), operand(1, "transB")) * site.scalar(site.attrs.get("alpha", 1.0))


def _normalized(site: Site, data: relax.Expr, gamma: Value, beta: Value) -> Value:
    site.attrs.setdefault("epsilon", 1e-12)
    return site.as_op("LayerNormalization", data, gamma, beta)


@converts(f"{MICROSOFT}.SkipLayerNormalization")
def _skip_layer_norm(site: Site) -> Value:
    require(not any(site.outputs[1:3]), "its mean and deviation outputs are not supported")
    data = site.tensor(0) if site[4] is None else site.tensor(0) + site.tensor(4)
    total = site.emit(data + site.tensor(1))
    return [_normalized(site, total, site[2], site[3]), None, None, total]


@converts(f"{MICROSOFT}.EmbedLayerNormalization")
def _embed_layer_norm(site: Site) -> Value:
    batch, tokens = site.shape(0)
    positions = np.arange(tokens) if site[8] is None else site[8]
    total = site.as_op("Gather", site[2], site[0]) + site.as_op("Gather", site[3], positions)
    total = site.emit(total if site[1] is None else total + site.as_op("Gather", site[4], site[1]))
    site.attrs.get("mask_index_type")  # The second output is the same whatever this says.
    lengths = np.zeros(batch, "int32") if site[7] is None else op.sum(site.tensor(7), 1)
    return [_normalized(site, total, site[5], site[6]), lengths, total]


def _attend(site: Site, projected: relax.Expr, mask_at: int) -> Value:
    """Self-attention, from the queries, keys and values that lie side by side in `projected`."""
    batch, tokens, width = type_of(projected).shape
    heads, width = site.attrs["num_heads"], width // 3
    require(set(site.attrs.get("qkv_hidden_sizes", [width])) == {width}, "its three widths must be equal")
    split = (batch, tokens, heads, width // heads)
    queries, keys, values = (
        op.reshape(op.strided_slice(projected, [2], [i * width], [(i + 1) * width]), split) for i in range(3)
    )
    scores = op.matmul(op.permute_dims(queries, [0, 2, 1, 3]), op.permute_dims(keys, [0, 2, 3, 1]))
    scores = scores * site.emit(np.array(site.attrs.get("scale") or (width // heads) ** -0.5, "float32"))
    penalty = np.array(site.attrs.get("mask_filter_value", -10000.0), "float32")
    if site[mask_at] is not None:
        hidden = _hidden_tokens(site, mask_at, batch, tokens)
        scores = scores + op.astype(hidden, "float32") * site.emit(penalty)
    if site.attrs.get("unidirectional"):
        scores = scores + site.emit(np.triu(np.full((tokens, tokens), np.finfo("float32").min), 1))
    mixed = op.matmul(op.nn.softmax(scores, -1), op.permute_dims(values, [0, 2, 1, 3]))
    return op.reshape(op.permute_dims(mixed, [0, 2, 1, 3]), (batch, tokens, width))


def _hidden_tokens(site: Site, index: int, batch: int, tokens: int) -> relax.Expr:
    mask, shape = site.tensor(index), site.shape(index)
    if shape == (batch,):  # It holds each sequence's length.
        return op.greater_equal(
            site.emit(np.arange(tokens, dtype="int32")), op.reshape(mask, (batch, 1, 1, 1))
        )
    require(shape in ((batch, tokens), (batch, tokens, tokens)), f"a mask of shape {shape} is not supported")
    return op.less_equal(op.reshape(mask, (batch, 1, -1, tokens)), site.scalar(0, like=index))


@converts(f"{MICROSOFT}.Attention")
def _attention(site: Site) -> Value:
    require(all(each is None for each in site.inputs[4:]), "past state and attention bias are not supported")
    projected = op.matmul(site.tensor(0), site.tensor(1))
    return _attend(site, site.emit(projected if site[2] is None else projected + site.tensor(2)), 3)


@converts(f"{MICROSOFT}.QAttention")
def _quantized_attention(site: Site) -> Value:
    require(site[8] is None, "past state is not supported")
    total = matmul_totals(site, site[0], site[1], site[6], site[7])
    return _attend(site, scaled(site, total, site[3], site[4], site[2]), 5)
