"""Whether a kernel's result is the reference's."""

import numpy as np

from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.traits import Trait

_ROUNDING = 1e-4
"""Of the largest result: what another order of float sums, or another sine, may change."""
_STEP = 0.02
"""Of the largest result: one step of a code, after it has been turned back into a float."""


def agrees(graph: Graph, found: np.ndarray, expected: np.ndarray) -> bool:
    """QNN ops must give the reference's bits. Float ops may round otherwise, and so move a few later codes."""
    if np.array_equal(found, expected, equal_nan=True):
        return True
    inexact: set[Node] = set()
    for node in graph.nodes:
        is_float = node.dtype.startswith("float") and not node.qnn and not node.has(Trait.STRIDED)
        if is_float or inexact.intersection(node.inputs):
            inexact.add(node)
    if not inexact or found.shape != expected.shape:
        return False
    ours, theirs = found.astype("float64"), expected.astype("float64")
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    close = np.isclose(ours, theirs, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
    if all(node.dtype.startswith("float") for node in inexact):
        return bool(close.all())
    step = _STEP * largest if found.dtype.kind == "f" else 1
    return bool(
        (~close).sum() <= 1 + close.size // 100 and (np.abs(ours[~close] - theirs[~close]) <= step).all()
    )
