"""Decide which ops share a kernel.

A kernel has at most one main op, its anchor. The elementwise ops after it join its epilogue. Views and
elementwise ops before it are done as it reads. Whatever remains of those makes kernels with no anchor.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import tvm

from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.elementwise import formula_of, is_pointwise, relax_formula
from bridge.relay_ops.ir.graph import Graph, Node, bottom_up
from bridge.relay_ops.ir.views import order_of, ranges_of
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.sizes import is_open, typical
from bridge.relay_ops.traits import Trait
from bridge.targets.backend import Backend
from bridge.targets.kernel.code import MAX_ELEMENTS
from bridge.targets.kernel.group import Group, Partition
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Apply, Load, Result, Term, viewed

MAX_FUSED = 48
"""The most ops in an epilogue, and in an operand. LLVM's time grows faster than a kernel's length."""
_LARGEST_STORED_MASK = 2**16


def fuse(mod: tvm.IRModule, backend: Backend) -> Partition[Group]:
    graph = Graph(mod)
    for node in graph.nodes:
        if node.is_tensor and not is_open(node.size) and node.size > MAX_ELEMENTS:
            raise UnsupportedModelError(
                f"{node.layer or node.op} has {node.size:,} elements, and the limit is {MAX_ELEMENTS:,}; "
                "compile for a smaller batch"
            )
    fuser = _Fuser(graph, backend)
    needed, steps = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node in needed:
            step = fuser.step(node)
            needed.update(step.inputs)
            steps.append(step)
    return Partition(graph, tuple(reversed(steps)))


def _widens(node: Node) -> bool:
    """Whether it is cheaper to do this op again in each reader than to store its result."""
    return node.has(Trait.DEQUANTIZES) and node.inputs[0].dtype != "int32"


def _is_cheap_to_repeat(node: Node, graph: Graph) -> bool:
    """Whether its readers would compute it for less than a kernel of its own: it is a scalar, or each takes a part."""

    def taken_from(source: Node) -> float:
        """The elements that slices take, or infinity if anything else reads it."""
        users = graph.users[source]
        if source in graph.outputs or any(user.op not in ("reshape", "strided_slice") for user in users):
            return math.inf
        return sum(taken_from(user) if user.op == "reshape" else typical(user.size) for user in users)

    # With one variable input, so that sharing cannot multiply the terms.
    variables = {operand for operand in node.inputs if not operand.is_constant}
    formula = relax_formula(node) if len(variables) == 1 else None
    if formula is None or not formula.is_cheap:
        return False
    return node.size == 1 or taken_from(node) <= typical(node.size)


@bottom_up(lambda node: node.inputs)
def _stored_size(node: Node) -> int:
    """The most elements of any tensor from which views and cheap ops make this one."""
    if not node.is_tensor:
        return MAX_ELEMENTS
    formula = relax_formula(node)
    is_cheap = node.has(Trait.STRIDED) or (formula is not None and formula.is_cheap)
    return max(map(_stored_size, node.inputs)) if is_cheap else typical(node.size)


def _is_mask(node: Node) -> bool:
    """Whether it is large, and cheap to make of much smaller tensors, as a causal mask is of a row and a column."""
    is_large = is_open(node.size) or node.size > _LARGEST_STORED_MASK
    return is_large and typical(node.size) >= 16 * _stored_size(node)


def _is_rounded(node: Node, graph: Graph) -> bool:
    """Whether the node's value, after views and elementwise ops, is only measured and quantized to 8 bits."""
    pending, seen, is_quantized = [node], {node}, False
    while pending and len(seen) <= MAX_FUSED:
        last = pending.pop()
        if last.has(Trait.QUANTIZES) and last.dtype in BYTE_DTYPES:
            is_quantized = True
        elif last.has(Trait.FINDS_RANGE) or last.op in ("max", "min"):
            continue
        elif last in graph.outputs or not (last is node or last.has(Trait.VIEW) or is_pointwise(last)):
            return False
        else:
            pending += [user for user in graph.users[last] if user not in seen]
            seen.update(pending)
    return is_quantized and not pending


