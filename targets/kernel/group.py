"""The ops that share one kernel."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from bridge.relay_ops.ir.graph import Graph, Node, options_of
from bridge.relay_ops.sizes import axes_in
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Apply, Load, Result, Term, loads, walk

_COMPARED = 64
"""Elements. Larger constants are seldom equal."""


@dataclass(frozen=True)
class Group:
    """One kernel. It stores `result` as the tensor `root`."""

    root: Node
    result: Term
    anchor: Node | None = None
    operands: tuple[Term, ...] = ()
    """The anchor's inputs."""
    before: Group | None = None
    """In attention: the group that gives the `Result` in the first operand, and whose root is never stored."""
    is_rounded: bool = False
    """Whether the model reads what it computes only to quantize that to 8 bits."""

    @property
    def chain(self) -> list[Group]:
        """In the order of their work, which ends with this one."""
        return [*self.before.chain, self] if self.before else [self]

    @property
    def terms(self) -> list[Term]:
        return [term for group in self.chain for term in (*group.operands, group.result)]

    @property
    def inputs(self) -> list[Node]:
        found = (load.source for term in self.terms for load in loads(term))
        return list(dict.fromkeys(source for source in found if isinstance(source, Node)))

    @property
    def nodes(self) -> list[Node]:
        """The fused ops, the anchors first."""
        anchors = [group.anchor for group in self.chain if group.anchor]
        parts = (part for term in self.terms for part in walk(term) if isinstance(part, Apply))
        applied = [node for part in parts for node in (*part.covers, part.node)]
        return list(dict.fromkeys([*anchors, *applied] or [self.root]))

    @property
    def axes(self) -> list[str]:
        """The open axes whose sizes the kernel needs."""
        tensors = [self.root, *self.inputs]
        tensors += [
            each for group in self.chain if group.anchor for each in (group.anchor, *group.anchor.inputs)
        ]
        layouts = [load.layout for term in self.terms for load in loads(term)]
        extents = [part for layout in layouts for mode in (*layout.modes, [layout.start]) for part in mode]
        return sorted(axes_in(*extents, *(extent for tensor in tensors for extent in tensor.shape)))

    @property
    def likeness(self) -> Hashable:
        """Equal for groups that get the same kernel and constants, as layers with no weights do. None if unknown."""
        inputs, known = {node: number for number, node in enumerate(self.inputs)}, dict[Term, int]()
        parts: list[Hashable] = [self.root.shape, self.root.dtype, self.is_rounded]
        for part in (part for term in self.terms for part in walk(term, set(known))):
            known[part] = len(known)
            if isinstance(part, Apply) and not part.covers:
                parts.append((_call(part.node), *(known[each] for each in (*part.operands, *part.constants))))
            elif isinstance(part, Load) and isinstance(source := part.source, Node):
                parts.append((inputs[source], source.shape, source.dtype, part.layout))
            elif (
                isinstance(part, Load)
                and isinstance(array := part.source, np.ndarray)
                and array.size <= _COMPARED
            ):
                parts.append((array.tobytes(), array.shape, array.dtype, part.layout))
            elif isinstance(part, Result):
                parts.append(part.dtype)
            else:
                return None
        anchors = [_call(group.anchor) for group in self.chain if group.anchor]
        return *parts, *anchors, *(known[term] for term in self.terms)

    @property
    def is_reshape(self) -> bool:
        """Whether the result is all of a stored tensor, in order, so that it needs no kernel."""
        load = self.result
        if self.anchor or not isinstance(load, Load) or not isinstance(load.source, Node):
            return False
        return load.layout == Layout.contiguous(load.source.size)

    def __str__(self) -> str:
        ops = " ".join(node.op for node in self.nodes)
        return f"{self.nodes[0].layer!r}: {ops} -> {self.root.dtype}{list(self.root.shape)}"


def _call(node: Node) -> Hashable:
    operands = tuple((each.shape, each.dtype, each.is_constant) for each in node.inputs)
    return node.op, options_of(node.call), node.shape, node.dtype, operands


Step = TypeVar("Step")


@dataclass(frozen=True)
class Partition(Generic[Step]):
    """A graph as the steps that compute its outputs, in order. A bare node is an op that TVM lowers."""

    graph: Graph
    steps: tuple[Step | Node, ...]

    def script(self) -> str:
        return "".join(f"{step}\n" for step in self.steps)
