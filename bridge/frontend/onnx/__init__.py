"""Quantized ONNX models, in QDQ or operator form."""

import tvm

from bridge import pipeline
from bridge.frontend.onnx.importer import import_model
from bridge.frontend.onnx.inputs import Shapes, input_types
from bridge.frontend.onnx.reading import ModelSource, read_model, require_quantized
from bridge.frontend.onnx.state import StateSpec, find_ties
from bridge.relay_ops.ir.state import joined, tie_axes

__all__ = ["from_onnx_quantized"]


def from_onnx_quantized(
    path_or_proto: ModelSource, input_shapes: Shapes | None = None, *, state: StateSpec = False
) -> tvm.IRModule:
    """Import a quantized ONNX model as a Relax module of `qnn.*` ops.

    `input_shapes` maps input names to shapes, in which None or -1 leaves an axis open. The file's own open
    axes stay open unless it fixes them.

    `state` maps inputs to the outputs that give their values on the next call, and a session then keeps them. True
    pairs a decoder's `past` with its `present`. The state starts as zeros, and any axis that grows as empty.
    """

    def read() -> tvm.IRModule:
        model = read_model(path_or_proto)
        require_quantized(model)
        ties = find_ties(model.graph, input_types(model.graph, input_shapes), state)
        phases = [import_model(model, input_shapes, ties, stage).mod for stage in ties.stages]
        return joined(list(map(tie_axes, phases)) if ties.outputs else phases)

    return pipeline.import_model(read)
