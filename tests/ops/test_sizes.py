import json
import operator

import numpy as np
import pytest
import tvm

from bridge.relay_ops import sizes
from bridge.relay_ops.ranges import Range
from bridge.relay_ops.sizes import OpenSizeError

A, B = sizes.axis("a"), sizes.axis("b")
_OPERATIONS = [operator.add, operator.sub, operator.mul, sizes.minimum, sizes.maximum]


def random_formula(rng, depth):
    """A function that takes ints and sizes alike."""
    if not depth:
        pick, number = rng.integers(3), int(rng.integers(-4, 9))
        return lambda a, b: (a, b, number)[pick]
    left, right, pick = (
        random_formula(rng, depth - 1),
        random_formula(rng, rng.integers(depth)),
        rng.integers(7),
    )
    if pick >= 5:
        divisor, divide = int(rng.choice([2, 3, 4, 6, -2])), (operator.floordiv, operator.mod)[pick - 5]
        return lambda a, b: divide(left(a, b), divisor)
    return lambda a, b: _OPERATIONS[pick](left(a, b), right(a, b))


def test_the_normal_form_has_the_value_of_what_it_was_made_from():
    rng = np.random.default_rng(0)
    for _ in range(300):
        formula = random_formula(rng, 4)
        size = formula(A, B)
        assert sizes.from_json(json.loads(json.dumps(sizes.to_json(size)))) == size
        forms = [size, sizes.from_tir(size.asobject())] if sizes.is_open(size) else [size]
        for a, b in [(0, 0), (1, 0), (0, 1), *rng.integers(0, 30, (6, 2)).tolist()]:
            assert {sizes.substitute(form, {"a": a, "b": b}) for form in forms} == {formula(a, b)}
            assert formula(a, b) >= 0 or not sizes.is_at_least(size, 0)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((A + 2 - 3) // 2 + 1, (A + 1) // 2),
        (((A + 1) // 2 + 1) // 2, (A + 3) // 4),
        ((4 * A + 6) // 8, (A + 1) // 2),
        ((A - 1) * B * 6 // (3 * A - 3), 2 * B),
        (A - sizes.minimum(A, 1), sizes.maximum(A - 1, 0)),
        (sizes.minimum(A // 2, A), A // 2),
        (sizes.gcd(12 * A * B, 18 * A), 6 * A),
        (Range.sliced(A, 1).length, Range.sliced(A, 0, -1).length),
        (Range.sliced(A, 0, A), Range(0, A)),
        (Range.sliced(512, 0, A), Range(0, sizes.minimum(A, 512))),
    ],
)
def test_equal_sizes_have_one_spelling(one, other):
    assert one == other


def test_slices_follow_python():
    bounds = [lambda b: None, lambda b: 2, lambda b: -3, lambda b: b, lambda b: -b, lambda b: b - 2]
    for start, stop, step in ((x, y, step) for x in bounds for y in bounds for step in (1, 3)):
        kept = Range.sliced(A, start(B), stop(B), step)
        for a, b in np.ndindex(7, 7):
            found = Range(*(sizes.substitute(part, {"a": a, "b": b}) for part in kept))
            assert list(found.positions) == list(range(a))[start(b) : stop(b) : step]


@pytest.mark.parametrize(
    "fix", [int, float, range, np.zeros, lambda a: a > 1, lambda a: min(a, B), lambda a: a * 0.5]
)
def test_nothing_fixes_a_size(fix):
    with pytest.raises(OpenSizeError, match=r"'a'.* is open"):
        fix(A)


def test_sizes_mix_with_tir():
    i = tvm.tirx.Var("i", "int64")
    assert sizes.from_tir(i * A + (B - i)) == sizes.axis("i") * (A - 1) + B
