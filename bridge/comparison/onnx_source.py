"""A run of an ONNX model in ONNX Runtime, with the tensors between its layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from bridge.comparison.cuts import Cut, Trace, choose_cuts
from bridge.frontend.onnx.importer import import_model
from bridge.frontend.onnx.inputs import graph_inputs
from bridge.frontend.onnx.reading import ModelSource, read_model, require_quantized
from bridge.runtime.arrays import Port
from bridge.runtime.manifest import TensorSpec
from relay_ops import qnn
from relay_ops.errors import InputError, UnsupportedModelError
from relay_ops.graph import Graph, Node


def trace_onnx(source: ModelSource, inputs: Any) -> Trace:
    model = read_model(source)
    require_quantized(model)
    given = _by_name(inputs, [each.name for each in graph_inputs(model.graph)])
    imported = import_model(model, {name: tuple(np.shape(each)) for name, each in given.items()})
    graph = Graph(imported.mod)
    ports = {each.layer: Port(TensorSpec(each.layer, each.shape, each.dtype)) for each in graph.parameters}
    feed = {name: np.from_dlpack(port.on_host(given[name])) for name, port in ports.items()}

    names = {var: name for name, var in imported.tensors.items()}
    ends = choose_cuts(
        graph, {each.expr for each in graph.nodes if each.expr in names and not _is_narrow(each)}
    )
    outputs = [each.name for each in model.graph.output]
    runtime, values = _run(model, feed, [*outputs, *(names[node.expr] for node in ends)])
    cuts = [Cut(node, main.layer, main.op, values[names[node.expr]]) for node, main in ends.items()]
    return Trace(runtime, graph, list(feed.values()), cuts, [values[name] for name in outputs])


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(values) != len(names):
            raise InputError(f"the model takes the inputs {names}, and was given {len(values)}")
        return dict(zip(names, values, strict=True))
    if set(inputs) != set(names):
        raise InputError(f"the model takes the inputs {names}, not {list(inputs)}")
    return inputs


def _is_narrow(node: Node) -> bool:
    """ONNX Runtime cannot return codes of fewer than 8 bits."""
    return isinstance(node.qnn, qnn.Quantize) and node.qnn.output.high - node.qnn.output.low < 255


def _run(
    model: onnx.ModelProto, feed: dict[str, np.ndarray], wanted: list[str]
) -> tuple[str, dict[str, Any]]:
    try:
        import onnxruntime
    except ImportError:
        raise InputError("comparing an ONNX model needs ONNX Runtime: pip install onnxruntime") from None

    wanted, shown = list(dict.fromkeys(wanted)), onnx.ModelProto()
    shown.CopyFrom(model)
    shown.graph.output.extend(
        map(onnx.helper.make_empty_tensor_value_info, wanted[len(model.graph.output) :])
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The graph as it is written, without the products that saturate on a CPU that lacks VNNI.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        data = shown.SerializeToString()
    except (EncodeError, ValueError):
        raise UnsupportedModelError("compare takes ONNX models of up to 2 GB; compare it in parts") from None
    try:
        results = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"]).run(wanted, feed)
    except Exception as error:  # Its errors have no common base.
        raise UnsupportedModelError(f"ONNX Runtime cannot run this model to compare with: {error}") from None
    return f"ONNX Runtime {onnxruntime.__version__}", dict(zip(wanted, results, strict=True))
