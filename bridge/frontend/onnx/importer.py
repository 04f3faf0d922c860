"""TVM's ONNX importer, made to give straight-line dataflow, and to refuse what it would get wrong."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import onnx
import tvm
from onnx import numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from bridge.frontend import IMPORTING
from bridge.frontend.half_products import HalfProducts
from bridge.frontend.onnx import schemas
from bridge.frontend.onnx.context import Attributes, NodeContext, Value, require, type_of
from bridge.frontend.onnx.converters import CONVERTERS, FROM_TVM
from bridge.frontend.onnx.halves import Halves, half_among
from bridge.frontend.onnx.inputs import Shapes, dtype_name, example_axes, input_types
from bridge.frontend.onnx.open_values import OpenValue, fold
from bridge.frontend.onnx.reading import needed_nodes, spent_weights, standard_opset
from bridge.frontend.onnx.state import IS_LATER, NO_TIES, Ties
from bridge.passes.fold_constants import constant_value
from bridge.refusals import Refusal, reason_for, refuse_all
from bridge.relay_ops import qnn
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.dtypes import DTYPES, HALF_DTYPES
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.attributes import AXES, OUTPUTS
from bridge.relay_ops.ir.axes import with_allowed_examples
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.ir.rewriting import Builder, empty_module
from bridge.relay_ops.ir.state import State
from bridge.relay_ops.sizes import is_open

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
_BY_VALUES = "its shape or options depend on an input's values"
Scope = dict[str, Value]


@dataclass(frozen=True)
class Imported:
    mod: tvm.IRModule
    """Float ops between quantize and dequantize; the integer ops are formed later."""
    tensors: dict[str, relax.Var]
    """The variable that holds each computed ONNX tensor. That of a 16-bit float may be float32."""


def import_model(
    model: onnx.ModelProto, input_shapes: Shapes | None, ties: Ties = NO_TIES, stage: int = 0
) -> Imported:
    """With `ties`, it is one phase of the model."""
    with IMPORTING:
        importer = Importer(model.graph, input_types(model.graph, input_shapes), ties, stage)
        mod = with_allowed_examples(importer.from_onnx(model.graph, standard_opset(model)))
    graph = Graph(mod)
    live = {node.expr for node in (*graph.parameters, *graph.nodes)}
    variables = {
        name: value if value in live else importer.halves.wide.get(value)
        for name, value in importer.scope.items()
        if isinstance(value, relax.Var)
    }
    return Imported(mod, {name: value for name, value in variables.items() if value in live})


class _Emitter:
    """Stands in for the BlockBuilder of TVM's converters, whose `emit` would mangle the layers' names."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def emit(self, value: relax.Expr) -> relax.Expr:
        is_call = isinstance(value, relax.Call | relax.TupleGetItem)
        return self._builder.emit(value).expr if is_call else value

    normalize = emit

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedModelError(_BY_VALUES)


def _require_plain(node: Node, _builder: Builder) -> None:
    value = node.call
    is_op = not isinstance(value, relax.Call) or (
        isinstance(value.op, tvm.ir.Op) and "call_" not in value.op.name
    )
    require(is_op and _has_shape(value.ty), _BY_VALUES)


