"""Note which layers multiply in a 16-bit float. The module computes them in float32, but a backend need not."""

import tvm

from bridge.relay_ops.ir.attributes import HALF_PRODUCTS
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.rewriting import Builder
from bridge.relay_ops.traits import Trait


class HalfProducts:
    """A rule for an importer's builder. It changes nothing."""

    def __init__(self) -> None:
        self.dtype = ""
        """The 16-bit float of the source's op that is being converted, if it has one."""
        self._layers: dict[str, str] = {}

    def __call__(self, node: Node, _builder: Builder) -> None:
        if node.has(Trait.PRODUCT) and self._layers.setdefault(node.layer, self.dtype) != self.dtype:
            self._layers[node.layer] = ""

    def attached(self, mod: tvm.IRModule) -> tvm.IRModule:
        if layers := {layer: dtype for layer, dtype in self._layers.items() if dtype}:
            HALF_PRODUCTS.set(mod, layers)
        return mod
