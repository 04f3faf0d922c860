"""What `sort`, `argsort` and `topk` ask of any backend. Equal elements keep their order."""

from tvm import tirx

from bridge.relay_ops import sizes
from bridge.relay_ops.ir.graph import Node
from bridge.targets.kernel.code import Expr, index
from bridge.targets.kernel.writer import any_size

_INFINITY = 0x7FF << 52
"""As the bits of a float64."""


class Sorting:
    def __init__(self, node: Node) -> None:
        self.given, attrs = node.inputs[0], node.attrs
        self.axis = int(attrs.axis) % len(self.given.shape)
        self.descending = bool(attrs.largest if node.op == "topk" else attrs.descending)
        wanted = {"sort": "values", "argsort": "indices"}.get(node.op) or str(attrs.ret_type)
        kinds = ["values", "indices"] if wanted == "both" else [wanted]
        types = node.expr.ty.fields if wanted == "both" else [node.expr.ty]
        self.shape = tuple(map(sizes.from_tir, types[0].shape))
        """That of each result."""
        self.data = tirx.decl_buffer(any_size(self.given.shape), self.given.dtype, "data")
        self.results = {
            kind: tirx.decl_buffer(any_size(self.shape), str(each.dtype), kind)
            for kind, each in zip(kinds, types, strict=True)
        }

    def function(self, body: tirx.Stmt) -> tirx.PrimFunc:
        axes = map(sizes.variable, sorted(sizes.axes_in(*self.given.shape)))
        return tirx.PrimFunc([self.data, *axes, *self.results.values()], body)


def rank(element: Expr) -> Expr:
    """An integer in the same order, with NaN the largest. TVM rewrites comparisons as if there were no NaN."""
    if not str(element.ty).startswith("float"):
        return element.astype("int8") if str(element.ty) == "bool" else element
    bits = tirx.reinterpret("int64", element.astype("float64"))
    size = bits & index(2**63 - 1)
    return tirx.Select(size > index(_INFINITY), index(_INFINITY + 1), tirx.Select(bits < 0, -size, size))
