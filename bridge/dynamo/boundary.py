"""A part as a model of its own: how its inputs and results cross to and from a `CompiledModel`.

Tensors cross with their axes in the order of their memory, so channels-last needs no copy and results get PyTorch's
strides. A size that is no input's axis crosses as the length of a tensor that nothing reads.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from bridge.dynamo.facts import Extent, Layout, facts
from bridge.runtime.model import CompiledModel

Order = tuple[int, ...] | None
"""None leaves the axes as they are."""


class Boundary:
    def __init__(self, graph: fx.Graph, frozen: Collection[fx.Node]) -> None:
        self._graph, self._inputs = graph, graph.find_nodes(op="placeholder")
        self.weights = [at for at, node in enumerate(self._inputs) if node in frozen]
        """Their positions among the part's inputs."""
        varying = {at: facts(node) for at, node in enumerate(self._inputs) if node not in frozen}
        layouts = {at: found.layout for at, found in varying.items() if found.layout}
        self._tensors = [(at, _order(layout)) for at, layout in layouts.items()]
        self._shapes = [[layout.shape[axis] for axis in layout.order] for layout in layouts.values()]
        self._sizes = {at: found.integer for at, found in varying.items() if found.integer is not None}
        self._carried = [
            at for at, size in self._sizes.items() if not any(size in shape for shape in self._shapes)
        ]
        self._shapes += [[self._sizes[at]] for at in self._carried]
        self._orders = [_order(facts(node).layout) for node in graph.output_node().args[0]]
        self._restoring = [(index, _inverse(order)) for index, order in enumerate(self._orders) if order]

    def description(self) -> str:
        """All that decides the compiled model, but for the weights."""
        code = self._graph.python_code("self").src
        return repr(
            (code, self.weights, [(facts(node).layout, facts(node).integer) for node in self._graph.nodes])
        )

    def inputs(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        tensors = [arguments[at].permute(order) if order else arguments[at] for at, order in self._tensors]
        return tensors + [torch.empty(arguments[at], dtype=torch.uint8) for at in self._carried]

    def run(self, model: CompiledModel, arguments: Sequence[Any]) -> list[torch.Tensor]:
        outputs = model.run_flat(self.inputs(arguments))
        for index, order in self._restoring:
            outputs[index] = outputs[index].permute(order).detach()  # Autograd must not take it for a view.
        return outputs

    def has_empty_axis(self, arguments: Sequence[Any]) -> bool:
        """An open axis cannot be imported from such an example."""
        pairs = zip(self._shapes, self.inputs(arguments), strict=True)
        return any(
            isinstance(extent, str) and not x.shape[at]
            for shape, x in pairs
            for at, extent in enumerate(shape)
        )

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        dims: dict[Extent, Any] = {}
        for extent in (extent for shape in self._shapes for extent in shape if isinstance(extent, str)):
            dims.setdefault(extent, torch.export.Dim(f"size{len(dims)}"))
        return tuple(
            {at: dims[size] for at, size in enumerate(shape) if size in dims} for shape in self._shapes
        )

    def as_model(self, arguments: Sequence[Any]) -> fx.GraphModule:
        """It takes `inputs` and holds the weights. Each node is a layer, so that refusals name nodes."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        given = [graph.placeholder(f"given_{index}") for index in range(len(self._shapes))]
        for node, (at, order) in zip(given, self._tensors, strict=False):
            copies[self._inputs[at]] = (
                graph.call_method("permute", (node, _inverse(order))) if order else node
            )
        for at, size in self._sizes.items():
            node, shape = next(pair for pair in zip(given, self._shapes, strict=True) if size in pair[1])
            copies[self._inputs[at]] = graph.call_method("size", (node, shape.index(size)))
        copies |= {self._inputs[at]: graph.get_attr(f"weight_{at}") for at in self.weights}
        written = {storage for node in self._graph.nodes for storage in facts(node).writes}
        for node in self._graph.nodes:
            if node.op.startswith("call"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {"custom": {"layer": node.name}}
                found = facts(node)
                # The importer's inputs have no gaps, so a `reshape` that copies in PyTorch may be a view there.
                if found.layout and found.storages & written and not (found.is_view or found.writes):
                    is_new = not any(
                        found.storages & facts(source).storages for source in node.all_input_nodes
                    )
                    copies[node] = graph.call_method("clone", (copies[node],)) if is_new else copies[node]
        results = zip(self._graph.output_node().args[0], self._orders, strict=True)
        graph.output(
            tuple(
                graph.call_method("permute", (copies[y], order)) if order else copies[y]
                for y, order in results
            )
        )
        return fx.GraphModule({f"weight_{at}": arguments[at] for at in self.weights}, graph).eval()


def _order(layout: Layout | None) -> Order:
    assert layout is not None
    return None if list(layout.order) == sorted(layout.order) else layout.order


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))
