"""TVM's ONNX importer, made to give static straight-line dataflow, and to refuse what it would get wrong."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from bridge.frontend import IMPORTING
from bridge.frontend.onnx import schemas
from bridge.frontend.onnx.context import Attributes, NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters import CONVERTERS, FROM_TVM
from bridge.frontend.onnx.inputs import dtype_name, input_types
from bridge.frontend.onnx.reading import needed_nodes, spent_weights, standard_opset
from bridge.refusals import Refusal, reason_for, refuse_all
from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import DTYPES
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.graph import Builder, Graph

_NEVER_FOLDED = (
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "Random",
    "Bernoulli",
    "Multinomial",
    "Loop",
    "Scan",
    "Sequence",
    "Optional",
)
_WITHOUT_EFFECT = {
    "kernel_shape",
    "momentum",
    "num_outputs",
    "ratio",
    "round_mode",
    "saturate",
    "seed",
    "stash_type",
}
"""Attributes that repeat what the operands say, or that matter only to training or to float8."""
Scope = dict[str, Value]


@dataclass(frozen=True)
class Imported:
    mod: tvm.IRModule
    """Float ops between quantize and dequantize; the integer ops are formed later."""
    tensors: dict[str, relax.Var]
    """The variable that holds each computed ONNX tensor."""


def import_model(model: onnx.ModelProto, input_shapes: Mapping[str, Sequence[int]] | None) -> Imported:
    importer = Importer(input_types(model.graph, input_shapes))
    with IMPORTING:
        mod = importer.from_onnx(model.graph, standard_opset(model))
    # TVM's builder mangles names, so bind everything again under the names of the ONNX nodes.
    graph = Graph(mod)
    builder = Builder(graph)
    new = {parameter.expr: parameter.expr for parameter in graph.parameters}
    for node in graph.nodes:
        value = node.on(*(new.get(operand.expr, operand.expr) for operand in node.inputs))
        new[node.expr] = builder.emit(value, importer.layers.get(node.expr, "")).expr
    mod = builder.finish([builder.emit(new.get(output.expr, output.expr)) for output in graph.outputs])
    variables = {name: value for name, value in importer.scope.items() if isinstance(value, relax.Var)}
    return Imported(mod, {name: new[value] for name, value in variables.items() if value in new})


class Importer(onnx_frontend.ONNXGraphImporter):
    def __init__(self, inputs: dict[str, qnn.Type]) -> None:
        super().__init__({}, {}, sanitize=False)
        self._inputs = {
            name: relax.Var(name, relax.TensorType(*input_type)) for name, input_type in inputs.items()
        }
        self.scope: Scope = {name: self._as_value(var) for name, var in self._inputs.items()}
        self.layers: dict[relax.Var, str] = dict.fromkeys(self._inputs.values(), "")
        self._constants: dict[int, relax.Expr] = {}
        self._refusals: list[Refusal] = []

    def emit(self, value: Value) -> relax.Expr:
        if isinstance(value, np.ndarray):
            require(str(value.dtype) in DTYPES, f"{value.dtype} tensors are not supported")
            if id(value) not in self._constants:  # Weights that the file shares stay shared.
                self._constants[id(value)] = qnn.constant(value)
                weakref.finalize(value, self._constants.pop, id(value))
            return self._constants[id(value)]
        require(value is not None, "an input is missing")
        return self.bb.emit(value) if isinstance(value, relax.Call | relax.TupleGetItem) else value

    def known(self, value: Value) -> np.ndarray | None:
        if not isinstance(value, relax.Var):
            return value
        call = self.bb.lookup_binding(value)
        if not isinstance(call, relax.Call) or call.op.name != qnn.Dequantize.name:
            return None
        is_constant = isinstance(call.args[0], tvm.ir.GenericConst)
        return qnn.Dequantize.from_call(call).reference(call.args[0].value.numpy()) if is_constant else None

    def convert(self, ctx: NodeContext) -> list[Value]:
        result = CONVERTERS.get(ctx.op_type, self.convert_by_tvm)(ctx)
        return [self._as_value(value) for value in (result if isinstance(result, list) else [result])]

    def convert_by_tvm(self, ctx: NodeContext) -> Value:
        inputs = onnx_frontend.onnx_input(None if value is None else self.emit(value) for value in ctx.inputs)
        ctx.attrs["tvm_custom"] = {"name": ctx.op_type, "num_outputs": len(ctx.outputs)}
        result = self.emit(self._convert_operator(ctx.op_type.split(".")[-1], inputs, ctx.attrs, ctx.opset))
        if isinstance(result, relax.Tuple):
            return list(result.fields)
        is_tuple = isinstance(result.ty, relax.TupleType)
        return [relax.TupleGetItem(result, i) for i in range(len(result.ty.fields))] if is_tuple else result

    def from_onnx(self, graph: onnx.GraphProto, opset: int) -> tvm.IRModule:
        self.scope |= _weights(graph)
        with self.bb.function("main", list(self._inputs.values())):
            with self.bb.dataflow():
                nodes = needed_nodes(graph)
                for node, spent in zip(nodes, spent_weights(graph, nodes), strict=True):
                    self._run([node], self.scope, opset)
                    for name in spent:  # The module has its own copy by now.
                        del self.scope[name]
                outputs = [self._output(output) for output in graph.output if not self._refusals]
                is_one = len(outputs) == 1 and not self._refusals
                result = self.bb.emit_output(outputs[0] if is_one else [] if self._refusals else outputs)
            self.bb.emit_func_output(result)
        # Raised out here, because a builder that is left inside a block complains on stderr.
        refuse_all(self._refusals)
        return self.bb.get()

    def _refuse(self, layer: str, op_type: str, reason: str) -> None:
        self._refusals.append(Refusal(layer, op_type, reason))

    def _output(self, output: onnx.ValueInfoProto) -> relax.Expr | None:
        value, stated = self.scope.get(output.name), dtype_name(output.type.tensor_type.elem_type)
        if value is None:
            self._refuse(output.name, "output", "nothing computes it; export the model again")
        elif stated not in (*DTYPES, "unknown") or type_of(value).dtype not in DTYPES:
            self._refuse(output.name, "output", f"{stated} cannot be returned; dequantize it in the model")
        else:
            return self.emit(value)
        return None

    def _run(self, nodes: Sequence[onnx.NodeProto], scope: Scope, opset: int, layer: str = "") -> None:
        """Convert the nodes. After a refusal go on, so that the error can list every one."""
        for node in nodes:
            name = layer or node.name or node.output[0]
            op_type = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
            missing = [input_name for input_name in node.input if input_name and input_name not in scope]
            if missing:
                if not self._can_convert(op_type, opset):
                    self._refuse(name, op_type, "no converter")
                elif not self._refusals:
                    self._refuse(name, op_type, f"nothing computes its input {missing[0]!r}")
                continue
            inputs = [scope.get(input_name) for input_name in node.input]
            try:
                results = self._results(node, op_type, inputs, scope, opset, name)
                self._assign_layer(results, name)
            except Exception as error:  # TVM's converters raise anything at what they do not expect.
                self._refuse(name, op_type, reason_for(error))
                types = schemas.output_types(node, inputs, opset)
                usable = {
                    key: output_type for key, output_type in types.items() if output_type.dtype in DTYPES
                }
                scope |= {key: self.emit(relax.op.zeros(*output_type)) for key, output_type in usable.items()}
                continue
            scope |= {
                key: result
                for key, result in zip(node.output, results, strict=False)
                if key and result is not None
            }

    def _can_convert(self, op_type: str, opset: int) -> bool:
        schema = schemas.schema_of(op_type, opset)
        has_converter = op_type in CONVERTERS or op_type in FROM_TVM or op_type in ("Constant", "If")
        return has_converter or (schema is not None and schemas.has_expansion(schema))

    def _results(
        self, node: onnx.NodeProto, op_type: str, inputs: list[Value], scope: Scope, opset: int, layer: str
    ) -> list[Value]:
        attrs = Attributes({attribute.name: _attribute(attribute) for attribute in node.attribute})
        schema = schemas.schema_of(op_type, opset)
        if op_type == "If":
            require(isinstance(inputs[0], np.ndarray), "it branches on an input's values; use Where")
            branch = attrs["then_branch" if inputs[0].item() else "else_branch"]
            inner = scope | _weights(branch)
            self._run(needed_nodes(branch), inner, opset)
            return [inner.get(output.name) for output in branch.output]
        if (empty := schemas.empty_outputs(node, inputs, opset)) is not None:
            return empty
        is_constant = all(isinstance(value, np.ndarray | None) for value in inputs)
        if is_constant and op_type in ("Div", "Mod"):
            require(inputs[1].dtype.kind not in "iu" or inputs[1].all(), "it divides an integer by zero")
        if is_constant and schema and not op_type.startswith(_NEVER_FOLDED):
            return schemas.evaluate(node, inputs, opset)
        require(self._can_convert(op_type, opset), "no converter")
        # TVM accumulates float16 in float16, so its results are far from ONNX Runtime's.
        is_half = any(isinstance(value, relax.Var) and type_of(value).dtype == "float16" for value in inputs)
        require(
            op_type == "Cast" or not is_half,
            "float16 arithmetic is not supported; export the model in float32",
        )
        if op_type not in CONVERTERS and op_type not in FROM_TVM:
            function = schemas.expansion(node, inputs, schema)
            inner = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
            self._run(function.node, inner, function.opset_import[0].version, layer)
            return [inner.get(key) for key in function.output]

        results = self.convert(NodeContext(self, op_type, inputs, attrs, opset, node.output))
        usual = schemas.defaults(schema) if schema else {}
        ignored = sorted(key for key in attrs.unread - _WITHOUT_EFFECT if attrs[key] != usual.get(key, 0))
        require(not ignored, f"its attribute {', '.join(ignored)} is not supported")
        require(not any(node.output[len(results) :]), f"only its first {len(results)} outputs are supported")
        if op_type not in CONVERTERS:
            expected = schemas.output_types(node, inputs, opset)
            for key, found in zip(node.output, map(type_of, results), strict=False):
                require(expected.get(key, found) == found, f"TVM gives its output {key!r} the wrong type")
        return results

    def _as_value(self, value: Value) -> Value:
        """A converter's result as a variable, or as an array if it is constant."""
        if value is None or isinstance(value, np.ndarray):
            return value
        value = self.emit(value)
        if _is_static(value.ty) and 0 in type_of(value).shape:  # An empty tensor is a constant.
            return np.empty(*type_of(value))
        return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else value

    def _assign_layer(self, results: list[Value], layer: str) -> None:
        """Name the new bindings after their node, and check that each is a plain op of static shape."""
        pending = [result for result in results if isinstance(result, relax.Var)]
        while pending:
            var = pending.pop()
            if var not in self.layers:
                self.layers[var] = layer
                value = self.bb.lookup_binding(var)
                require(
                    value is not None and _is_plain(value), "its shape or options depend on an input's values"
                )
                pending.extend(relax.analysis.free_vars(value))


def _is_static(ty: tvm.ir.Type) -> bool:
    if isinstance(ty, relax.TupleType):
        return all(map(_is_static, ty.fields))
    shape = getattr(ty, "shape", None)
    return isinstance(shape, relax.ShapeExpr) and all(isinstance(n, tvm.tirx.IntImm) for n in shape.values)


def _is_plain(value: relax.Expr) -> bool:
    is_op = not isinstance(value, relax.Call) or (
        isinstance(value.op, tvm.ir.Op) and "call_" not in value.op.name
    )
    return is_op and _is_static(value.ty)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(value) if isinstance(value, list) else value


def _weights(graph: onnx.GraphProto) -> Scope:
    weights = {}
    for tensor in graph.initializer:
        try:
            weights[tensor.name] = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            raise UnsupportedModelError(
                f"the data of {tensor.name!r} is damaged; export or copy again"
            ) from None
    return weights
