"""The graph that capture writes: float aten ops between `quantized_decomposed` quantize and dequantize.

Each node's meta has "val" (a tensor of its shape and dtype), "layer" and "origin"; a node that cannot be
converted has "refusal" too. The tensors that the model sees are only handles: their elements are in their `Value`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized_decomposed ops.
from torch import fx

from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.memory import Memory
from bridge.frontend.pytorch.open_shapes import result_extents
from bridge.frontend.pytorch.open_tensors import SYMBOLIC_NUMBERS, OpenTensor
from bridge.frontend.pytorch.primitives import ON_EXAMPLES
from bridge.frontend.pytorch.propagation import quantization_and_table
from bridge.frontend.pytorch.refusals import Origin, current_line
from bridge.frontend.pytorch.schemas import find_each, map_each
from bridge.frontend.pytorch.subclasses import PackedCodes
from bridge.frontend.pytorch.values import (
    CODE_DTYPES,
    HALVES,
    QUANTIZED_DTYPES,
    Value,
    bits,
    same_bits,
    widened,
)
from bridge.refusals import Refusal
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.sizes import Shape, Size, is_open

if TYPE_CHECKING:
    from bridge.frontend.pytorch.symbols import Symbols

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

_SAMPLED = 64
"""About how many of a constant's elements are hashed."""

