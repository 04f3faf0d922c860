"""The graph that capture writes: float aten ops between `quantized_decomposed` quantize and dequantize.

Each node's meta has "val" (a tensor of its shape and dtype) and "layer"; a node that cannot be converted
has "refusal" too. The tensors that the model sees are only handles: their elements are in their `Value`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized_decomposed ops.
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from bridge.frontend.pytorch.memory import Memory
from bridge.frontend.pytorch.refusals import Refusal
from bridge.frontend.pytorch.values import CODE_DTYPES, QUANTIZED_DTYPES, Table, Value, dtype_name
from relay_ops.errors import UnsupportedModelError
from relay_ops.quantization import BYTE_DTYPES, Quantization

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

RESHAPING = (aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor)
# Each element of these ops' results is an element of their first argument.
_SELECTING = (
    *RESHAPING,
    aten.index_select.default,
    aten.max_pool1d.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
)
# These are elementwise, though PyTorch does not tag them so.
_POINTWISE = (aten._to_copy.default, aten.hardswish.default, aten.gelu.default, aten.floor_divide.default)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def unrecorded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a function compute with tensors, unseen by the recorder."""

    @wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return run


class Tape:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.constants: dict[str, torch.Tensor] = {}
        self.memory = Memory(self.emit, self._constant)
        self.refusals: list[Refusal] = []
        """What is wrong whether or not its result is used."""
        self.layer = ""
        """The path of the module that is running."""
        self.source_op = ("", 0)
        """The op that the model called, and how many calls of it came before."""
        self.unpacked: dict[int, Any] = {}
        """Packed weights by their hash, so that a layer called twice has one copy."""

    @property
    def op_name(self) -> str:
        """That of the source op, without its overload."""
        return ".".join(self.source_op[0].split(".")[:2])

    def refusal(self, reason: str) -> Refusal:
        return Refusal(self.layer, self.op_name, reason)

    @property
    def label(self) -> str:
        """The layer's path; for an op of the root module, the op's name, numbered as FX does."""
        _, earlier = self.source_op
        return self.layer or self.op_name.partition(".")[2] + (f"_{earlier}" if earlier else "")

    def input(self, name: str, example: torch.Tensor) -> Value:
        node = self.graph.placeholder(f"input_{len(self.graph.find_nodes(op='placeholder'))}")
        node.meta.update(val=example.to("meta"), layer=name)
        return Value(node, example)

    @unrecorded
    def value(self, tensor: torch.Tensor) -> Value:
        return self.memory.read(tensor)

    def varies(self, tensor: torch.Tensor) -> bool:
        return self.memory.is_traced(tensor) and self.value(tensor).varies

    @unrecorded
    def handle(
        self, value: Value, quantized: bool = False, layout: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A new tensor that stands for the value, with the strides of its example or of `layout`."""
        layout = torch.empty_like(value.example) if layout is None else layout
        tensor = torch.empty(layout.numel(), dtype=value.example.dtype)
        if quantized and value.quantization is not None:
            tensor = _as_quantized(tensor, value)
        tensor = tensor.as_strided(layout.shape, layout.stride())
        self.memory.bind(tensor, value)
        return tensor

    @unrecorded
    def example(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that PyTorch itself would have in a handle's place."""
        if not self.memory.is_traced(tensor):
            return tensor
        value = self.value(tensor)
        is_quantized = tensor.is_quantized and value.quantization is not None
        return _as_quantized(value.example, value) if is_quantized else value.example

    @unrecorded
    def emit(self, op: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Run an op on values and record it. Gives a value, or a tuple of them."""
        examples, options = tree_map_only(Value, lambda each: each.example, (args, kwargs))
        result = op(*examples, **options)
        node = self.call(op, args, kwargs, result)
        varies = any(each.varies for each in _values((args, kwargs)))
        if not isinstance(result, torch.Tensor):
            return tuple(Value(self.item(node, index), each, varies) for index, each in enumerate(result))
        return Value(node, result, varies, *_codes_behind(node, args, kwargs))

    def call(
        self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> fx.Node:
        nodes, options = tree_map_only(Value, lambda each: each.node, (tuple(args), kwargs))
        node = self.graph.call_function(op, nodes, options)
        shapes = tree_map_only(
            torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), result
        )
        node.meta.update(val=shapes, layer=self.label, source_op=self.source_op)
        return node

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, (node, index), {}, node.meta["val"][index])

    def _constant(self, tensor: torch.Tensor) -> Value:
        if tensor.is_quantized:
            return self._quantized_constant(tensor)
        node = self.graph.get_attr(f"constant_{len(self.constants)}")
        node.meta["val"] = tensor.to("meta")
        self.constants[node.target] = tensor.detach().clone(memory_format=torch.contiguous_format)
        return Value(node, self.constants[node.target], varies=False)

    def _quantized_constant(self, tensor: torch.Tensor) -> Value:
        if tensor.dtype not in CODE_DTYPES:
            raise UnsupportedModelError(f"{tensor.dtype} weights are not supported; quantize to 8 bits")
        if tensor.qscheme() == torch.per_channel_affine_float_qparams:
            return self._constant(tensor.dequantize())
        codes, dtype = self._constant(tensor.int_repr()), CODE_DTYPES[tensor.dtype]
        limits = (torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
        if tensor.qscheme() == torch.per_tensor_affine:
            parameters: tuple[Any, ...] = (tensor.q_scale(), tensor.q_zero_point())
            return self.emit(decomposed.dequantize_per_tensor.default, codes, *parameters, *limits)
        scales = self._constant(tensor.q_per_channel_scales().float())
        parameters = (scales, self._constant(tensor.q_per_channel_zero_points()), tensor.q_per_channel_axis())
        return self.emit(decomposed.dequantize_per_channel.default, codes, *parameters, *limits)


ACTIVE: ContextVar[Tape] = ContextVar("tape")


def _values(arguments: Any) -> list[Value]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Value)]


def _as_quantized(elements: torch.Tensor, value: Value) -> torch.Tensor:
    assert value.quantization is not None
    scale, zero_point = float(value.quantization.scale), int(value.quantization.zero_point)
    return torch.quantize_per_tensor(elements, scale, zero_point, QUANTIZED_DTYPES[value.quantization.dtype])


def _codes_behind(
    node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Quantization | None, Table | None]:
    """The quantization and the table of an op's result, where it has them."""
    op, first = node.target, args[0]
    if op is decomposed.dequantize_per_tensor.default:
        _, scale, zero_point, low, high, dtype = args
        codes = Quantization.of(scale, zero_point, dtype_name(dtype), None, low, high)
        return codes, Table.identity(node, codes) if codes.dtype in BYTE_DTYPES else None
    if op in _SELECTING:
        table = first.table and replace(first.table, source=(first.table.source, op, repr(node.args[1:])))
        return first.quantization, table
    operands = [each for each in _values(args) if each.varies or each.example.numel() != 1]
    tables = [each.table for each in operands if each.table and each.varies]
    is_pointwise = torch.Tag.pointwise in op.tags or op in _POINTWISE
    if not is_pointwise or len(tables) != len(operands) or len({each.source for each in tables}) != 1:
        return None, None
    entries = tree_map_only(
        Value, lambda each: each.table.entries if each.varies else each.example.flatten(), args
    )
    return None, replace(tables[0], entries=op(*entries, **kwargs))
