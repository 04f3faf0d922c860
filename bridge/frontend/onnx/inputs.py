"""The type of each of a model's inputs."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import onnx

from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import InputError, UnsupportedModelError
from bridge.relay_ops.ir.axes import usual_size
from bridge.relay_ops.qnn import Type
from bridge.relay_ops.sizes import axis, is_open

Shapes = Mapping[str, Sequence[int | None]]
"""By input. None or -1 leaves an axis open."""


def dtype_name(element_type: int) -> str:
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type)) if known else "unknown"


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The graph's inputs without its weights, which old exporters list as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [declared for declared in graph.input if declared.name not in weights]


def input_types(graph: onnx.GraphProto, input_shapes: Shapes | None) -> dict[str, Type]:
    """A named axis that one input's shape fixes is fixed in the others too, unless theirs leave it open."""
    inputs = {graph_input.name: graph_input.type.tensor_type for graph_input in graph_inputs(graph)}
    given = _checked(input_shapes, list(inputs))
    found: dict[int | str, set[int | None]] = {}
    for name, shape in given.items():
        if inputs[name].HasField("shape"):
            declared = _declared(inputs[name])
            # Some exporters write 0 for an open size.
            fits = len(shape) == len(declared) and all(
                isinstance(dim, str) or dim in (size, 0) for dim, size in zip(declared, shape, strict=True)
            )
            if not fits:
                raise InputError(f"input {name!r} has shape {declared} in the model, not {_shown(shape)}")
            for dim, size in zip(declared, shape, strict=True):
                if isinstance(dim, str) and dim != "?":
                    found.setdefault(dim, set()).add(size)
    fixed = {dim: each.pop() for dim, each in found.items() if len(each) == 1}

    types = {}
    for name, tensor in inputs.items():
        dtype, declared = dtype_name(tensor.elem_type), _declared(tensor)
        if dtype not in DTYPES:
            raise UnsupportedModelError(
                f"input {name!r} is of type {dtype}; inputs must be tensors of numbers"
            )
        if not (name in given or tensor.HasField("shape")):
            raise InputError(
                f"input {name!r} leaves its rank open. Give its shape with input_shapes={{name: shape}}, or "
                '--input-shapes "name:[?,128]"'
            )
        dims = given.get(name, [fixed.get(dim) if isinstance(dim, str) else dim for dim in declared])
        names = [dim if isinstance(dim, str) and dim != "?" else "" for dim in declared or [""] * len(dims)]
        extents = (axis(names[at] or f"{name}[{at}]") if dim is None else dim for at, dim in enumerate(dims))
        types[name] = Type(tuple(extents), dtype)
    return types


def example_axes(inputs: Mapping[str, Type], state: Collection[str]) -> dict[str, int]:
    """A file has no example. An axis that is a batch in any input is one in all, and the state's own start at 0."""
    found: dict[str, list[int]] = {}
    for name, (shape, _) in inputs.items():
        for at, extent in enumerate(shape):
            if is_open(extent):
                found.setdefault(str(extent), []).extend(
                    [] if name in state else [usual_size(at, len(shape))]
                )
    return {name: min(each, default=0) for name, each in found.items()}


def restate_shapes(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Let these shapes override sizes that the model states, as TVM 0.19's tvmc does."""
    for graph_input in graph_inputs(graph):
        tensor, shape = graph_input.type.tensor_type, shapes.get(graph_input.name, ())
        stated = _declared(tensor)
        if len(shape) == len(stated) and any(
            isinstance(a, int) and a != b for a, b in zip(stated, shape, strict=True)
        ):
            warnings.warn(
                f"Input {graph_input.name!r} is {stated} in the model; using {_shown(shape)}.", stacklevel=2
            )
            for dim, size in zip(tensor.shape.dim, shape, strict=True):
                if dim.HasField("dim_value"):
                    dim.dim_value = -1 if size is None else size


def assume_one_sample(graph: onnx.GraphProto) -> None:
    """Fix every open first axis at 1, if the model has no other."""
    inputs = graph_inputs(graph)
    if any(isinstance(dim, str) for each in inputs for dim in _declared(each.type.tensor_type)[1:]):
        return
    for graph_input in inputs:
        tensor = graph_input.type.tensor_type
        if tensor.shape.dim and isinstance(_declared(tensor)[0], str):
            warnings.warn(
                f"Input {graph_input.name!r} leaves its batch open; using 1. To keep it open, as compile "
                "does, give ? for it in --input-shapes.",
                stacklevel=2,
            )
            tensor.shape.dim[0].dim_value = 1


def _declared(tensor: onnx.TypeProto.Tensor) -> list[int | str]:
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]


def _shown(shape: Sequence[int | None]) -> list[int | str]:
    return ["?" if size is None else size for size in shape]


def _checked(shapes: Shapes | None, names: list[str]) -> dict[str, tuple[int | None, ...]]:
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"input_shapes must be a dict of input names to shapes, not {type(shapes).__name__}")
    for name, shape in (shapes or {}).items():
        if name not in names:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(map(repr, names))}")
        if not isinstance(shape, tuple | list) or not all(
            n is None or (isinstance(n, Integral) and int(n) >= -1) for n in shape
        ):
            raise InputError(
                f"the shape of {name!r} must be a list of positive whole numbers or 0, with None or -1 for an "
                f"open axis, not {shape!r}"
            )
    return {
        name: tuple(None if n in (None, -1) else int(n) for n in shape)
        for name, shape in (shapes or {}).items()
    }
