"""Named axes stay open, through ONNX's shape arithmetic, and ONNX Runtime is the judge at each size."""

import numpy as np
import onnx
import pytest

import bridge
from tests.onnx_source.graphs import imported, model_of, node, theirs
from tests.onnx_source.test_float_ops import CASES, real

SEQUENCE = {"x": ("batch", "tokens", 4)}


def assert_agree(compiled, model, feed):
    found = compiled.run_flat([feed[spec.name] for spec in compiled.inputs])
    for ours, expected in zip(found, theirs(model, feed), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_shape_arithmetic_stays_symbolic():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "one"], ["tokens"]),
        node("Slice", ["shape", "[0]", "[2]"], ["leading"]),
        node("Range", ["zero", "tokens", "one"], ["positions"]),
        node("Expand", ["positions", "leading"], ["a"]),
        node("ConstantOfShape", ["leading"], ["b"]),
        node("ReduceProd", ["leading"], ["rows"]),
        node("Concat", ["rows", "[2]", "[-1]"], ["wanted"], axis=0),
        node("Reshape", ["x", "wanted"], ["c"]),
        node("Unsqueeze", ["tokens", "[0]"], ["end"]),
        node("Slice", ["table", "[0]", "end"], ["rows of table"]),
        node("Add", ["x", "rows of table"], ["d"]),
        node("Cast", ["tokens"], ["count"], to=onnx.TensorProto.FLOAT),
        node("Div", ["x", "count"], ["e"]),
    ]
    constants = {"zero": 0, "one": 1, "[0]": [0], "[2]": [2], "[-1]": [-1], "table": real(40, 4)}
    model = model_of(nodes, {"x": real(1, 1, 4)}, constants, [*"abcde", "shape"], shapes=SEQUENCE)
    compiled = bridge.compile(imported(model))
    for sizes in [(1, 1), (3, 17), (2, 40)]:
        assert_agree(compiled, model, {"x": real(*sizes, 4)})
    with pytest.raises(bridge.InputError, match="'tokens' is 41"):
        compiled(real(1, 41, 4))


def quantized():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"]),
        node("MatMulInteger", ["codes", "weights", "zero"], ["y"]),
    ]
    weights = np.arange(-10, 10, dtype="int8").reshape(4, 5)
    return model_of(nodes, {"x": real(1, 1, 4)}, {"weights": weights}, shapes=SEQUENCE)


@pytest.mark.parametrize(
    ("given", "extents"),
    [(None, ["batch", "tokens", 4]), ({"x": [3, -1, 4]}, [3, "tokens", 4]), ({"x": [3, 7, 4]}, [3, 7, 4])],
)
def test_input_shapes_fixes_the_axes_that_it_gives(given, extents):
    compiled = bridge.compile(bridge.from_onnx_quantized(quantized(), given))
    assert compiled.inputs[0].extents == extents
    assert_agree(compiled, quantized(), {"x": real(3, 7, 4)})


IMAGE_CASES = [
    name for name, (_, feed) in CASES.items() if [x.shape for x in feed.values()] == [(1, 2, 7, 6)]
]
NEEDS_FIXED = (
    *("transposed output_shape", "nearest uneven", "linear uneven"),
    *("average ceil with padding", "average dilated", "average dilated ceil"),
)
NEEDS_EVEN = ("conv same lower", "max same lower")
"""With a stride, their padding depends on the size."""
QUICK = ("conv same lower", "max ceil", "nearest twice", "pad and crop")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in IMAGE_CASES]
)
def test_ops_on_an_open_image(name):
    model = onnx.ModelProto.FromString(CASES[name][0].SerializeToString())
    for at, axis in ((0, "batch"), (2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[at].dim_param = axis
    if name in NEEDS_FIXED:
        with pytest.raises(bridge.UnsupportedModelError, match=r"(?s)(?=.*layer)(?=.*(batch|height|width))"):
            imported(model)
        return
    compiled = bridge.compile(imported(model))
    assert_agree(compiled, model, {"in0": real(2, 2, 10, 18)})
    if name in NEEDS_EVEN:
        with pytest.raises(bridge.InputError, match="height is a multiple of 2"):
            compiled(real(1, 2, 7, 6))
        return
    for shape in [(1, 2, 7, 6), (3, 2, 33, 21)]:
        assert_agree(compiled, model, {"in0": real(*shape)})
