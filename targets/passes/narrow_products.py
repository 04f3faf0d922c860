"""Give a float product 16-bit operands where the source's had them, so that it can run on tensor cores."""

import numpy as np
import tvm
from tvm import relax

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import HALF_DTYPES
from bridge.relay_ops.ir.attributes import HALF_PRODUCTS
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder, rewrite, with_attrs
from bridge.relay_ops.traits import Trait
from bridge.targets.backend import Backend
from bridge.targets.kernel.problems import Convolution, problem_of


def narrow_products(mod: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    layers = HALF_PRODUCTS.get(mod, {})
    narrowed: dict[tuple[Node, str], relax.Expr] = {}

    def narrow(node: Node, builder: Builder) -> relax.Expr | None:
        dtype = layers.get(node.layer)
        if dtype not in HALF_DTYPES or not node.has(Trait.PRODUCT) or node.inputs[0].dtype != "float32":
            return None
        if not backend.anchors(node) or (
            isinstance(conv := problem_of(node), Convolution) and conv.is_depthwise
        ):
            return None

        def operand(source: Node) -> relax.Expr:
            if (source, dtype) not in narrowed:
                narrowed[source, dtype] = builder.emit(_narrowed(source, dtype)).expr
            return narrowed[source, dtype]

        if isinstance(node.qnn, qnn.BlockDense):
            return node.on(operand(node.inputs[0]), node.inputs[1].expr)
        return with_attrs(node, list(map(operand, node.inputs)), out_dtype="float32")

    return rewrite(mod, narrow) if any(layers.values()) else mod


def _narrowed(source: Node, dtype: str) -> relax.Expr | np.ndarray:
    if isinstance(source.qnn, qnn.Widen) and source.inputs[0].dtype == dtype:
        return source.inputs[0].expr
    return qnn.Narrow(dtype).reference(source.data) if source.is_constant else qnn.Narrow(dtype)(source.expr)
