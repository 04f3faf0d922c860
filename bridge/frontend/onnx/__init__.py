"""Quantized ONNX models, in QDQ or operator form."""

import tvm

from bridge import pipeline
from bridge.frontend.onnx.importer import import_model
from bridge.frontend.onnx.inputs import Shapes
from bridge.frontend.onnx.reading import ModelSource, read_model, require_quantized

__all__ = ["from_onnx_quantized"]


def from_onnx_quantized(path_or_proto: ModelSource, input_shapes: Shapes | None = None) -> tvm.IRModule:
    """Import a quantized ONNX model as a Relax module of `qnn.*` ops.

    `input_shapes` maps input names to shapes, in which None or -1 leaves an axis open. The file's own open
    axes stay open unless it fixes them.
    """

    def read() -> tvm.IRModule:
        model = read_model(path_or_proto)
        require_quantized(model)
        return import_model(model, input_shapes).mod

    return pipeline.import_model(read)