class _Fuser:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend = graph, backend
        self.order = {node: number for number, node in enumerate(graph.nodes)}
        self.epilogues: dict[Node, list[Node]] = {}
        """An anchor and its epilogue, under the last op of it."""
        self.claimed: set[Node] = set()
        self.outputs = set(graph.outputs)
        self.room = MAX_FUSED
        """How many more ops the term that is being built may take."""
        for node in graph.nodes:
            if backend.anchors(node):
                ops = self._epilogue(node)
                self.epilogues[ops[-1]] = ops
                self.claimed.update(ops)

    def step(self, root: Node) -> Group | Node:
        self.room = MAX_FUSED
        if root in self.epilogues:
            anchor, *rest = self.epilogues[root]
            known: dict[Node, Term] = {anchor: Result(anchor.dtype)}
            for node in rest:
                known[node] = self._compute(node, known)
            operands = [self._operand(anchor, position) for position in range(len(anchor.inputs))]
            return Group(
                root, known[root], anchor, tuple(operands), is_rounded=_is_rounded(anchor, self.graph)
            )
        if not self.backend.inlines(root):
            return root
        return Group(root, self._compute(root, {}), is_rounded=_is_rounded(root, self.graph))

    def _epilogue(self, anchor: Node) -> list[Node]:
        """The longest run of elementwise ops after the anchor from which only the last value escapes."""
        ops, length = [anchor], 1
        waiting = set(self.graph.users[anchor])
        while waiting and ops[-1] not in self.outputs and len(ops) <= MAX_FUSED:
            node = min(waiting, key=self.order.__getitem__)
            keeps_order = node.has(Trait.RESHAPES) or not node.has(Trait.VIEW)
            if (
                not (keeps_order and node.size == anchor.size and self.backend.inlines(node))
                or node in self.claimed
            ):
                break
            waiting.remove(node)
            ops.append(node)
            if not waiting and (node in self.outputs or not (node.op == "reshape" or _widens(node))):
                length = len(ops)
            waiting.update(self.graph.users[node])
        return ops[:length]

    def _operand(self, anchor: Node, position: int) -> Term:
        source, self.room = anchor.inputs[position], MAX_FUSED
        term = self._inline(source, {})
        return term if self.backend.reads(anchor, position, term) else Load.whole(source)

    def _inline(self, node: Node, known: dict[Node, Term], repeated: bool = False) -> Term:
        """The node's value in its reader. It is computed there if no work is thereby done twice."""
        if node in known:
            return known[node]
        if not self.room or node not in self.order or node in self.claimed or not self.backend.inlines(node):
            return Load.whole(node)
        repeated |= node.uses > 1
        if repeated and not (
            node.has(Trait.STRIDED)
            or _widens(node)
            or _is_cheap_to_repeat(node, self.graph)
            or _is_mask(node)
        ):
            return Load.whole(node)
        self.room -= 1
        return self._compute(node, known, repeated)

    def _compute(self, node: Node, known: dict[Node, Term], repeated: bool = False) -> Term:
        def read(source: Node, view: Callable[[Layout], Layout | None]) -> Term:
            term = self._inline(source, known, repeated or typical(source.size) < typical(node.size))
            found = viewed(term, view) or viewed(Load.whole(source), view)
            assert found is not None
            return found

        def spread(source: Node) -> Term:
            if source.size == node.size:
                return self._inline(source, known, repeated)
            return read(source, lambda layout: layout.broadcast(source.shape, node.shape))

        first = node.inputs[0]
        if node.op in ("reshape", "broadcast_to"):
            return spread(first)
        if node.op == "permute_dims":
            return read(first, lambda layout: layout.permuted(first.shape, order_of(node)))
        if node.op == "strided_slice":
            return read(first, lambda layout: layout.sliced(first.shape, ranges_of(node)))
        operands = {source: spread(source) for source in dict.fromkeys(node.inputs)}
        formula = formula_of(node)
        assert formula is not None
        constants = []
        for array in formula.constants:
            layout = Layout.contiguous(array.size).broadcast(array.shape, node.shape)
            assert layout is not None
            constants.append(Load(array, layout))
        return Apply(node, formula, tuple(operands[source] for source in node.inputs), tuple(constants))
