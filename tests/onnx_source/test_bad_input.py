"""Names, shapes, files and refusals."""

import numpy as np
import onnx
import pytest

import bridge
from tests.onnx_source.graphs import MICROSOFT, Fed, imported, model_of, node, one_op, ours, theirs

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)
WEIGHTS = {"w": np.arange(-6, 6, dtype="int8").reshape(3, 4), "scale": np.float32(0.5)}
EXPECTED = X @ WEIGHTS["w"] / 2


def linear(name="x", extra=(), outputs=("y",), constants=WEIGHTS, **options):
    nodes = [
        node("DequantizeLinear", ["w", "scale"], ["real"], name="weights"),
        node("MatMul", [name, "real"], ["y"], name="/fc 1/MatMul"),
    ]
    return model_of([*nodes, *extra], {name: X}, constants, outputs, **options)


@pytest.mark.parametrize("name", ["input.1", "0", "serving:0", "café au-lait"])
def test_names_are_kept_exactly(name):
    mod = bridge.from_onnx_quantized(linear(name))
    np.testing.assert_allclose(ours(mod, {name: X})[0], EXPECTED, atol=1e-3)


def test_an_open_dimension_is_named_and_can_be_fixed():
    model = linear(shapes={"x": ["batch", 3]})
    assert bridge.compile(bridge.from_onnx_quantized(model)).outputs[0].extents == ["batch", 4]
    assert bridge.compile(bridge.from_onnx_quantized(model, {"x": [7, 3]})).outputs[0].shape == (7, 4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": [2, 3]}, "no input 'z'; its inputs are 'x'"),
        ({"x": [2, 4]}, r"\['batch', 3\] in the model, not \[2, 4\]"),
        ({"x": [3]}, "in the model"),
        ({"x": [-2, 3]}, "positive whole numbers"),
        ({"x": "2,3"}, "positive whole numbers"),
        ([2, 3], "must be a dict"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(bridge.InputError, match=message):
        bridge.from_onnx_quantized(linear(shapes={"x": ["batch", 3]}), shapes)


def test_external_data(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(linear(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    np.testing.assert_allclose(ours(bridge.from_onnx_quantized(path), {"x": X})[0], EXPECTED, atol=1e-3)
    with pytest.raises(bridge.UnsupportedModelError, match="pass the path"):
        bridge.from_onnx_quantized(onnx.load(path, load_external_data=False))
    for damage in (lambda: data.write_bytes(data.read_bytes()[:5]), data.unlink):
        damage()
        with pytest.raises(bridge.UnsupportedModelError, match=r"external data|damaged"):
            bridge.from_onnx_quantized(path)


def test_every_truncation_is_refused(tmp_path):
    model = linear()
    del model.opset_import[1]
    whole, path = model.SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(bridge.UnsupportedModelError, match="export or copy it again"):
            bridge.from_onnx_quantized(path)


def test_what_is_not_a_model(tmp_path):
    with pytest.raises(bridge.InputError, match="No such file"):
        bridge.from_onnx_quantized(tmp_path / "absent.onnx")
    with pytest.raises(bridge.InputError, match="not dict"):
        bridge.from_onnx_quantized({})
    with pytest.raises(bridge.UnsupportedModelError, match=r"nothing .* is quantized"):
        bridge.from_onnx_quantized(one_op("Relu", Fed(X))[0])


def test_all_refusals_come_at_once_and_quietly(capfd):
    extra = [
        node("NonZero", ["y"], ["a"], name="first"),
        node("Mystery", ["a"], ["b"], name="second", domain="org.example"),
        node("IsInf", ["y"], ["c"], name="third", detect_negative=0),
        node("MatMulBnb4", ["y"], ["d"], name="fourth", domain=MICROSOFT),
        node("Det", ["y"], ["unused"], name="dead"),
    ]
    with pytest.raises(bridge.UnsupportedModelError) as caught:
        bridge.from_onnx_quantized(linear(extra=extra, outputs="bcd"))
    assert [line.split()[:3] for line in str(caught.value).splitlines()] == [
        ["4", "operations", "cannot"],
        ["first", "NonZero", "no"],
        ["second", "org.example.Mystery", "no"],
        ["third", "IsInf", "its"],
        ["fourth", "com.microsoft.MatMulBnb4", "no"],
    ]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_a_bad_scale_names_its_layer(scale):
    with pytest.raises(bridge.UnsupportedModelError, match=r"weights +DequantizeLinear +a scale is"):
        bridge.from_onnx_quantized(linear(constants=WEIGHTS | {"scale": np.float32(scale)}))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_op("Reshape", Fed(X), Fed([3, 2])), "an input's values decide its shape"),
        (one_op("Gather", Fed(X), np.array(2)), "out of range"),
        (one_op("Cast", Fed(X), to=onnx.TensorProto.FLOAT8E5M2), "float8_e5m2"),
        (one_op("LayerNormalization", Fed(X), X[0], outputs=("y", "mean")), "only its first"),
        (one_op("MatMul", Fed(X), X), "cannot take these operands"),
    ],
)
def test_what_would_be_wrong_is_refused(case, message):
    with pytest.raises(bridge.UnsupportedModelError, match=f"layer .*{message}"):
        imported(case[0])


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_an_index_out_of_range_is_an_error(op_type):
    model, feed = one_op(op_type, X, Fed([[1, -2], [0, 1]]))
    compiled = bridge.compile(imported(model))
    np.testing.assert_array_equal(compiled(**feed), theirs(model, feed)[0])
    with pytest.raises(bridge.InputError, match="out of range"):
        compiled(np.array([[2, 0], [0, 0]]))
