"""Give a gate such as SiLU or GELU a short formula, where its result is about to be rounded to 8 bits.

A gate is known by its values, so its spelling does not matter.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.elementwise import evaluate
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.targets.kernel.gates import DISTANCES, Gate, short_formula
from bridge.targets.kernel.group import Group, Partition
from bridge.targets.kernel.terms import Apply, Load, Term, replaced, scalar_of, walk

SHARE_OF_A_STEP = 2**-7
ERROR_WITHOUT_A_STEP = 2**-15
"""The errors that are allowed before a fixed scale, and before one that is chosen on the call."""

_CURVES = ("sigmoid", "tanh", "erf", "exp", "nn.silu", "nn.gelu", "nn.gelu_tanh")
_SMOOTH = (*_CURVES, "add", "subtract", "multiply", "divide", "negative")
"""Samples say all about a chain of these."""


def shorten_gates(fused: Partition[Group]) -> Partition[Group]:
    def shorten(group: Group) -> Group:
        operands = tuple(_shortened(operand, False) for operand in group.operands)
        return replace(group, result=_shortened(group.result, group.is_rounded), operands=operands)

    return Partition(
        fused.graph, tuple(step if isinstance(step, Node) else shorten(step) for step in fused.steps)
    )


def _shortened(term: Term, is_rounded: bool) -> Term:
    rounded: list[tuple[Term, float | None]] = [(term, None)] * is_rounded
    for part in walk(term):
        if isinstance(part, Apply) and part.dtype in BYTE_DTYPES and part.node.op.endswith("quantize"):
            step = part.node.qnn.output.scale.min() if isinstance(part.node.qnn, qnn.Quantize) else None
            rounded.append((part.operands[0], step and float(step)))
    for value, step in reversed(rounded):
        for factor, own_step in _factors(value, step):
            if short := _short(factor, own_step):
                return replaced(term, {factor: short})
    return term


def _factors(term: Term, step: float | None) -> Iterator[tuple[Apply, float | None]]:
    """The term, and what it is a product of. Each comes with how much of it makes a step, if that is known."""
    pending, seen = [(term, step)], {term}
    while pending:
        factor, step = pending.pop()
        if isinstance(factor, Apply) and factor.dtype == "float32":
            yield factor, step
            for own, other in (
                (factor.operands, factor.operands[::-1]) if factor.node.op == "multiply" else ()
            ):
                gain = other.magnitudes[1] if isinstance(other, Load) else np.inf
                pending += [(own, step / gain if step and 0 < gain < np.inf else None)] * (own not in seen)
                seen.add(own)


def _short(top: Apply, step: float | None) -> Apply | None:
    if (found := _function_of_one(top)) is None:
        return None
    argument, chain = found
    points = np.stack([-DISTANCES, DISTANCES])
    values: dict[Term, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for part in chain:
            known = (values.get(operand, scalar_of(operand)) for operand in part.operands)
            values[part] = evaluate(part.node, *(points if value is None else value for value in known))
        gate = Gate.of(*values[top])
    if gate is None:
        return None
    # In powers of two, so that layers share a formula.
    error = 2 ** np.floor(np.log2(step * SHARE_OF_A_STEP)) if step else ERROR_WITHOUT_A_STEP * abs(gate.slope)
    formula = short_formula(gate, float(error), not step)
    covers = tuple(part.node for part in chain[:-1])
    return None if formula is None else Apply(top.node, formula, (argument,), (), covers)


def _function_of_one(top: Apply) -> tuple[Term, list[Apply]] | None:
    """The nearest term of which `top` is a curved function, and the ops between them in order."""
    chain: list[Apply] = []
    needed: set[Term] = {top}
    for part in reversed(list(walk(top))):
        if part not in needed or isinstance(part, Load):
            continue
        if not isinstance(part, Apply) or part.node.op not in _SMOOTH or part.dtype != "float32":
            return None
        chain.insert(0, part)
        needed = needed - {part} | {operand for operand in part.operands if scalar_of(operand) is None}
        distinct = {(id(each.source), each.layout) if isinstance(each, Load) else each for each in needed}
        if len(distinct) == 1 and any(each.node.op in _CURVES for each in chain):
            return needed.pop(), chain
    return None
