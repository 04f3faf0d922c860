"""The static type of each of a model's inputs."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import InputError, UnsupportedModelError
from bridge.relay_ops.qnn import Type


def dtype_name(element_type: int) -> str:
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type)) if known else "unknown"


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The graph's inputs without its weights, which old exporters list as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [declared for declared in graph.input if declared.name not in weights]


def input_types(graph: onnx.GraphProto, input_shapes: Mapping[str, Sequence[int]] | None) -> dict[str, Type]:
    """A symbolic dimension that one input's shape fixes is fixed in the others too."""
    inputs = {graph_input.name: graph_input.type.tensor_type for graph_input in graph_inputs(graph)}
    given = _checked(input_shapes, list(inputs))
    sizes: dict[str, set[int]] = {}
    for name, shape in given.items():
        if inputs[name].HasField("shape"):
            declared = _declared(inputs[name])
            # Some exporters write 0 for an open size.
            fits = len(shape) == len(declared) and all(
                isinstance(dim, str) or dim in (size, 0) for dim, size in zip(declared, shape, strict=True)
            )
            if not fits:
                raise InputError(f"input {name!r} has shape {declared} in the model, not {list(shape)}")
            for dim, size in zip(declared, shape, strict=True):
                if isinstance(dim, str) and dim != "?":
                    sizes.setdefault(dim, set()).add(size)
    fixed: dict[int | str, int] = {dim: min(found) for dim, found in sizes.items() if len(found) == 1}

    types, still_open = {}, []
    for name, tensor in inputs.items():
        dtype = dtype_name(tensor.elem_type)
        if dtype not in DTYPES:
            raise UnsupportedModelError(
                f"input {name!r} is of type {dtype}; inputs must be tensors of numbers"
            )
        dims = given.get(name, [fixed.get(dim, dim) for dim in _declared(tensor)])
        symbols = [f"{dim!r} (axis {axis})" for axis, dim in enumerate(dims) if isinstance(dim, str)]
        if symbols or not (name in given or tensor.HasField("shape")):
            still_open.append(f"input {name!r} leaves {', '.join(symbols) or 'its rank'} open")
        else:
            types[name] = Type(tuple(map(int, dims)), dtype)
    if still_open:
        raise InputError(
            f"{'; '.join(still_open)}. Shapes are static: give them with input_shapes={{name: shape}}, "
            'or --input-shapes "name:[1,128]"'
        )
    return types


def restate_shapes(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> None:
    """Let these shapes override sizes that the model states, as TVM 0.19's tvmc does."""
    for graph_input in graph_inputs(graph):
        tensor, shape = graph_input.type.tensor_type, shapes.get(graph_input.name, ())
        stated = _declared(tensor)
        if len(shape) == len(stated) and any(
            isinstance(a, int) and a != b for a, b in zip(stated, shape, strict=True)
        ):
            warnings.warn(
                f"Input {graph_input.name!r} is {stated} in the model; using {list(shape)}.", stacklevel=2
            )
            for dim, size in zip(tensor.shape.dim, shape, strict=True):
                if dim.HasField("dim_value"):
                    dim.dim_value = size


def assume_one_sample(graph: onnx.GraphProto) -> None:
    """Fix every open first axis at 1."""
    for graph_input in graph_inputs(graph):
        tensor = graph_input.type.tensor_type
        if tensor.shape.dim and isinstance(_declared(tensor)[0], str):
            warnings.warn(
                f"Input {graph_input.name!r} leaves its batch open; using 1. See --input-shapes.",
                stacklevel=2,
            )
            tensor.shape.dim[0].dim_value = 1


def _declared(tensor: onnx.TypeProto.Tensor) -> list[int | str]:
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]


def _checked(shapes: Mapping[str, Sequence[int]] | None, names: list[str]) -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"input_shapes must be a dict of input names to shapes, not {type(shapes).__name__}")
    for name, shape in (shapes or {}).items():
        if name not in names:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(map(repr, names))}")
        if not isinstance(shape, tuple | list) or not all(
            isinstance(n, Integral) and int(n) >= 0 for n in shape
        ):
            raise InputError(
                f"the shape of {name!r} must be a list of positive whole numbers or 0, not {shape!r}"
            )
    return {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
