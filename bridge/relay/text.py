"""Relay's text format, and the JSON of TVM 0.19 that holds its constants."""

import base64
import json
import re
import struct
import warnings
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from bridge.relay.program import Expr
from bridge.relay_ops.ir.graph import Node

_KEYWORDS = {"let", "fn", "def", "if", "else", "type", "match", "extern", "free_var", "True", "False"}
_KEYWORDS |= {"ref", "ref_read", "ref_write"}
_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_CPU, _BFLOAT = 1, 4


def program_text(parameters: Mapping[Expr, Node], result: Expr, layers: Mapping[Expr, str]) -> str:
    identifiers = _identifiers([node.layer for node in parameters.values()])
    names = {expr: f"%{name}" for expr, name in zip(parameters, identifiers, strict=True)}
    constants: dict[bytes, int] = {}
    body: list[str] = []
    for expr in _in_order(result):
        if expr.op == "constant":
            index = constants.setdefault(_serialized(expr.attrs["data"]), len(constants))
            names[expr] = f"meta[relay.Constant][{index}]"
        elif expr.op != "parameter":
            names[expr] = f"%{len(body)}"
            # Escaped, so that no name can end its comment.
            comment = f"  // {ascii(layers[expr])[1:-1]}" if layers.get(expr) else ""
            body.append(
                f"  {names[expr]} = {_operation(expr, [names[argument] for argument in expr.args])};{comment}"
            )
    typed = (
        f"{names[expr]}: Tensor[{_sequence(node.shape)}, {node.dtype}]" for expr, node in parameters.items()
    )
    shapes = (
        f"{name}:{list(node.shape)}" for name, node in zip(identifiers, parameters.values(), strict=True)
    )
    lines = [
        '#[version = "0.0.5"]',
        f'// tvmc fills any input that it is not told of with random data. Give it --input-shapes "{" ".join(shapes)}"',
        f"def @main({', '.join(typed)}) {{",
        *body,
        f"  {names[result]}",
        "}",
    ]
    return "\n".join([*lines, "", "#[metadata]", _metadata(list(constants)), ""])


def _identifiers(names: list[str]) -> list[str]:
    """Relay's parser takes ASCII identifiers only. Names that are fine already have the first claim."""

    def cleaned(name: str) -> str:
        return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII) + "_" * (name in _KEYWORDS)

    taken, result = {name for name in names if cleaned(name) == name}, []
    for name in names:
        identifier = cleaned(name)
        if identifier != name:
            while identifier in taken:
                identifier += "_"
            taken.add(identifier)
            warnings.warn(f"Input {name!r} is named {identifier} in the Relay program.", stacklevel=4)
        result.append(identifier)
    return result


def _in_order(result: Expr) -> list[Expr]:
    done: dict[Expr, None] = {}
    pending = [result]
    while pending:
        waiting = [argument for argument in pending[-1].args if argument not in done]
        if waiting:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)


def _operation(expr: Expr, args: list[str]) -> str:
    if expr.op == "tuple":
        return f"({', '.join(args)}{',' * (len(args) == 1)})"
    if expr.op == "item":
        return f"{args[0]}.{expr.attrs['index']}"
    return (
        f"{expr.op}({', '.join([*args, *(f'{key}={_literal(value)}' for key, value in expr.attrs.items())])})"
    )


def _sequence(items: Any) -> str:
    return f"({', '.join(map(str, items))})"


def _literal(value: Any) -> str:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real):
        return f"{np.format_float_positional(float(value), trim='0')}f64"
    return f"[{', '.join(map(_literal, value))}]"


def _serialized(array: np.ndarray) -> bytes:
    """TVM's SaveDLTensor: a header, the shape, then the elements."""
    code, bits = (
        {"i": 0, "u": 1, "f": 2, "b": 1, "V": _BFLOAT}[array.dtype.kind],
        1 if array.dtype == bool else array.itemsize * 8,
    )
    header = struct.pack("<QQiiiBBH", _TENSOR_MAGIC, 0, _CPU, 0, array.ndim, code, bits, 1)
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return header + struct.pack(f"<{array.ndim + 1}q", *array.shape, len(data)) + data


def _metadata(tensors: list[bytes]) -> str:
    """Nodes refer to each other by position, and 0 is null."""
    device = {"device_type_int": "-1", "memory_scope": "4", "target": "0", "virtual_device_id": "-1"}
    common = {"_checked_type_": "0", "span": "0", "virtual_device_": "3"}
    nodes = [
        {"type_key": ""},
        {"type_key": "Map", "keys": ["relay.Constant"], "data": [2]},
        {"type_key": "Array", "data": list(range(5, 5 + len(tensors)))},
        {"type_key": "VirtualDevice", "attrs": device},
        {"type_key": "runtime.String"},
        *({"type_key": "relay.Constant", "attrs": common | {"data": str(i)}} for i in range(len(tensors))),
    ]
    encoded = [base64.b64encode(tensor).decode() for tensor in tensors]
    return json.dumps(
        {"root": 1, "nodes": nodes, "b64ndarrays": encoded, "attrs": {"tvm_version": "0.19.0"}}, indent=1
    )