SourceOp = tuple[str, int]
"""The name of an op that the model called, and the number of earlier calls of that op."""
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def unrecorded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run the function with the recorder switched off."""

    @wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return run


class MissingScale(NamedTuple):
    """A dynamic quantization that we inserted because the model gives no scale. Calibration makes it static."""

    quantize: fx.Node
    dequantize: fx.Node


class Recorded(NamedTuple):
    graph: fx.Graph
    constants: dict[str, torch.Tensor]
    missing_scales: list[MissingScale]
    axes: OpenAxes


class Tape:
    """The graph being recorded. Later calls reuse the first call's nodes, and add only the ops that differ."""

    def __init__(self, axes: OpenAxes | None = None) -> None:
        self.memory = Memory(self.emit, self._constant)
        self.unfilled: WeakSet[torch.UntypedStorage] = WeakSet()
        """The storages of handles that `decoys.fill` has not yet written."""
        self.constant_origins: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        """Where the model made each constant."""
        self.caller: FrameType | None = None
        """The frame that calls the model."""
        self.layer = ""
        """The path of the module that is running."""
        self.half = ""
        """The 16-bit float that the running op computes in, if it does."""
        self.line = ""
        self.source_op: SourceOp = ("", 0)
        self.unpacked: dict[Hashable, Any] = {}
        """Packed weights by their hash, so that a layer called twice has one copy."""
        self.owned: WeakSet[torch.UntypedStorage] = WeakSet()
        """The storages that the model cannot reach, which need no copy to be constants."""
        self.packed = PackedCodes()
        self._numbers = itertools.count()
        self._copies_by_sample: dict[Hashable, list[torch.Tensor]] = {}
        self.restart(axes or OpenAxes())

    def restart(self, axes: OpenAxes) -> None:
        """Begin another graph, which shares the elements of its constants with those before."""
        self.symbols: Symbols | None = None
        if axes.examples:
            from bridge.frontend.pytorch.symbols import Symbols  # It brings SymPy, which takes a second.

            self.symbols = Symbols(axes, self._explain)
        self.recorded = Recorded(fx.Graph(), {}, [], axes)
        self.graph, self.constants, self.missing_scales, _ = self.recorded
        self.refusals: dict[tuple[Origin, str, SourceOp], None] = {}
        """Refusals that apply even if the op's result is unused, as an ordered set."""
        self.is_repeating = False
        self.results: dict[Hashable, Any] = {}
        self.recent_results: dict[Hashable, Any] = {}
        """These two are `replay`'s."""
        self._computed: dict[Hashable, tuple[Value, ...]] = {}
        self._constant_values: dict[int, Value] = {}
        self.memory.forget_constants()
        self.memory.replace_all(self.unknown)

    def unknown(self, value: Value) -> Value:
        """A new input, in the place of something that an earlier call computed."""
        unknown = self.input("state", value.example, value.node.meta["origin"], value.extents)
        return replace(unknown, quantization=value.quantization)

    @property
    def origin(self) -> Origin:
        """The origin of the current source op, which is named without its overload."""
        return Origin(self.layer, ".".join(self.source_op[0].split(".")[:2]), self.line)

    def here(self, op: str) -> Origin:
        """The origin of something that the model does between two ops."""
        return Origin(self.layer, op, current_line(self.caller))

    def _explain(self, condition: Condition) -> Condition:
        line = current_line(self.caller)
        return condition._replace(
            reason=(f"layer {self.layer!r}" if self.layer else "the model") + f" ({line})" * bool(line)
        )

    @contextmanager
    def asked_by(self, *, model: bool) -> Iterator[None]:
        """Who asks about open sizes in here: the model's own code, or else PyTorch's or ours."""
        if self.symbols is None:
            yield
            return
        outer, self.symbols.model_is_asking = self.symbols.model_is_asking, model
        try:
            yield
        finally:
            self.symbols.model_is_asking = outer

    def at_example(self, arguments: Any) -> Any:
        """With a number in the place of each size, or of whatever was computed from some."""
        if self.symbols is None:
            return arguments
        return map_each(
            SYMBOLIC_NUMBERS, lambda number: number.node.hint, map_each(Size, self.symbols.example, arguments)
        )

    def refuse(self, reason: str, origin: Origin | None = None) -> None:
        self.refusals[origin or self.origin, reason, self.source_op] = None

    @property
    def all_refusals(self) -> list[Refusal]:
        return [origin.refusal(reason) for origin, reason, _ in self.refusals]

    @property
    def label(self) -> str:
        """The layer's path; for an op of the root module, the op's name, numbered as FX does."""
        _, earlier = self.source_op
        return self.layer or self.origin.op.partition(".")[2] + (f"_{earlier}" if earlier else "")

    @unrecorded
    def input(
        self, name: str, example: torch.Tensor, origin: Origin | None = None, extents: Shape = ()
    ) -> Value:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta.update(val=_like(example), layer=name, origin=origin, extents=extents)
        value = self._new(node, example)
        return self.cast(value, torch.float32) if example.dtype in HALVES else value

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """Widen a 16-bit input, or round a result. It is none of the model's own ops."""
        result = self.emit(aten._to_copy.default, value, dtype=dtype)
        result.node.meta.update(layer=value.node.meta.get("layer", ""), source_op=("", 0))
        return result

    @unrecorded
    def value(self, tensor: torch.Tensor) -> Value:
        return self.memory.read(tensor)

    def varies(self, tensor: torch.Tensor) -> bool:
        return self.memory.is_traced(tensor) and self.value(tensor).varies

    @unrecorded
    def handle(
        self,
        value: Value,
        quantized: bool = False,
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """A new tensor that stands for the value. A 16-bit `dtype` replaces the value's own float32."""
        dtype = dtype if dtype in HALVES else value.dtype
        if self.symbols is not None and is_open(*value.extents):
            twin = torch.empty_strided(
                value.shape, value.strides if strides is None else strides, device="meta"
            )
            shape = list(map(self.symbols.symbolic, value.extents))
            return self.memory.bind_open(
                OpenTensor.of(value, shape, twin, quantized and bool(value.quantization), dtype)
            )
        if quantized and (codes := value.quantization) is not None:
            options = {"scale": float(codes.scale), "zero_point": int(codes.zero_point)}
            tensor = torch._empty_affine_quantized(
                [value.size], **options, dtype=QUANTIZED_DTYPES[codes.dtype]
            )
        else:
            tensor = torch.empty(value.size, dtype=dtype)
        tensor = tensor.as_strided(value.shape, value.strides if strides is None else strides)
        if value.size:
            self.memory.bind(tensor, value)
            self.unfilled.add(tensor.untyped_storage())
        return tensor

    @unrecorded
    def example(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that PyTorch itself would have in a handle's place."""
        if not self.memory.is_traced(tensor):
            return tensor
        value = self.value(tensor)
        if tensor.dtype in HALVES:
            return value.example.to(tensor.dtype)
        is_quantized = tensor.is_quantized and value.quantization is not None
        return _as_quantized(value.example, value) if is_quantized else value.example

    @unrecorded
    def emit(self, op: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Run an op on values and record it. Gives a value, or a tuple of them."""
        if self.symbols is not None:
            args = map_each(torch.SymInt, self.symbols.extent, args)
        run = partial(_run, op, self.at_example(args), kwargs)
        # repr tells 1 from 1.0 and 0.0 from -0.0, and makes NaN equal to itself.
        key = op, repr(map_each(Value, lambda value: f"#{value.number}", (args, kwargs)))
        earlier = self._computed.get(key)
        if earlier and self.is_repeating:
            values = [replace(value) for value in earlier]
            if len(values) == 1 and not values[0].varies:
                return replace(values[0], compute=run)
            return values[0] if len(values) == 1 else tuple(values)
        result = run()
        node = self.call(op, args, kwargs, result)
        is_one, varies = (
            isinstance(result, torch.Tensor),
            any(value.varies for value in find_each(Value, args)) or bool(find_each(Size, args)),
        )
        results = [(node, result)] if is_one else [(self.item(node, n), x) for n, x in enumerate(result)]
        if self.symbols is not None:
            self._note_extents(op, args, results)
        values = [self._new(source, example, varies) for source, example in results]
        if earlier:
            values = [replace(new, number=old.number) for new, old in zip(values, earlier, strict=True)]
        if is_one:
            quantization, table = quantization_and_table(values[0], args, kwargs)
            values = [replace(values[0], quantization=quantization, table=table)]
        self._computed.setdefault(key, tuple(map(without_example, values)))
        return values[0] if is_one else tuple(values)

    def _note_extents(
        self, op: Any, args: Sequence[Any], results: list[tuple[fx.Node, torch.Tensor]]
    ) -> None:
        if find_each(Size, (args, [value.extents for value in find_each(Value, args)])):
            extents = result_extents(op, args)
            for node, example in results:
                if self.at_example(extents) != example.shape:
                    raise UnsupportedModelError(
                        "an open axis has the size 1 in the example, and is broadcast; fix it, or give a larger example"
                    )
                node.meta["extents"] = extents

    @unrecorded
    def refused(self, sources: Sequence[Value], example: torch.Tensor, reason: str) -> torch.Tensor:
        """A result that cannot be converted. It is refused only if the model's outputs depend on it."""
        node = self.call(aten.zeros.default, sources, {}, example)
        node.meta["refusal"] = self.origin.refusal(reason)
        return self.handle(self._new(node, example))

    def call(
        self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> fx.Node:
        nodes, options = map_each(Value, lambda value: value.node, (tuple(args), kwargs))
        node = self.graph.call_function(op, nodes, options)
        shapes = map_each(torch.Tensor, _like, result)
        node.meta.update(
            val=shapes, layer=self.label, source_op=self.source_op, origin=self.origin, half=self.half
        )
        return node

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, (node, index), {}, node.meta["val"][index])

    def _new(self, node: fx.Node, example: torch.Tensor, varies: bool = True) -> Value:
        return Value(node, next(self._numbers), lambda: example, torch.empty_like(example).stride(), varies)

    def _constant(self, tensor: torch.Tensor) -> Value:
        """The value of a constant tensor. Equal constants share one node."""
        if tensor.is_quantized:
            return self._quantized_constant(tensor)
        origin = self.constant_origins.get(tensor.untyped_storage(), self.origin)
        objection = self.packed.objection(tensor)
        tensor = widened(tensor.detach().resolve_neg()).contiguous()
        sample = bits(tensor).flatten()[:: max(tensor.numel() // _SAMPLED, 1)]
        candidates = self._copies_by_sample.setdefault((tensor.shape, tensor.dtype, *sample.tolist()), [])
        copy = next((candidate for candidate in candidates if same_bits(candidate, tensor)), None)
        if copy is None:
            is_owned = tensor.untyped_storage() in self.owned and not tensor.storage_offset()
            candidates.append(
                copy := tensor if is_owned else tensor.clone(memory_format=torch.contiguous_format)
            )
        if id(copy) in self._constant_values:
            return self._constant_values[id(copy)]
        node = self.graph.get_attr(f"constant_{len(self.constants)}")
        node.meta.update(val=_like(tensor), origin=origin)
        if objection:
            node.meta.update(refusal=self.origin.refusal(objection), source_op=self.source_op)
        self.constants[node.target] = copy
        return self._constant_values.setdefault(id(copy), self._new(node, copy, varies=False))

    def _quantized_constant(self, tensor: torch.Tensor) -> Value:
        if tensor.dtype not in CODE_DTYPES:
            raise UnsupportedModelError(f"{tensor.dtype} weights are not supported; quantize to 8 bits")
        if tensor.qscheme() == torch.per_channel_affine_float_qparams:
            return self._constant(tensor.dequantize())
        dtype = CODE_DTYPES[tensor.dtype]
        # int_repr() would copy them.
        codes = torch.empty(0, dtype=dtype).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        op, arguments = decomposed.dequantize_per_tensor.default, [self._constant(codes)]
        if tensor.qscheme() == torch.per_tensor_affine:
            arguments += [tensor.q_scale(), tensor.q_zero_point()]
        else:
            op = decomposed.dequantize_per_channel.default
            scales, zeros = tensor.q_per_channel_scales().float(), tensor.q_per_channel_zero_points()
            arguments += [self._constant(scales), self._constant(zeros), tensor.q_per_channel_axis()]
        arguments += [torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype]
        return replace(self.emit(op, *arguments), compute=partial(_run, op, arguments, {}))


ACTIVE: ContextVar[Tape] = ContextVar("tape")


def _run(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    examples, options = map_each(Value, lambda value: value.example, (args, kwargs))
    return ON_EXAMPLES.get(op, op)(*examples, **options)


def without_example(value: Value) -> Value:
    """Replace the example with lazily made zeros, so that keeping the value does not keep its memory."""
    return replace(value, compute=partial(torch.zeros, value.shape, dtype=value.dtype))


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _as_quantized(elements: torch.Tensor, value: Value) -> torch.Tensor:
    assert value.quantization is not None
    scale, zero_point = float(value.quantization.scale), int(value.quantization.zero_point)
    return torch.quantize_per_tensor(elements, scale, zero_point, QUANTIZED_DTYPES[value.quantization.dtype])