class Importer(onnx_frontend.ONNXGraphImporter):
    def __init__(self, graph: onnx.GraphProto, declared: dict[str, qnn.Type], ties: Ties, stage: int) -> None:
        super().__init__({}, {}, sanitize=False)
        inputs, known = ties.split(declared, stage)
        halves = {name: inputs[name].dtype for name in ties.outputs if inputs[name].dtype in HALF_DTYPES}
        parameters = [
            relax.Var(name, relax.TensorType(shape, "float32" if name in halves else dtype))
            for name, (shape, dtype) in inputs.items()
        ]
        self._ties, self._state = ties, {var.name: var for var in parameters if var.name in ties.outputs}
        self._returned = [output for output in graph.output if output.name not in ties.outputs.values()]
        mod = empty_module(parameters, returns_tuple=len(self._returned) + len(self._state) != 1)
        if examples := example_axes(inputs, ties.outputs):
            AXES.set(mod, examples)
        if self._state:
            State(len(self._state), tuple(self._state), stage).attach(mod)
            if len(self._returned) == 1:
                OUTPUTS.set(mod, 0)
        self._half_products = HalfProducts()
        self._builder = Builder(Graph(mod), [_require_plain, self._half_products])
        self.bb = _Emitter(self._builder)
        self.scope: Scope = {name: self._as_value(var) for name, var in zip(inputs, parameters, strict=True)}
        self._constants: dict[int, relax.Expr] = {}
        self._refusals: list[Refusal] = []
        self.halves = Halves(self)
        self.scope |= known | {name: self.halves.narrowed(self.scope[name], halves[name]) for name in halves}

    def require(self, condition: Condition) -> None:
        self._builder.require(condition)

    def emit(self, value: Value) -> relax.Expr:
        if isinstance(value, np.ndarray):
            require(str(value.dtype) in DTYPES, f"{value.dtype} tensors are not supported")
            if id(value) not in self._constants:  # Weights that the file shares stay shared.
                self._constants[id(value)] = qnn.constant(value)
                weakref.finalize(value, self._constants.pop, id(value))
            return self._constants[id(value)]
        require(value is not None, "an input is missing")
        return self.bb.emit(value.as_tensor() if isinstance(value, OpenValue) else value)

    def known(self, value: Value) -> np.ndarray | None:
        if not isinstance(value, relax.Var):
            return None if isinstance(value, OpenValue) else value
        return constant_value(self._builder.emit(value))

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
        nodes = needed_nodes(graph)
        for node, spent in zip(nodes, spent_weights(graph, nodes), strict=True):
            self._run([self._ties.replaced.get(node.output[0], node)], self.scope, opset, _layer_of(node))
            for name in spent:  # The module has its own copy by now.
                del self.scope[name]
        outputs = [self._output(output) for output in self._returned if not self._refusals]
        outputs += [self._next_state(name) for name in self._state if not self._refusals]
        refuse_all(self._refusals)
        return self._half_products.attached(self._builder.finish(list(map(self._builder.emit, outputs))))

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

    def _next_state(self, name: str) -> relax.Expr | None:
        old, output = self._state[name], self._ties.outputs[name]
        self._builder.layer = output
        try:
            new = self.scope.get(output)
            require(new is not None, "nothing computes it; export the model again")
            if self._ties.is_merged and isinstance(new, np.ndarray) and not new.size:
                return old  # So a merged decoder says that a cache stays as it was.
            (shape, dtype), found = type_of(old), type_of(new := self.emit(self.halves.widened(new)))
            pairs = list(zip(shape, found.shape, strict=False))
            fits = (len(shape), dtype) == (len(found.shape), found.dtype)
            require(
                fits and all(is_open(own) or own == extent for own, extent in pairs),
                f"it is {found.dtype} {list(found.shape)}, and so cannot be the next {name!r}, which is {dtype} "
                f"{list(shape)}; leave an axis that grows open",
            )
        except UnsupportedModelError as error:
            self._refuse(output, "state", reason_for(error))
            return None
        return new

    def _run(self, nodes: Sequence[onnx.NodeProto], scope: Scope, opset: int, layer: str = "") -> None:
        """Convert the nodes. After a refusal go on, so that the error can list every one."""
        for node in nodes:
            name = layer or _layer_of(node)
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
                self._builder.layer = name
                results = self._results(node, op_type, inputs, scope, opset, name)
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
            sizes = (
                ", or on an open size; use Where, or fix the size" if self._builder.is_open else "; use Where"
            )
            if node.input[0] == IS_LATER:
                sizes = ", as a merged decoder does; import it with state=True, or --state"
            require(isinstance(inputs[0], np.ndarray), f"it branches on an input's values{sizes}")
            branch = attrs["then_branch" if inputs[0].item() else "else_branch"]
            inner = scope | _weights(branch)
            self._run(needed_nodes(branch), inner, opset)
            return [inner.get(output.name) for output in branch.output]
        if (empty := schemas.empty_outputs(node, inputs, opset)) is not None:
            return empty
        to, run = dtype_name(dict(attrs).get("to", 0)), functools.partial(schemas.evaluate, node, opset=opset)
        if schema and (folded := fold(op_type, inputs, to, run)) is not None:
            return folded
        is_constant = all(isinstance(value, np.ndarray | None) for value in inputs)
        if is_constant and op_type in ("Div", "Mod"):
            require(inputs[1].dtype.kind not in "iu" or inputs[1].all(), "it divides an integer by zero")
        if is_constant and schema and not op_type.startswith(_NEVER_FOLDED):
            return schemas.evaluate(node, inputs, opset)
        require(self._can_convert(op_type, opset), "no converter")
        self._half_products.dtype = half_among(inputs)
        results = self._computed(node, op_type, self.halves.operands(op_type, inputs), attrs, opset, layer)
        return self.halves.results(op_type, attrs, inputs, results)

    def _computed(
        self,
        node: onnx.NodeProto,
        op_type: str,
        inputs: list[Value],
        attrs: Attributes,
        opset: int,
        layer: str,
    ) -> list[Value]:
        schema = schemas.schema_of(op_type, opset)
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
        if isinstance(value, np.ndarray | OpenValue | None):
            return value
        value = self.emit(value)
        if (
            isinstance(value.ty, relax.TensorType)
            and 0 in (shape := type_of(value).shape)
            and not is_open(*shape)
        ):
            return np.empty(*type_of(value))  # An empty tensor is a constant.
        return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else value


def _layer_of(node: onnx.NodeProto) -> str:
    return str(node.name or node.output[0])


def _has_shape(ty: tvm.ir.Type) -> bool:
    if isinstance(ty, relax.TupleType):
        return all(map(_has_shape, ty.fields))
    return isinstance(getattr(ty, "shape", None), relax.ShapeExpr)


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
