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
# A remainder by infinity; a dtype that TVM cannot sort; a divisor in which we follow ONNX Runtime.
KNOWN_TO_DIFFER = "mod_float_edge_cases|top_k_uint64|large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return [each for each in node_cases.collect_testcases() if len(each.model.graph.node) == 1]


def cases_of(op_type):
    return [each for each in all_cases() if each.model.graph.node[0].op_type == op_type]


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
        if width := re.search("e4m3|e5m2|float4|int4|int2|blocked", case.name):
            with pytest.raises(bridge.UnsupportedModelError, match=width[0]):
                bridge.from_onnx_quantized(model)
            continue
        for found, wanted in zip(ours(bridge.from_onnx_quantized(model), feed), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, case.name, strict=True)


OTHER_OPS = {each for each in (*CONVERTERS, *FROM_TVM) if "." not in each} - set(QUANTIZED_OPS)
# Each case of these has a shape for its input, or asks for the statistics too.
ALL_REFUSED = {"ConstantOfShape", "Range", "LayerNormalization"}
EXPANDED = {"Attention", "GroupNormalization", "RMSNormalization", "RotaryEmbedding"}


@pytest.mark.slow
@pytest.mark.parametrize("op_type", sorted(OTHER_OPS - ALL_REFUSED | EXPANDED))
def test_every_other_op_passes_or_is_refused(op_type):
    passed = 0
    for case in cases_of(op_type):
        has_sequences = any(isinstance(x, list) or x is None for x in case.data_sets[0][0])
        if has_sequences or re.search(KNOWN_TO_DIFFER, case.name):
            continue
        model, feed, expected = prepared(case, lambda index, _: index == 0)
        model.opset_import[0].version = max(model.opset_import[0].version, 10)
        try:
            results = ours(imported(model), feed)
        except bridge.BridgeError:
            continue
        for found, wanted in zip(results, expected, strict=True):
            tolerance = max(case.rtol, 1e-3)
            np.testing.assert_allclose(found, wanted, tolerance, 1e-5, err_msg=case.name, strict=True)
        passed += 1
    assert passed
