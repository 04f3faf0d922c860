"""From a captured graph to Relax, by TVM's own PyTorch converters wherever they serve."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from bridge.frontend.half_products import HalfProducts
from bridge.frontend.pytorch.capture import Capture
from bridge.frontend.pytorch.open_shapes import pool_window
from bridge.frontend.pytorch.primitives import aten, decomposed
from bridge.frontend.pytorch.values import HALVES, dtype_name
from bridge.refusals import Refusal, reason_for, refuse_all
from bridge.relay_ops import qnn, sizes
from bridge.relay_ops.conditions import at_least
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir import attributes
from bridge.relay_ops.ir.agreement import fitted
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.padding import padded
from bridge.relay_ops.ir.rewriting import Builder, empty_module
from bridge.relay_ops.ir.views import counting
from bridge.relay_ops.quantization import Quantization, along
from bridge.relay_ops.ranges import Range, take_ranges
from bridge.relay_ops.window import Window, transposed_convolution

_DTYPES = ("bool", "uint8", "int8", "uint16", "int16", "int32", "int64", "float32", "float64")


def to_relax(captured: Capture) -> tuple[tvm.IRModule, dict[fx.Node, relax.Expr]]:
    """The module, with float ops between quantize and dequantize, and what each node became."""
    importer = _Importer(captured)
    refusals: dict[tuple[Refusal, Any], None] = {}
    for node in captured.module.graph.nodes:
        if node.op != "call_function":
            continue
        try:
            importer.convert(node)
        except Exception as error:  # TVM's converters raise anything at what they do not expect.
            refusals[node.meta["origin"].refusal(reason_for(error)), node.meta["source_op"]] = None
            importer.env[node] = tree_map_only(torch.Tensor, partial(_variable, node=node), node.meta["val"])
    refuse_all(refusal for refusal, _ in refusals)
    return importer.finish(), importer.env


def _type(like: torch.Tensor, node: fx.Node) -> qnn.Type:
    return qnn.Type(node.meta.get("extents") or tuple(like.shape), dtype_name(like.dtype))


def _variable(like: torch.Tensor, node: fx.Node, name: str = "") -> relax.Var:
    if like.is_complex():  # TVM has no such type.
        if node.op == "placeholder":
            raise UnsupportedModelError(
                f"the input {name!r} is {like.dtype}, which is not supported; pass its real and imaginary parts"
            )
        like = like.real  # It stands in for the result of an op that was refused.
    return relax.Var(name, relax.TensorType(*_type(like, node)))


class _Emitter:
    """Replaces the BlockBuilder for TVM's converters, because its `emit` would mangle the layers' names."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def emit(self, value: relax.Expr) -> relax.Expr:
        return self._builder.emit(value).expr


