"""Load an ONNX file, and check what can be checked before any node is converted."""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner

from bridge.relay_ops.errors import InputError, UnsupportedModelError

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto
FIRST_QUANTIZED_OPSET = 10


def read_model(source: ModelSource) -> onnx.ModelProto:
    """The whole model, with external data loaded and its own functions inlined. A proto is not changed."""
    if isinstance(source, onnx.ModelProto):
        model, label = source, "the model"
        if any(map(external_data_helper.uses_external_data, model.graph.initializer)):
            raise UnsupportedModelError(
                "the model's weights are in external data that was not loaded; pass the path of its file"
            )
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        model = _load(label)
    else:
        raise InputError(f"expected an ONNX file's path or an onnx.ModelProto, not {type(source).__name__}")
    # A file cut between two fields still parses. The opsets are written after the graph.
    if not model.graph.output or not model.opset_import:
        raise UnsupportedModelError(f"{label} is not a whole ONNX model; export or copy it again")
    if model is source and any(_undecoded(model)):
        model = copy.deepcopy(model)
        _escape_texts(model)
    return inliner.inline_local_functions(model) if model.functions else model


def _undecoded(message: Message) -> Iterator[tuple[Message, Any]]:
    """The text fields that are not UTF-8, which protobuf gives as bytes."""
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        fields = [(message.DESCRIPTOR.fields_by_name["name"], message.name)]
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING):
            values = [value] if isinstance(value, Message | str | bytes) else value
            if field.type == field.TYPE_MESSAGE:
                for child in values:
                    yield from _undecoded(child)
            elif any(isinstance(text, bytes) for text in values):
                yield message, field.name


def _escape_texts(model: onnx.ModelProto) -> None:
    def escaped(text: str | bytes) -> str:
        return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text

    for message, name in list(_undecoded(model)):
        if isinstance(value := getattr(message, name), bytes):
            setattr(message, name, escaped(value))
        else:
            value[:] = list(map(escaped, value))


def _load(path: str) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise UnsupportedModelError(
            f"{path} is truncated or is not an ONNX model; export or copy it again"
        ) from None
    _escape_texts(model)
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UnsupportedModelError(
            f"cannot load the external data of {path}; keep its data files whole and beside it. {error}"
        ) from None
    return model


def standard_opset(model: onnx.ModelProto) -> int:
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    opset, newest = max(versions, default=FIRST_QUANTIZED_OPSET), onnx.defs.onnx_opset_version()
    if opset < FIRST_QUANTIZED_OPSET:
        raise UnsupportedModelError(
            f"opset {opset} is older than ONNX's quantized ops; export with opset 13 or later"
        )
    if opset > newest:
        raise UnsupportedModelError(f"opset {opset} is newer than the installed onnx knows; upgrade onnx")
    return opset


def is_quantized_op(op_type: str) -> bool:
    marks = ("Quantize", "Dequantize", "Integer", "QLinear", "QGemm", "QAttention", "QEmbed", "NBits")
    return any(mark in op_type for mark in marks)


def require_quantized(model: onnx.ModelProto) -> None:
    if not any(is_quantized_op(node.op_type) for node in _all_nodes(model.graph)):
        raise UnsupportedModelError(
            "nothing in this ONNX model is quantized; quantize it first, with quantize_static or "
            "quantize_dynamic from onnxruntime.quantization"
        )


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after its inputs. Some tools write them unsorted."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}

    def sources(node: onnx.NodeProto) -> list[int]:
        return [producers[name] for name in names_read(node) if name in producers]

    order, seen = [], set()
    pending = [
        (producers[output.name], False) for output in reversed(graph.output) if output.name in producers
    ]
    while pending:
        index, is_ready = pending.pop()
        if is_ready:
            order.append(index)
        elif index not in seen:
            seen.add(index)
            pending += [(index, True), *((source, False) for source in reversed(sources(graph.node[index])))]
    is_sorted = all(source < index for index in order for source in sources(graph.node[index]))
    return [graph.node[index] for index in (sorted(order) if is_sorted else order)]


def spent_weights(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> list[list[str]]:
    """For each node, the initializers that nothing reads after it."""
    weights = {tensor.name for tensor in graph.initializer} - {output.name for output in graph.output}
    last_readers = {
        name: index for index, node in enumerate(nodes) for name in names_read(node) if name in weights
    }
    spent: list[list[str]] = [[] for _ in nodes]
    for name, index in last_readers.items():
        spent[index].append(name)
    return spent


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for part in _subgraphs(node):
        yield from (output.name for output in part.output)
        for inner in part.node:
            yield from names_read(inner)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for part in _subgraphs(node):
            yield from _all_nodes(part)
