"""Attributes that TVM's converters misread, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx_source.graphs import MICROSOFT, Fed, assert_agrees, model_of, node, one_op, ops_of

rng = np.random.default_rng(0)


def real(*shape):
    return rng.standard_normal(shape).astype("float32")


def floats(*values):
    return np.array(values, "float32")


IMAGE, FILTERS, TOKENS = Fed(real(1, 2, 7, 6)), real(2, 2, 3, 2), Fed(real(2, 5, 8))
POOL = {"kernel_shape": [3, 2], "strides": [2, 3]}
CASES = {
    "conv same lower": one_op("Conv", IMAGE, FILTERS, real(2), auto_pad="SAME_LOWER", strides=[2, 3]),
    "conv uneven pads": one_op("Conv", IMAGE, FILTERS, pads=[0, 1, 2, 3], dilations=[2, 1]),
    "conv1d valid": one_op("Conv", Fed(real(1, 2, 9)), real(4, 1, 3), auto_pad="VALID", group=2),
    "transposed output_shape": one_op("ConvTranspose", IMAGE, FILTERS, strides=[2, 2], output_shape=[14, 11]),
    "transposed same": one_op("ConvTranspose", IMAGE, FILTERS, strides=[2, 3], auto_pad="SAME_UPPER"),
    "transposed groups": one_op(
        "ConvTranspose",
        IMAGE,
        FILTERS,
        real(4),
        strides=[2, 2],
        group=2,
        pads=[1, 0, 0, 1],
        output_padding=[1, 0],
    ),
    "max same lower": one_op("MaxPool", IMAGE, auto_pad="SAME_LOWER", kernel_shape=[2, 3], strides=[2, 2]),
    "max ceil": one_op("MaxPool", IMAGE, ceil_mode=1, pads=[1, 1, 0, 1], **POOL),
    "average ceil": one_op("AveragePool", IMAGE, ceil_mode=1, pads=[1, 1, 0, 1], **POOL),
    "average ceil with padding": one_op(
        "AveragePool", IMAGE, ceil_mode=1, count_include_pad=1, pads=[1, 1, 0, 1], **POOL
    ),
    "average dilated": one_op("AveragePool", IMAGE, dilations=[2, 2], pads=[1, 1, 1, 1], **POOL),
    "average dilated ceil": one_op(
        "AveragePool", IMAGE, dilations=[2, 2], ceil_mode=1, count_include_pad=1, **POOL
    ),
    "nearest twice": one_op("Resize", IMAGE, None, floats(1, 1, 2, 3)),
    "nearest uneven": one_op("Resize", IMAGE, None, floats(1, 1, 1.5, 0.6)),
    "linear uneven": one_op("Resize", IMAGE, None, floats(1, 1, 1.5, 0.6), mode="linear"),
    "linear corners": one_op(
        "Resize",
        IMAGE,
        None,
        None,
        np.array([9, 11]),
        axes=[3, 2],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    "resize of opset 10": one_op("Resize", IMAGE, floats(1, 1, 1.5, 2), opset=10),
    "resize with empty scales": one_op(
        "Resize", IMAGE, floats(), floats(), np.array([1, 2, 14, 12]), opset=11
    ),
    "clip of opset 10": one_op("Clip", IMAGE, min=-0.5, max=0.25, opset=10),
    "clip above only": one_op("Clip", IMAGE, None, np.float32(0.5)),
    "pad and crop": one_op("Pad", IMAGE, np.array([0, 1, -1, 2, 0, 0, 2, -3]), np.float32(1.5)),
    "pad reflect": one_op("Pad", IMAGE, np.array([2, 1, 0, 3]), None, np.array([-2, 3]), mode="reflect"),
    "pad of opset 10": one_op("Pad", IMAGE, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="edge", opset=10),
    "softmax of opset 11": one_op("Softmax", IMAGE, axis=2, opset=11),
    "layer norm over two axes": one_op("LayerNormalization", TOKENS, real(8), axis=1),
    "gemm": one_op("Gemm", Fed(real(4, 3)), real(5, 4), real(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    "gather from the end": one_op("Gather", real(6, 4), Fed([[-1, 0], [-6, 5]])),
    "slice backwards": one_op("Slice", IMAGE, *np.array([[-1, 9], [-(2**63) + 1, 1], [2, 3], [-2, -1]])),
    "split unevenly": one_op("Split", TOKENS, axis=2, num_outputs=3, outputs=("a", "b", "c")),
    "integer division": one_op("Div", Fed(np.arange(-7, 8)), np.array(2)),
    "batch norm": one_op("BatchNormalization", IMAGE, real(2), real(2), real(2), floats(0.5, 2), epsilon=0.1),
    "expanded by its definition": one_op("Celu", IMAGE, alpha=0.7),
    "quick gelu": one_op(f"{MICROSOFT}.QuickGelu", TOKENS),
    "bias gelu": one_op(f"{MICROSOFT}.BiasGelu", TOKENS, real(8)),
    "fast gelu": one_op(f"{MICROSOFT}.FastGelu", TOKENS, real(8)),
    "fused matmul": one_op(f"{MICROSOFT}.FusedMatMul", TOKENS, real(2, 3, 8), transB=1, alpha=0.3),
    "skip layer norm": one_op(
        f"{MICROSOFT}.SkipLayerNormalization",
        TOKENS,
        Fed(real(2, 5, 8)),
        real(8),
        real(8),
        outputs=("y", "", "", "sum"),
    ),
    "embed layer norm": one_op(
        f"{MICROSOFT}.EmbedLayerNormalization",
        Fed(np.int32([[3, 0, 8]])),
        Fed(np.int32([[0, 1, 1]])),
        real(9, 8),
        real(4, 8),
        real(2, 8),
        real(8),
        real(8),
        Fed(np.int32([[1, 1, 0]])),
        outputs=("y", "lengths"),
    ),
    "attention by lengths": one_op(
        f"{MICROSOFT}.Attention", TOKENS, real(8, 24) / 3, real(24), Fed(np.int32([3, 5])), num_heads=2
    ),
    "causal attention": one_op(
        f"{MICROSOFT}.Attention",
        TOKENS,
        real(8, 24) / 3,
        real(24),
        Fed(np.int32([[1, 1, 0, 1, 0]] * 2)),
        num_heads=4,
        unidirectional=1,
        scale=0.2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    assert_agrees(*CASES[name])


def test_shape_arithmetic_and_branches_on_it_are_folded():
    def branch(op_type):
        return model_of([node(op_type, ["flat"], [op_type])], {}, outputs=[op_type]).graph

    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "zero"], ["batch"]),
        node("Concat", ["batch", "rest"], ["wanted"], axis=0),
        node("Reshape", ["x", "wanted"], ["flat"]),
        node("Greater", ["batch", "zero"], ["any"]),
        node("If", ["any"], ["y"], then_branch=branch("Sin"), else_branch=branch("Cos")),
    ]
    feed = {"x": real(2, 3, 4)}
    mod = assert_agrees(model_of(nodes[::-1], feed, {"zero": [0], "rest": [-1]}), feed)
    assert sorted(ops_of(mod)) == ["reshape", "sin"]


@pytest.mark.parametrize(
    ("axis", "exponent", "is_layer_norm"), [(-1, 2, True), (1, 2, False), (-1, 4, False)]
)
def test_a_layer_norm_that_is_spelled_out_becomes_one_op(axis, exponent, is_layer_norm):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[axis]),
        node("Sub", ["x", "mean"], ["centered"]),
        node("Pow", ["centered", "exponent"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[axis]),
        node("Add", ["variance", "epsilon"], ["padded"]),
        node("Sqrt", ["padded"], ["deviation"]),
        node("Div", ["centered", "deviation"], ["normalized"]),
        node("Mul", ["normalized", "gamma"], ["scaled"]),
        node("Add", ["scaled", "beta"], ["y"]),
    ]
    constants = {
        "exponent": np.float32(exponent),
        "epsilon": np.float32(0.1),
        "gamma": real(8),
        "beta": real(8),
    }
    feed = {"x": TOKENS.value}
    mod = assert_agrees(model_of(nodes, feed, constants, opset=11), feed)
    assert (ops_of(mod) == ["nn.layer_norm"]) == is_layer_norm