class _Importer(ExportedProgramImporter):
    def __init__(self, captured: Capture) -> None:
        super().__init__()
        self._module, graph = captured.module, captured.module.graph
        inputs = {
            node: _variable(node.meta["val"], node, node.meta["layer"])
            for node in graph.find_nodes(op="placeholder")
        }
        self.env.update(inputs)
        self._outputs = graph.output_node().args[0]
        returns_tuple = captured.state is not None or not isinstance(captured.structure, int)
        mod = empty_module(list(inputs.values()), returns_tuple=returns_tuple)
        attributes.OUTPUTS.set(mod, captured.structure)
        if captured.signature is not None:
            attributes.ARGUMENTS.set(mod, captured.signature)
        if captured.state is not None:
            captured.state.attach(mod)
        if captured.axes.examples:
            attributes.AXES.set(mod, captured.axes.examples)
            attributes.MAY_FIX_AXES.set(mod, captured.axes.may_fix)
        self._halves = HalfProducts()
        self._builder, self._examples = Builder(Graph(mod), [self._halves]), captured.axes.examples
        for condition in captured.axes.conditions:
            self._builder.require(condition)
        self.block_builder = _Emitter(self._builder)
        self._chosen: dict[relax.Expr, relax.Expr] = {}
        """Maps each dynamic scale and zero point, cast to PyTorch's dtype, back to its float32 scalar."""

    def create_convert_map(self) -> dict[str, Callable[[fx.Node], Any]]:
        def call(op: Callable[..., relax.Expr]) -> Callable[[fx.Node], relax.Expr]:
            return lambda node: op(*self.retrieve_args(node))

        return super().create_convert_map() | {
            "quantize_per_tensor.default": self._static(qnn.Quantize),
            "quantize_per_channel.default": self._static(qnn.Quantize),
            "dequantize_per_tensor.default": self._static(qnn.Dequantize),
            "dequantize_per_channel.default": self._static(qnn.Dequantize),
            "choose_qparams.tensor": call(self._choose_parameters),
            "quantize_per_tensor.tensor": call(self._quantize_dynamically),
            "dequantize_per_tensor.tensor": call(self._dequantize_dynamically),
            "quantize_per_token.default": self._per_token,
            "dequantize_per_token.default": self._per_token,
            "dequantize_per_channel_group.default": call(_dequantize_groups),
            "_int_mm.default": self._integer_product,
            "convolution.default": self._any_convolution,
            "_to_copy.default": lambda node: relax.op.astype(
                self.env[node.args[0]], dtype_name(node.kwargs["dtype"])
            ),
            "fmod.Tensor": call(relax.op.mod),
            "amax.default": call(relax.op.max),
            "amin.default": call(relax.op.min),
            "prod.dim_int": self._prod,
            "upsample_nearest2d.vec": call(_upsample_nearest),
            "upsample_bilinear2d.vec": call(partial(self._interpolate, "linear")),
            "upsample_bicubic2d.vec": call(partial(self._interpolate, "cubic")),
            "grid_sampler_2d.default": call(_grid_sample),
            "index_copy.default": call(self._put),
            "recurrence.default": call(self._recurrence),
            "bag.default": call(_bag),
            "bag_of_codes.default": call(_bag),
        }

    def convert(self, node: fx.Node) -> None:
        for tensor in tree_leaves([source.meta["val"] for source in (node, *node.all_input_nodes)]):
            is_cast = tensor.dtype in HALVES and node.target is aten._to_copy.default
            if dtype_name(tensor.dtype) not in _DTYPES and not is_cast:
                raise UnsupportedModelError(f"{tensor.dtype} is not supported; use float32")
        self._load_constants(node.all_input_nodes)
        self._builder.layer, self._halves.dtype = node.meta["layer"], node.meta.get("half", "")
        result = self._with_open_axes(node) if self._examples else None
        if result is None:
            result = self.convert_map[node.target.__name__](node)
        self.env[node] = result if isinstance(result, tuple) else self.block_builder.emit(result)
        expected = node.meta["val"]
        if isinstance(expected, torch.Tensor):
            found, wanted = qnn.Type.of(self.env[node]), _type(expected, node)
            at_example = tuple(sizes.substitute(extent, self._examples) for extent in found.shape)
            if (at_example, found.dtype) != (tuple(expected.shape), wanted.dtype):
                raise UnsupportedModelError(
                    f"TVM gives {found.dtype} {list(found.shape)} where PyTorch gives "
                    f"{expected.dtype} {list(expected.shape)}"
                )
            self.env[node] = self.block_builder.emit(
                fitted(self.env[node], wanted.shape, self._builder.require)
            )

    def _with_open_axes(self, node: fx.Node) -> relax.Expr | None:
        """For the ops whose converters in TVM take sizes to be fixed."""
        name, (first, *rest) = node.target.__name__.partition(".")[0], self.retrieve_args(node)
        shape = node.meta.get("extents")
        if shape is None:
            return None
        match name, rest:
            case "arange", _:
                return counting(shape[0], "int64", first)
            case "reshape" | "expand", _:
                return (relax.op.reshape if name == "reshape" else relax.op.broadcast_to)(first, shape)
            case "slice", [axis, start, _, step]:
                ranges = [Range(start, n, step) if at == axis else Range(0, n) for at, n in enumerate(shape)]
                return take_ranges(first, ranges, is_open=True)
            case "constant_pad_nd", [amounts, value]:
                pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
                pairs = [(0, 0)] * (len(shape) - len(pairs)) + pairs
                return padded(first, pairs, "constant", value, self.block_builder.emit, self._builder.require)
            case "layer_norm", [_, weight, bias, epsilon]:
                return relax.op.nn.layer_norm(first, weight, bias, [-1], epsilon)
            case _, [_, _, padding, *options] if name[:-2] in ("max_pool", "avg_pool"):
                window, counts_padding = pool_window(name, *rest), name.startswith("avg") and options[1]
                if counts_padding and any(padding) and window.before != window.after:
                    raise UnsupportedModelError(
                        "with ceil_mode it cannot count padding on open axes; fix their sizes"
                    )
                geometry = (window.kernel, window.strides, window.padding, window.dilation)
                return getattr(relax.op.nn, name)(
                    first, *geometry, count_include_pad=counts_padding and any(padding)
                )
        return None

    def finish(self) -> tvm.IRModule:
        self._load_constants(self._outputs)
        outputs = [self._builder.emit(self.env[node]) for node in self._outputs]
        return self._halves.attached(self._builder.finish(outputs))

    def _load_constants(self, nodes: Iterable[fx.Node]) -> None:
        """They are capture's own copies, so the module can share their memory."""
        for node in nodes:
            if node not in self.env:
                self.env[node] = relax.const(tvm.runtime.from_dlpack(getattr(self._module, node.target)))

    def _any_convolution(self, node: fx.Node) -> relax.Expr:
        data, weight, bias, strides, padding, dilation, transposed, extra, groups = self.retrieve_args(node)
        if not transposed:
            return self._convolution(node)
        window = Window(qnn.Type.of(weight).shape[2:], tuple(strides), (*padding, *padding), tuple(dilation))
        result = transposed_convolution(data, weight, window, extra, groups)
        return (
            result
            if bias is None
            else relax.op.add(result, relax.op.reshape(bias, [-1] + [1] * len(strides)))
        )

    def _interpolate(
        self, method: str, data: relax.Expr, size: list[Any], aligns_corners: bool, _factors: None
    ) -> relax.Expr:
        for extent in size if aligns_corners else ():  # TVM's loops are wrong for one pixel.
            self._builder.require(at_least(extent, 2))
        coordinates = "align_corners" if aligns_corners else "half_pixel"
        return relax.op.image.resize2d(
            data, size, method=method, coordinate_transformation_mode=coordinates, cubic_alpha=-0.75
        )

    def _put(self, data: relax.Expr, axis: int, positions: relax.Expr, slices: relax.Expr) -> relax.Expr:
        shape = qnn.Type.of(data).shape
        wanted = (*shape[:axis], *qnn.Type.of(positions).shape, *shape[axis + 1 :])
        return qnn.Put(axis)(data, positions, fitted(slices, wanted, self._builder.require))

    def _recurrence(self, gates: relax.Expr, state: relax.Expr, *arguments: Any) -> relax.Expr:
        weights, bias, scale, zero_point, kind, is_reversed, high = arguments
        layer = qnn.Recurrence(kind, is_reversed, scale.value.numpy(), zero_point.value.numpy(), high)
        shape = (layer.cell.states, qnn.Type.of(gates).shape[1], qnn.Type.of(weights).shape[1])
        return layer(gates, fitted(state, shape, self._builder.require), weights, bias)

    def _static(self, op: Callable[[Quantization], qnn.QnnOp]) -> Callable[[fx.Node], relax.Expr]:
        def convert(node: fx.Node) -> relax.Expr:
            data, scale, zero_point, *axes, low, high, dtype = self.retrieve_args(node)
            axis = axes[0] % data.ty.ndim if axes else None
            if axes:
                scale, zero_point = scale.value.numpy(), 0 if zero_point is None else zero_point.value.numpy()
            codes = Quantization.of(scale, zero_point, dtype_name(dtype), axis, low, high)
            return _to_int32(data, codes) if (op, dtype) == (qnn.Quantize, torch.int32) else op(codes)(data)

        return convert

    def _choose_parameters(
        self, data: relax.Expr, low: int, high: int, eps: float, _dtype: Any
    ) -> tuple[Any, ...]:
        emit = self.block_builder.emit
        scalars = [
            emit(scalar) for scalar in qnn.scale_and_zero_point(emit(qnn.ChooseParams(low, high, eps)(data)))
        ]
        results = tuple(
            emit(relax.op.astype(relax.op.reshape(scalar, [1]), dtype))
            for scalar, dtype in zip(scalars, ("float64", "int64"), strict=True)
        )
        self._chosen.update(zip(results, scalars, strict=True))
        return results

    def _scalars(self, *tensors: relax.Expr) -> list[relax.Expr]:
        return [
            self._chosen[tensor]
            if tensor in self._chosen
            else relax.op.reshape(relax.op.astype(tensor, "float32"), [])
            for tensor in tensors
        ]

    def _quantize_dynamically(
        self, data: relax.Expr, scale: relax.Expr, zero: relax.Expr, low: int, high: int, dtype: torch.dtype
    ) -> relax.Expr:
        return qnn.DynamicQuantize(dtype_name(dtype), low, high)(data, *self._scalars(scale, zero))

    def _dequantize_dynamically(
        self, data: relax.Expr, scale: relax.Expr, zero: relax.Expr, *_: Any
    ) -> relax.Expr:
        return qnn.DynamicDequantize()(data, *self._scalars(scale, zero))

    def _per_token(self, node: fx.Node) -> relax.Expr:
        data, scale, zero, low, high, dtype, *_ = self.retrieve_args(node)
        if node.target is decomposed.dequantize_per_token.default:
            return qnn.DynamicDequantize()(data, scale, zero)
        if node.args[2].target is aten.expand.default:  # The op broadcasts by itself.
            zero = self.env[node.args[2].args[0]]
        return qnn.DynamicQuantize(dtype_name(dtype), low, high)(data, scale, zero)

    def _integer_product(self, node: fx.Node) -> relax.Expr:
        left, right = node.args
        if right.target is aten.permute.default and right.args[0].op == "get_attr":
            return qnn.Dense(0, np.array(0, "int32"))(self.env[left], self.env[right.args[0]])
        return qnn.BatchMatmul(0, 0)(self.env[left], self.env[right])


