"""From a captured graph to Relax, by TVM's own PyTorch converters wherever they serve."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import tvm
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from bridge.frontend.pytorch.capture import Capture
from bridge.frontend.pytorch.values import dtype_name
from bridge.refusals import Refusal, reason_for, refuse_all
from bridge.relay_ops import qnn
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir import attributes
from bridge.relay_ops.ir.graph import Builder, Graph
from bridge.relay_ops.quantization import Quantization, along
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
            importer.env[node] = tree_map_only(torch.Tensor, _variable, node.meta["val"])
    refuse_all(refusal for refusal, _ in refusals)
    return importer.finish(), importer.env


def _variable(like: torch.Tensor, name: str = "") -> relax.Var:
    return relax.Var(name, relax.TensorType(tuple(like.shape), dtype_name(like.dtype)))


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
            node: _variable(node.meta["val"], node.meta["layer"])
            for node in graph.find_nodes(op="placeholder")
        }
        self.env.update(inputs)
        self._outputs = graph.output_node().args[0]
        parameters = list(inputs.values())
        body = parameters[0] if isinstance(captured.structure, int) else relax.Tuple(parameters)
        main = relax.Function(parameters, relax.BlockBuilder().normalize(body))
        mod = tvm.IRModule({"main": main.with_attr("global_symbol", "main")})
        attributes.OUTPUTS.set(mod, captured.structure)
        if captured.signature is not None:
            attributes.ARGUMENTS.set(mod, captured.signature)
        self._builder = Builder(Graph(mod))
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
            "convolution.default": self._any_convolution,
            "fmod.Tensor": call(relax.op.mod),
            "amax.default": call(relax.op.max),
            "amin.default": call(relax.op.min),
            "prod.dim_int": self._prod,
            "upsample_nearest2d.vec": call(_upsample_nearest),
        }

    def convert(self, node: fx.Node) -> None:
        for tensor in tree_leaves([source.meta["val"] for source in (node, *node.all_input_nodes)]):
            if dtype_name(tensor.dtype) not in _DTYPES:
                raise UnsupportedModelError(f"{tensor.dtype} is not supported; use float32")
        self._load_constants(node.all_input_nodes)
        self._builder.layer = node.meta["layer"]
        result = self.convert_map[node.target.__name__](node)
        self.env[node] = result if isinstance(result, tuple) else self.block_builder.emit(result)
        expected = node.meta["val"]
        if isinstance(expected, torch.Tensor):
            found = qnn.Type.of(self.env[node])
            if found != (tuple(expected.shape), dtype_name(expected.dtype)):
                raise UnsupportedModelError(
                    f"TVM gives {found.dtype} {list(found.shape)} where PyTorch gives "
                    f"{expected.dtype} {list(expected.shape)}"
                )

    def finish(self) -> tvm.IRModule:
        self._load_constants(self._outputs)
        return self._builder.finish([self._builder.emit(self.env[node]) for node in self._outputs])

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


def _to_int32(data: relax.Expr, codes: Quantization) -> relax.Expr:
    """`qnn.quantize` clips in float32, which cannot hold the ends of this range."""
    inverse, zero = (
        qnn.constant(along(np.asarray(parameter), codes.axis, data.ty.ndim))
        for parameter in (np.float32(1) / codes.scale, codes.zero_point.astype("float64"))
    )
    steps = relax.op.where(relax.op.isnan(data), relax.const(0.0), relax.op.multiply(data, inverse))
    steps = relax.op.add(relax.op.astype(relax.op.round(steps), "float64"), zero)
    return relax.op.astype(relax.op.clip(steps, codes.low, codes.high), "int32")


def _upsample_nearest(data: relax.Expr, size: list[int], _factors: None) -> relax.Expr:
    """TVM's converter samples at pixel centres, which is PyTorch's "nearest-exact"."""
    return relax.op.image.resize2d(
        data,
        size,
        method="nearest_neighbor",
        coordinate_transformation_mode="asymmetric",
        rounding_method="floor",
    )
