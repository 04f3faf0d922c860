"""The onnx package's own node test cases."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import bridge
from bridge.frontend.onnx.converters import CONVERTERS, FROM_TVM
from tests.onnx_source.graphs import imported, ours

QUANTIZED_OPS = [
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QLinearConv",
    "QLinearMatMul",
    "ConvInteger",
    "MatMulInteger",
]
# ONNX Runtime and PyTorch differ from this one, and we follow them: see docs/onnx.md.
KNOWN_TO_DIFFER = "large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def cases_by_name():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in node_cases.collect_testcases()}


def cases_of(op_type):
    return [
        case for case in cases_by_name().values() if [n.op_type for n in case.model.graph.node] == [op_type]
    ]


def prepared(case, is_fed):
    """The case's model, with the inputs that are not fed bound as constants."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in part]
        for part in case.data_sets[0]
    )
    feed = {}
    for index, (declared, value) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if is_fed(index, declared.name):
            feed[declared.name] = value
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
    return model, feed, outputs


@pytest.mark.parametrize("op_type", QUANTIZED_OPS)
@pytest.mark.parametrize("fed", ["data", "operands"])
def test_quantized_ops_pass_or_are_refused_by_name(op_type, fed):
    def is_fed(index, name):
        return index == 0 or (fed == "operands" and name in ("w", "b", "B"))

    assert cases_of(op_type)
    for case in cases_of(op_type):
        model, feed, expected = prepared(case, is_fed)
        if fed == "operands" and len(feed) == 1:
            continue
        if width := re.search("e4m3|e5m2|float4|int4|int2", case.name):
            with pytest.raises(bridge.UnsupportedModelError, match=width[0]):
                bridge.from_onnx_quantized(model)
            continue
        for found, wanted in zip(ours(bridge.from_onnx_quantized(model), feed), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, case.name, strict=True)


OTHER_OPS = {op_type for op_type in (*CONVERTERS, *FROM_TVM) if "." not in op_type} - set(QUANTIZED_OPS)
# Each case of these has a shape for its input, or asks for the statistics too.
ALL_REFUSED = {"ConstantOfShape", "Range", "LayerNormalization"}
EXPANDED = {"Attention", "GroupNormalization", "RMSNormalization", "RotaryEmbedding"}
SHARES = 40


def is_tensors_only(case):
    declared = (*case.model.graph.input, *case.model.graph.output)
    return all(value_info.type.HasField("tensor_type") for value_info in declared)


def passes(case, is_fed):
    """False if the case is refused with one of our errors."""
    model, feed, expected = prepared(case, is_fed) if is_tensors_only(case) else (case.model, None, None)
    for opset in model.opset_import:
        opset.version = opset.version if opset.domain else max(opset.version, 10)
    try:
        mod = imported(model)
        compiled = bridge.compile(mod)
    except bridge.BridgeError as error:
        assert not re.search(r"Check failed|ir\.Op|tvm::|R\.Tensor|is a bug|int\(\) arg", str(error)), (
            case.name,
            error,
        )
        return False
    for found, wanted in zip(compiled.run_flat(list(feed.values())), expected, strict=True):
        if re.search(KNOWN_TO_DIFFER, case.name):
            continue
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(
                found, wanted, max(case.rtol, 1e-3), 1e-5, err_msg=case.name, strict=True
            )
        else:
            np.testing.assert_array_equal(found, wanted, case.name, strict=True)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_every_case_passes_or_is_refused(share):
    for case in list(cases_by_name().values())[share::SHARES]:
        passes(case, lambda *_: True)
        if len(case.model.graph.input) > 1:
            passes(case, lambda index, _: index == 0)


@pytest.mark.slow
@pytest.mark.parametrize("op_type", sorted(OTHER_OPS - ALL_REFUSED | EXPANDED))
def test_every_converter_passes_a_case(op_type):
    assert any(passes(case, lambda index, _: index == 0) for case in cases_of(op_type))