def _dequantize_groups(
    codes: relax.Expr,
    scale: relax.Expr,
    zero: relax.Expr,
    low: int,
    high: int,
    dtype: torch.dtype,
    size: int,
    _output: torch.dtype,
) -> relax.Expr:
    parameters = Quantization.of(
        scale.value.numpy(), zero.value.numpy(), dtype_name(dtype), 1, low, high, size
    )
    return qnn.dequantize_op(parameters)(codes)


def _to_int32(data: relax.Expr, codes: Quantization) -> relax.Expr:
    """`qnn.quantize` clips in float32, which cannot hold the ends of this range."""
    inverse, zero = (
        qnn.constant(along(np.asarray(parameter), codes.axis, data.ty.ndim))
        for parameter in (np.float32(1) / codes.scale, codes.zero_point.astype("float64"))
    )
    steps = relax.op.where(relax.op.isnan(data), relax.const(0.0), relax.op.multiply(data, inverse))
    steps = relax.op.add(relax.op.astype(relax.op.round(steps), "float64"), zero)
    return relax.op.astype(relax.op.clip(steps, codes.low, codes.high), "int32")


def _bag(*arguments: Any) -> relax.Expr:
    *operands, takes_maximum = arguments
    return qnn.EmbeddingBag(takes_maximum)(*(operand for operand in operands if operand is not None))


def _grid_sample(
    data: relax.Expr, grid: relax.Expr, mode: int, padding: int, aligns_corners: bool
) -> relax.Expr:
    """TVM's op takes the two coordinates as channels, which its own converter overlooks."""
    method, outside = ("bilinear", "nearest")[mode], ("zeros", "border", "reflection")[padding]
    points = relax.op.permute_dims(grid, [0, 3, 1, 2])
    return relax.op.image.grid_sample(data, points, method, "NCHW", outside, aligns_corners)


def _upsample_nearest(data: relax.Expr, size: list[int], _factors: None) -> relax.Expr:
    """TVM's converter samples at pixel centres, which is PyTorch's "nearest-exact"."""
    return relax.op.image.resize2d(
        data,
        size,
        method="nearest_neighbor",
        coordinate_transformation_mode="asymmetric",
        rounding_method="floor",
    )
