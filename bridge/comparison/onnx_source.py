"""A run of an ONNX model in ONNX Runtime, with the tensors between its layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.comparison.cuts import Cut, Trace, choose_cuts
from bridge.comparison.exact_onnxruntime import run_exactly, runtime_name
from bridge.frontend.onnx.importer import import_model
from bridge.frontend.onnx.inputs import graph_inputs
from bridge.frontend.onnx.reading import ModelSource, read_model, require_quantized
from bridge.relay_ops import qnn
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.quantization import Quantization
from bridge.runtime.arrays import Port
from bridge.runtime.formats.manifest import TensorSpec


def trace_onnx(source: ModelSource, inputs: Any) -> Trace:
    model = read_model(source)
    require_quantized(model)
    given = _by_name(inputs, [value.name for value in graph_inputs(model.graph)])
    imported = import_model(model, {name: tuple(np.shape(value)) for name, value in given.items()})
    graph = Graph(imported.mod)
    ports = {
        parameter.layer: Port(TensorSpec(parameter.layer, parameter.shape, parameter.dtype))
        for parameter in graph.parameters
    }
    feed = {name: port.as_numpy(given[name]) for name, port in ports.items()}

    names = {var: name for name, var in imported.tensors.items()}
    ends = choose_cuts(
        graph, {node.expr for node in graph.nodes if node.expr in names and not _is_narrow(node)}
    )
    outputs = [value.name for value in model.graph.output]
    wanted = list(dict.fromkeys([*outputs, *(names[node.expr] for node in ends)]))
    values = dict(zip(wanted, run_exactly(model, feed, wanted), strict=True))
    cuts = [
        Cut(node, main.layer, main.op, values[names[node.expr]].astype(node.dtype, copy=False))
        for node, main in ends.items()
    ]
    return Trace(runtime_name(), graph, list(feed.values()), cuts, [values[name] for name in outputs])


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
    codes = node.qnn.output if isinstance(node.qnn, qnn.Quantize) else node.qnn
    return isinstance(codes, Quantization | qnn.DynamicQuantize) and codes.high - codes.low < 255
