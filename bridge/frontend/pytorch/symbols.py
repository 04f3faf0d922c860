"""Open sizes as PyTorch's `SymInt`s, and the answers to all that is asked about them.

An answer becomes a condition of the model, unless any answer would do. PyTorch's own code asks mostly whether it
may take a shortcut: for an empty tensor, an axis of size 1, or equal shapes. It is told no.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from bridge.frontend.pytorch.axes import OpenAxes
from bridge.relay_ops import conditions, sizes
from bridge.relay_ops.conditions import Condition
from bridge.relay_ops.sizes import Extent, OpenSizeError

_MOST_DENOMINATOR = 1024
_ON_WHOLE_NUMBERS: dict[str, Callable[[Extent, Extent], Extent]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}
_ROUNDINGS: dict[str, Callable[[Extent, int], Extent]] = {
    **dict.fromkeys(("FloorToInt", "floor"), operator.floordiv),
    **dict.fromkeys(("CeilToInt", "ceiling"), lambda a, b: -(-a // b)),
    "TruncToInt": lambda a, b: sizes.positive(a) // b - sizes.positive(-a) // b,
}


def _remembered(name: str) -> Callable[[SymNode, SymNode], SymNode]:
    """PyTorch works out the same strides for every tensor, and SymPy is slow."""

    def apply(size: SymNode, other: SymNode) -> SymNode:
        known, key = size.shape_env.operations, (name, id(size), id(other))
        if key not in known:
            result = getattr(SymNode, name)(size, other)
            if type(result) is SymNode and result.pytype is int:
                result = size.shape_env.node(result.expr, result.hint)
            known[key] = result, size, other  # Held, so that their ids stay theirs.
        return known[key][0]

    return apply


def _comparison(name: str) -> Callable[[SymNode, SymNode], SymNode]:
    apply = _remembered(name)

    def compare(size: SymNode, other: SymNode) -> SymNode:
        result, symbols = apply(size, other), size.shape_env
        return result.wrap_bool(result.bool_()) if symbols.pretended and symbols.model_is_asking else result

    return compare


class _SizeNode(SymNode):
    """A pretended answer is a plain bool, since `n > 1 and x` would hand a symbolic False to an op that takes none."""

    eq, ne, gt, ge, lt, le = map(_comparison, ("eq", "ne", "gt", "ge", "lt", "le"))
    add, sub, mul, sym_max = map(_remembered, ("add", "sub", "mul", "sym_max"))

    def wrap_int(self, num: int) -> SymNode:
        return self.shape_env.node(num, num)


class Symbols(ShapeEnv):
    def __init__(self, axes: OpenAxes, explain: Callable[[Condition], Condition]) -> None:
        """`explain` adds to a condition who asks for it."""
        super().__init__()
        self.axes, self._explain = axes, explain
        self._symbols = {name: sympy.Symbol(name, integer=True, nonnegative=True) for name in axes.examples}
        self.var_to_range.update(dict.fromkeys(self._symbols.values(), ValueRanges(0, int_oo)))
        self._made: dict[Extent, torch.SymInt] = {}
        self._nodes: dict[Any, SymNode] = {}
        self.operations: dict[tuple[str, int, int], tuple[SymNode, ...]] = {}
        self._answers: dict[tuple[Any, int], bool | None] = {}
        self.model_is_asking = False
        self.small_questions = 0
        self.small: dict[Any, Condition] = {}
        """The model's questions that only a size of 0 or 1 answers otherwise. They got the other sizes' answer."""
        self.pretended: Mapping[str, int] = {}
        """Sizes of 0 or 1 by which to answer those instead."""

    def node(self, expr: Any, hint: int) -> SymNode:
        """The one for this expression."""
        if expr not in self._nodes:
            number = hint if (expr := sympy.S(expr)).is_Integer else None
            self._nodes[expr] = _SizeNode(expr, self, int, hint, number)
        return self._nodes[expr]

    def symbolic(self, extent: Extent) -> int | torch.SymInt:
        if sizes.is_open(extent) and extent not in self._made:
            expr = sizes.interpret(
                extent, self._symbols.__getitem__, FloorDiv, lambda x: Max(x, 0), sympy.Integer
            )
            self._made[extent] = torch.SymInt(self.node(expr, self.example(extent)))
        return self._made.get(extent, extent)

    def example(self, extent: Extent) -> int:
        return int(sizes.substitute(extent, self.axes.examples))

    def extent(self, size: Any) -> Extent:
        return _extent(size.node.expr) if isinstance(size, torch.SymInt) else size

    def extent_of(self, expr: Any) -> Extent:
        return _extent(expr)

    def whole_number(self, number: Any) -> Extent:
        """A float too, if it is one."""
        return _extent(
            number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else sympy.S(number)
        )

    def require(self, condition: Condition) -> None:
        if condition.violation == 0:
            return
        if not condition.holds_at(self.axes.examples):
            raise OpenSizeError(
                f"it needs {condition.text}, which the example does not meet; give one that does"
            )
        condition.refuse_if_it_fixes(self.axes.may_fix)
        if condition.violation not in (each.violation for each in self.axes.conditions):
            self.axes.conditions.append(self._explain(condition))

    def evaluate_sym_node(
        self, sym_node: SymNode, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        expr, hint = sym_node.expr, sym_node.hint
        if sym_node.pytype is not bool:
            numerator, _ = (
                _ratio(expr) if sym_node.pytype is int else (sum(map(_extent, expr.free_symbols)), 1)
            )
            self.require(conditions.equal(numerator, self.example(numerator)))
            return hint
        if (known := self._maybe_evaluate_static(expr)) is not None or fallback_value is not None:
            return bool(fallback_value if known is None else known)
        if not (self.model_is_asking or _is_argument_check()):
            if (key := (expr, len(self._made))) not in self._answers:
                self._answers[key] = self._no_shortcut(expr, bool(hint))
            if self._answers[key] is not None:
                return self._answers[key]
        for answer in (True, False):
            condition = _condition(expr, answer)
            larger = {name: sizes.axis(name) + 2 for name in self.axes.examples.keys() - self.axes.counts}
            if sizes.substitute(condition.violation, larger) == 0:
                self.small.setdefault(expr, self._explain(condition))
                self.small_questions += 1
                at = self.axes.examples | {name: max(self.axes.examples[name], 2) for name in larger}
                at |= self.pretended
                return answer == condition.holds_at(at)
        self.require(_condition(expr, bool(hint)))
        return bool(hint)

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:
        self.require(_condition(orig_expr, True))
        return True

    def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:
        raise OpenSizeError("PyTorch needs the value of an open size here; give that axis a fixed one")

    def _maybe_evaluate_static(self, expr: Any, **_: Any) -> Any:
        if not isinstance(expr, sympy.logic.boolalg.Boolean) or expr.is_Symbol:
            return None if expr.free_symbols else expr
        return next(
            (sympy.S(answer) for answer in (True, False) if _condition(expr, answer).violation == 0), None
        )

    def _counts_elements(self, expr: Any) -> bool:
        """Whether it is a product of tensors' extents. A question about a remainder, say, is about no shortcut."""
        plain = expr.replace(
            lambda part: isinstance(part, Max) and part.args[0] == 1, lambda part: part.args[1]
        )
        left = [_ratio(plain)[0]]
        while left and sizes.is_open(count := left.pop()):
            left += [count // own for own in self._made if sizes.divides(own, count)]
        return not sizes.is_open(count)

    def _no_shortcut(self, expr: Any, hint: bool) -> bool | None:
        """The answer that sends PyTorch down its general path, if the question is one about a shortcut."""
        if isinstance(expr, sympy.And | sympy.Or):
            parts = [
                self._no_shortcut(part, _condition(part, True).holds_at(self.axes.examples))
                for part in expr.args
            ]
            return None if None in parts else (all if isinstance(expr, sympy.And) else any)(parts)
        if not expr.is_Relational or not all(map(self._counts_elements, expr.args)):
            return None
        sides, is_equal = [_ratio(side)[0] for side in expr.args], isinstance(expr, sympy.Eq)
        if is_equal or isinstance(expr, sympy.Ne):
            is_chance = hint != is_equal or {0, 1} & set(sides) or conditions.equal(*sides).is_plain
            return not is_equal if is_chance else None
        # Of size > 0, size > 1 and their like. Whether a position is negative decides more than a shortcut.
        violation = _condition(expr, True).violation
        for size in filter(sizes.is_open, sides):
            for least in (1, 2):
                if violation in (sizes.positive(least - size), sizes.positive(size + 1 - least)):
                    return bool(violation == sizes.positive(least - size))
        return None


def _is_argument_check() -> bool:
    """Whether `torch._check`, or the Python code of `torch.nn.functional`, asks. Neither has shortcuts."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 8):
        if frame.f_code.co_name == "_check_with":
            return True
        caller = frame.f_back.f_globals.get("__name__") if frame.f_back else None
        if frame.f_code.co_name == "__bool__" and caller == "torch.nn.functional":
            return True
    return False


def _extent(expr: Any) -> Extent:
    numerator, denominator = _ratio(expr)
    return numerator if denominator == 1 else _refuse(expr)


def _refuse(expr: Any) -> Any:
    names = " and ".join(sorted(repr(symbol.name) for symbol in expr.free_symbols))
    raise OpenSizeError(f"it needs {expr} as a whole number; give {names or 'the open axes'} a fixed size")


@functools.lru_cache(2**12)
def _ratio(expr: Any) -> tuple[Extent, int]:
    """A numerator and a denominator. Floats are taken only where no step of theirs would be rounded."""
    name = type(expr).__name__
    if expr.is_Symbol:
        return sizes.axis(expr.name), 1
    if expr.is_Number:
        return (int(expr), 1) if expr.is_Integer else float(expr).as_integer_ratio()
    numerators, denominators = zip(*map(_ratio, expr.args), strict=True)
    common = math.prod(denominators)
    if common > _MOST_DENOMINATOR:
        return _refuse(expr)
    if expr.is_Add:
        return sum(part * (common // by) for part, by in zip(numerators, denominators, strict=True)), common
    if expr.is_Mul or name in ("ToFloat", "Identity"):
        return math.prod(numerators), common
    if name in _ROUNDINGS:
        return _ROUNDINGS[name](numerators[0], common), 1
    if name in _ON_WHOLE_NUMBERS and common == 1:
        return functools.reduce(_ON_WHOLE_NUMBERS[name], numerators), 1
    if not sizes.is_open(last := numerators[-1]) and last > 0:
        if name in ("Pow", "PowByNatural") and common == 1:
            return math.prod([numerators[0]] * last), 1
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            return numerators[0] * denominators[1], denominators[0] * last
    return _refuse(expr)


@functools.lru_cache(2**12)
def _condition(expr: Any, answer: bool) -> Condition:
    """What it takes for a question to have this answer."""
    if isinstance(expr, sympy.Not):
        return _condition(expr.args[0], not answer)
    if isinstance(expr, sympy.And | sympy.Or):
        parts = [_condition(part, answer) for part in expr.args]
        return (conditions.all_of if isinstance(expr, sympy.And) == answer else conditions.any_of)(parts)
    if not expr.is_Relational:
        return Condition(int(bool(expr) != answer), str(expr)) if not expr.free_symbols else _refuse(expr)
    (left, under_left), (right, under_right) = map(_ratio, expr.args)
    a, b = left * under_right, right * under_left
    return {
        "==": lambda: conditions.equal(a, b),
        "!=": lambda: conditions.unequal(a, b),
        ">=": lambda: conditions.at_least(a, b),
        ">": lambda: conditions.at_least(a, b + 1),
        "<=": lambda: conditions.at_least(b, a),
        "<": lambda: conditions.at_least(b, a + 1),
    }[(expr if answer else expr.negated).rel_op]()
