"""Run an ONNX graph as it is written in ONNX Runtime, with integer products that are exact on every CPU.

Without VNNI, its uint8 by int8 products saturate, and its uint8 by uint8 ones do not. Its own remedy,
"session.x64quantprecision", is a graph optimization, and so is off with the rest.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import TensorProto, helper, numpy_helper

from bridge.relay_ops.errors import InputError, UnsupportedModelError

_WEIGHTS = {
    "ConvInteger": [(1, 3)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}
"""For each integer product, the places of its weights and their zero points. Its data comes first."""


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise InputError("comparing an ONNX model needs ONNX Runtime: pip install onnxruntime") from None
    return onnxruntime


def runtime_name() -> str:
    return f"ONNX Runtime {_onnxruntime().__version__}"


def run_exactly(model: onnx.ModelProto, feed: Mapping[str, Any], wanted: Sequence[str]) -> list[np.ndarray]:
    """The values of the `wanted` tensors, which need not be outputs of the graph."""
    operands = [
        node.input[place]
        for node in model.graph.node
        for weights, _ in _WEIGHTS.get(node.op_type, [])
        for place in (0, weights)
    ]
    signed = _signed_among(model, operands)
    shown = _showing(model, wanted)
    if signed:
        _make_weights_unsigned(shown.graph, signed)
    with _session(shown) as session:
        return session.run(list(wanted), feed)


@contextlib.contextmanager
def _session(model: onnx.ModelProto) -> Iterator[Any]:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # With more, its LSTM quantizes each thread's part of the batch apart.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        data = model.SerializeToString()
    except (EncodeError, ValueError):
        raise UnsupportedModelError("compare takes ONNX models of up to 2 GB; compare it in parts") from None
    try:
        yield onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no common base.
        raise UnsupportedModelError(f"ONNX Runtime cannot run this model to compare with: {error}") from None


def _signed_among(model: onnx.ModelProto, names: Sequence[str]) -> set[str]:
    """The int8 tensors among these. Only ONNX Runtime knows the result types of its own ops."""
    if not names:
        return set()
    with _session(_showing(model, names)) as session:
        return {value.name for value in session.get_outputs() if value.type == "tensor(int8)"}


def _showing(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    shown, outputs = onnx.ModelProto(), {value.name for value in model.graph.output}
    shown.CopyFrom(model)
    added = (name for name in dict.fromkeys(names) if name not in outputs)
    shown.graph.output.extend(map(helper.make_empty_tensor_value_info, added))
    return shown


def _make_weights_unsigned(graph: onnx.GraphProto, signed: set[str]) -> None:
    """Add 128 to the signed weights of unsigned data, and to their zero points."""
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output]
    prefix = max(names, key=len) + "/unsigned"  # Longer than any name in use.
    offset, zero = f"{prefix}/offset", f"{prefix}/zero"
    graph.initializer.append(numpy_helper.from_array(np.array(128, "int32"), offset))
    graph.initializer.append(numpy_helper.from_array(np.array(0, "int8"), zero))
    nodes: list[onnx.NodeProto] = []

    def unsigned(name: str) -> str:
        wide, shifted, result = (f"{prefix}/{len(nodes) + step}" for step in range(3))
        nodes.append(helper.make_node("Cast", [name], [wide], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [wide, offset], [shifted]))
        nodes.append(helper.make_node("Cast", [shifted], [result], to=TensorProto.UINT8))
        return result

    for node in graph.node:
        for weights, zero_point in _WEIGHTS.get(node.op_type, []):
            if node.input[weights] in signed and node.input[0] not in signed:
                node.input.extend([""] * (zero_point + 1 - len(node.input)))
                node.input[weights] = unsigned(node.input[weights])
                node.input[zero_point] = unsigned(node.input[zero_point] or zero)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
