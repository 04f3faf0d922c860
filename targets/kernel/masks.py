"""What attention's scores say about its mask."""

import numpy as np

from bridge.relay_ops.ir.elementwise import evaluate
from bridge.relay_ops.sizes import Extent, Shape, is_open
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import (
    Apply,
    Load,
    Result,
    Term,
    has_result,
    loads,
    replaced,
    scalar_of,
    walk,
)

CLOSED, OPEN = -(2.0**29), -(2.0**27)
"""A key whose mask is at most the first has no weight in a row where another's is above the second.

That takes scores to be under 2**27, from where float32 cannot tell neighbouring multiples of 16 apart.
"""
_MOST_GAIN = 2**10


def mask_of(scores: Term, size: Extent) -> Term | None:
    """What the scores would be for products of zero, as far back as they are only shifted, chosen or scaled.

    None if that cannot close a key.
    """
    product = scores
    while isinstance(product, Apply) and (inner := _masked_operand(product)) is not None:
        product = inner
    if product.dtype != "float32":
        return None
    mask = replaced(scores, {product: Load(np.zeros(1, "float32"), Layout.of([(size, 0)]))})
    sources = [load.source for load in loads(mask)]
    is_known = all(isinstance(source, np.ndarray) for source in sources)
    if is_known and not any(isinstance(each, np.ndarray) and (each <= CLOSED).any() for each in sources):
        return None
    return mask


def _masked_operand(step: Apply) -> Term | None:
    varying = [number for number, operand in enumerate(step.operands) if has_result(operand)]
    if len(varying) != 1:
        return None
    (position,), op = varying, step.node.op
    if op == "multiply" or (op, position) == ("divide", 0):
        gain = scalar_of(step.operands[1 - position])
        is_mask = gain is not None and 1 / _MOST_GAIN <= float(gain) <= _MOST_GAIN
    else:
        is_mask = op in ("add", "maximum") or (op, position) in (("subtract", 0), ("where", 1), ("where", 2))
    return step.operands[position] if is_mask else None


def at_zero(term: Term) -> float | None:
    """The term's value for a `Result` of zero, if that is the same everywhere."""
    values: dict[Term, np.ndarray] = {}
    for part in walk(term):
        if isinstance(part, Apply):
            values[part] = evaluate(part.node, *(values[operand] for operand in part.operands))
        elif (value := np.zeros((), part.dtype) if isinstance(part, Result) else scalar_of(part)) is not None:
            values[part] = value
        else:
            return None
    return float(values[term].item())


def by_diagonals(scores: Term, shape: Shape) -> Term:
    """Constants that depend only on the distance from query to key, as a causal mask does, hold each value once."""
    smaller = {load: _by_diagonals(load, shape) for load in loads(scores)}
    return replaced(scores, {load: new for load, new in smaller.items() if new})


def _by_diagonals(load: Load, shape: Shape) -> Load | None:
    axes, (_, rows, columns) = load.layout.split(shape), shape
    if not isinstance(load.source, np.ndarray) or axes is None or is_open(*shape) or load.layout.start:
        return None
    batches, down, across = (axis.modes for axis in axes)
    if across != ((columns, 1),) or not down or down[-1][1] != columns:
        return None
    rows, outer = down[-1][0], [*batches, *down[:-1]]
    if load.source.size % (rows * columns) or any(stride % (rows * columns) for _, stride in outer):
        return None
    matrices = load.source.reshape(-1, rows, columns)
    if not np.array_equal(matrices[:, 1:, 1:], matrices[:, :-1, :-1]):
        return None
    diagonals = np.concatenate([matrices[:, :0:-1, 0], matrices[:, 0]], 1)
    modes = [(extent, stride // (rows * columns) * diagonals.shape[1]) for extent, stride in outer]
    return Load(diagonals, Layout.of([*modes, (rows, -1), (columns, 1)], rows - 1))
