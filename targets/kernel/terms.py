"""The elementwise work that a kernel does around its main op, as a function of row-major position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bridge.relay_ops.dtypes import stored_as
from bridge.relay_ops.formula import Formula, magnitudes
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Shape
from bridge.targets.kernel.strided import Layout

_MOST_MEASURED = 2**16


@dataclass(frozen=True, eq=False)
class Load:
    """Elements of a tensor in memory, or of a constant."""

    source: Node | np.ndarray
    layout: Layout

    @staticmethod
    def whole(source: Node | np.ndarray) -> Load:
        if isinstance(source, Node) and source.is_constant:
            source = source.data
        return Load(source, Layout.contiguous(source.size))

    @property
    def dtype(self) -> str:
        return stored_as(str(self.source.dtype))

    @cached_property
    def magnitudes(self) -> tuple[float, float]:
        """The least and the greatest, of a constant that is small enough to look through."""
        if isinstance(self.source, Node) or not 0 < self.source.size <= _MOST_MEASURED:
            return 0.0, np.inf
        found = magnitudes(self.source)
        return float(found.min()) if np.isfinite(found).all() else 0.0, float(found.max())


@dataclass(frozen=True, eq=False)
class Apply:
    """An elementwise op."""

    node: Node
    formula: Formula
    operands: tuple[Term, ...]
    constants: tuple[Term, ...]
    """A load for each of the formula's constants."""
    covers: tuple[Node, ...] = ()
    """The ops before `node` that the formula stands for too."""

    @property
    def dtype(self) -> str:
        return stored_as(self.node.dtype)


@dataclass(frozen=True, eq=False)
class Result:
    """What the kernel's main op computed for this position."""

    dtype: str


Term = Load | Apply | Result


def walk(term: Term, seen: set[Term] | None = None) -> Iterator[Term]:
    """Each distinct term once, operands first."""
    seen = set() if seen is None else seen
    if term not in seen:
        seen.add(term)
        for operand in (*term.operands, *term.constants) if isinstance(term, Apply) else ():
            yield from walk(operand, seen)
        yield term


def loads(term: Term) -> list[Load]:
    return [part for part in walk(term) if isinstance(part, Load)]


def scalar_of(term: Term) -> np.ndarray | None:
    """The value of a constant that has only one."""
    if isinstance(term, Load) and isinstance(term.source, np.ndarray) and term.source.size == 1:
        return term.source.reshape(())
    return None


def has_result(term: Term) -> bool:
    return any(isinstance(part, Result) for part in walk(term))


def replaced(term: Term, new: Mapping[Term, Term]) -> Term:
    """The same work, on other terms in place of some."""
    moved = dict(new)
    for part in walk(term, set(new)):
        if isinstance(part, Apply):
            operands, constants = (
                tuple(moved.get(each, each) for each in terms) for terms in (part.operands, part.constants)
            )
            moved[part] = replace(part, operands=operands, constants=constants)
    return moved.get(term, term)


def viewed(term: Term, view: Callable[[Layout], Layout | None]) -> Term | None:
    """A view of an elementwise result is the same work on that view of everything that it loads."""
    moved: dict[Term, Term] = {}
    for part in walk(term):
        if isinstance(part, Load) and (layout := view(part.layout)) is not None:
            moved[part] = replace(part, layout=layout)
        elif not isinstance(part, Apply):
            return None
    return replaced(term, moved)


def permuted(term: Term, shape: Shape, order: Sequence[int]) -> Term | None:
    return viewed(term, lambda layout: layout.permuted(shape, order))


def is_gathered(term: Term) -> bool:
    """Whether neighbouring positions read some tensor at offsets that are not neighbours."""
    return any(load.layout.innermost[1] not in (0, 1) for load in loads(term))
