"""What the onnx package itself knows about a standard op: its values, its types and its expansion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bridge.frontend.onnx.context import Value, type_of
from bridge.frontend.onnx.inputs import dtype_name
from bridge.relay_ops.qnn import Type
from bridge.relay_ops.sizes import is_open

_LARGEST_SHAPE_TENSOR = 64


def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def defaults(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    stated = (attribute.default_value for attribute in schema.attributes.values())
    return {default.name: helper.get_attribute_value(default) for default in stated if default.type}


def evaluate(node: onnx.NodeProto, inputs: Sequence[Value], opset: int) -> list[np.ndarray]:
    """The outputs of a node whose inputs are all constant."""
    feed = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    wanted = [name for name in node.output if name]
    graph = helper.make_graph(
        [node],
        "constant",
        [helper.make_value_info(name, _type_proto(value)) for name, value in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
    )
    with np.errstate(all="ignore"):
        results = dict(zip(wanted, ReferenceEvaluator(graph, {"": opset}).run(None, feed), strict=True))
    return [np.asarray(results.get(name, ())) for name in node.output]


def output_types(node: onnx.NodeProto, inputs: Sequence[Value], opset: int) -> dict[str, Type]:
    """The types that ONNX infers for those outputs whose shapes it can tell."""
    schema = schema_of(node.op_type, opset)
    if schema is None or node.domain not in ("", "ai.onnx"):
        return {}
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    small = {
        name: numpy_helper.from_array(value)
        for name, value in given.items()
        if isinstance(value, np.ndarray) and value.size <= _LARGEST_SHAPE_TENSOR
    }
    types = {name: _type_proto(value) for name, value in given.items()}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, small)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    tensors = {name: type_proto.tensor_type for name, type_proto in inferred.items()}
    return {
        name: Type(tuple(dim.dim_value for dim in tensor.shape.dim), dtype_name(tensor.elem_type))
        for name, tensor in tensors.items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }


def empty_outputs(node: onnx.NodeProto, inputs: Sequence[Value], opset: int) -> list[np.ndarray] | None:
    """The node's outputs if all are empty. They are folded because Relax reads a size of 0 as "unchanged"."""
    constants = [value for value in inputs if isinstance(value, np.ndarray)]
    if not any(
        not array.size or (array.size <= _LARGEST_SHAPE_TENSOR and not array.all()) for array in constants
    ):
        return None
    types = output_types(node, inputs, opset)
    if not all(name in types and 0 in types[name].shape for name in node.output if name):
        return None
    return [np.empty(*types.get(name, Type((0,), "float32"))) for name in node.output]


def has_expansion(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def expansion(
    node: onnx.NodeProto, inputs: Sequence[Value], schema: onnx.defs.OpSchema
) -> onnx.FunctionProto:
    """The standard's definition of this node in simpler ops, with its attributes filled in."""
    function = onnx.FunctionProto()
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() if value is None else _type_proto(value) for value in inputs]
        version = min(schema.context_dependent_function_opset_versions)
        function.ParseFromString(
            schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [type_proto.SerializeToString() for type_proto in types]
            )
        )
    else:
        function.ParseFromString(schema.get_function_with_opset_version(min(schema.function_opset_versions)))
    given = {
        name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.type
    }
    given |= {attribute.name: attribute for attribute in node.attribute}
    for inner in function.node:
        for attribute in [reference for reference in inner.attribute if reference.ref_attr_name]:
            name, source = attribute.name, given.get(attribute.ref_attr_name)
            if source is None:
                inner.attribute.remove(attribute)
            else:
                attribute.CopyFrom(source)
                attribute.name = name
    return function


def _type_proto(value: Value) -> onnx.TypeProto:
    shape, dtype = type_of(value)
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [str(n) if is_open(n) else n for n in shape]
    )
