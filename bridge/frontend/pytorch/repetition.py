"""Check that the recorded graph holds for every call: call the model at least twice more, and compare.

A model has too many ways to keep state or read a value to list them. Instead, on the later calls:
- each tensor that an earlier call computed from its inputs becomes a new graph input;
- the handles hold decoys, and global random numbers are sealed;
- all that the previous call changed is sealed or becomes an input, which finds a counter that matters only later.
The calls go on until no new location changes, because state may advance one step a call, as in a delay line.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from bridge.frontend.pytorch.decoys import HIGH, LOW
from bridge.frontend.pytorch.recording import Outputs, Recording, Repeatable
from bridge.frontend.pytorch.refusals import (
    DRAWS_RANDOM,
    KEEPS_STATE,
    WRITES_SHARED_STATE,
    Origin,
    failing_line,
)
from bridge.frontend.pytorch.rules.quantization import to_float
from bridge.frontend.pytorch.snapshot import Location
from bridge.frontend.pytorch.state import seal
from bridge.frontend.pytorch.tape import Tape
from bridge.frontend.pytorch.values import Value
from bridge.refusals import Refusal, listed, refuse_all
from bridge.relay_ops.conditions import Condition, at_least
from bridge.relay_ops.sizes import axes_in, axis

EMPTY_STATE = "the state"
"""Who asks that none of its axes be empty."""
_MAX_REPEATS = 12
_MOST_SMALL_AXES = 4
_ESCAPES = (
    "takes an input's value and reads it into Python, or depends on something outside the model, such as the "
    "clock; compute with PyTorch's ops, in the calling thread"
)


def unrepeatable(recording: Recording, first: Outputs) -> Callable[[], Refusal] | None:
    """None if later calls compute what the first did. Else a function that finds out why not, by more calls."""
    tape = recording.tape
    check, changing = _Check(recording, first), set[Hashable]()
    before = after_one = recording.start if recording.start.is_current() else recording.snapshot()

    def are_traced(*values: Any) -> bool:
        return all(isinstance(value, torch.Tensor) and tape.memory.is_traced(value) for value in values)

    def explain(found: _Difference) -> Refusal:
        changed = recording.start.changes(after_one, lambda *_: False)
        return check.explain(found, [location.name for location in changed])

    for number in range(_MAX_REPEATS):
        if (found := check.repeat(LOW if number % 2 else HIGH)) is not None:
            return functools.partial(explain, found)
        changes = [] if before.is_current() else list(before.changes(recording.snapshot(), are_traced))
        paths = {location.path for location in changes}
        if number and paths <= changing:
            return None
        changing |= paths
        for location in changes:
            _make_unknown(location, tape)
        before = recording.snapshot() if changes else before
    return lambda: Origin("", listed(sorted(location.name for location in changes))).refusal(KEEPS_STATE)


def is_repeated(call: Repeatable, first: Outputs) -> bool:
    same = _Check(call, first).repeat(HIGH) is None
    call.tape.refusals.clear()
    return same


def verified_conditions(call: Repeatable, first: Outputs) -> list[Condition]:
    """For a call that starts from the same state each time: refuse it unless it repeats, with either decoy.

    Gives its `conditions_on_small_sizes`, whose calls count too.
    """
    check = _Check(call, first)
    found = check.conditions_on_small_sizes()
    for decoy in (HIGH, LOW):
        if decoy not in check.passed and (difference := check.repeat(decoy)) is not None:
            refuse_all([check.explain(difference, [])])
    return found


def conditions_on_small_sizes(recording: Recording, first: Outputs) -> list[Condition]:
    return _Check(recording, first).conditions_on_small_sizes()


def _make_unknown(location: Location, tape: Tape) -> None:
    value = location.value
    if not isinstance(value, torch.Tensor) or not value.numel():
        seal(location, tape)
    elif not tape.varies(value):
        unknown = tape.input(location.name, to_float(tape.example(value)).detach().clone())
        tape.memory.write(value, unknown)


class _Difference(NamedTuple):
    origin: Origin
    reason: str = ""


class _Check:
    def __init__(self, recording: Repeatable, first: Outputs) -> None:
        self._recording, self._tape, self._first = recording, recording.tape, first
        self._nodes, self._tape.is_repeating = set(self._tape.graph.nodes), True
        self.passed: set[int] = set()
        """The decoys that have made no difference."""

    def repeat(self, decoy: int, seals_random: bool = True) -> _Difference | None:
        """Call the model again, and return where that differs from the first call, if it does."""
        recording, tape = self._recording, self._tape
        tape.refusals.clear()
        tape.memory.replace_all(self._as_state)
        recording.random.start(seals_random)
        try:
            outputs = recording.call(decoy)
        except Exception as error:  # The first call did not fail.
            return self._refused() or _Difference(Origin(tape.layer, "forward", failing_line(error)))
        if tape.refusals or not self._is_same(outputs):
            return self._refused() or _Difference(self._first_divergence(outputs))
        self.passed.add(decoy)
        return None

    def explain(self, found: _Difference, changed: list[str]) -> Refusal:
        """Find the cause by redoing the first call with one change at a time. If none matters, it is state."""
        recording = self._recording
        origin = found.origin
        if found.reason in (KEEPS_STATE, WRITES_SHARED_STATE, DRAWS_RANDOM):
            return origin.refusal(found.reason)
        trials = ((HIGH, False, _ESCAPES), (LOW, False, _ESCAPES), (HIGH, True, DRAWS_RANDOM))
        for decoy, seals_random, reason in trials:
            recording.rewind()
            if (cause := self.repeat(decoy, seals_random)) is not None:
                return cause.origin.refusal(cause.reason or reason)
        nearest = sorted(changed, key=lambda name: not name.startswith(f"self.{origin.layer}"))
        return origin._replace(op=listed(nearest) or origin.op).refusal(KEEPS_STATE)

    def _refused(self) -> _Difference | None:
        return next((_Difference(origin, reason) for origin, reason, _ in self._tape.refusals), None)

    def _as_state(self, value: Value) -> Value:
        if not value.varies and value.node in self._nodes:  # Any other constant is new on each call.
            return value
        return self._tape.unknown(value)

    def _is_same(self, outputs: Outputs) -> bool:
        first, again = (
            ([value.number for value in of.values], of.structure) for of in (self._first, outputs)
        )
        return first == again

    def _first_divergence(self, outputs: Outputs) -> Origin:
        """The earliest op that only one of the two calls needs."""
        before, now = self._first.nodes, outputs.nodes
        for nodes in (now - self._nodes, before ^ now, before):
            for node in sorted(nodes, key=lambda candidate: (candidate.op == "placeholder", candidate)):
                if node.meta["origin"] is not None:
                    return node.meta["origin"]
        return Origin("", "forward")

    def conditions_on_small_sizes(self) -> list[Condition]:
        """The model's tests for a size of 0 or 1 that matter: with the other answer it computes otherwise."""
        if (symbols := self._tape.symbols) is None:
            return []
        asked, recorded = dict(symbols.small), len(symbols.axes.conditions)
        names = sorted(axes_in(*(condition.violation for condition in asked.values())) - symbols.axes.counts)
        if len(set(names) - set(symbols.axes.of_state)) > _MOST_SMALL_AXES:
            return list(asked.values())
        tried = set[tuple[Condition, ...]]([()])
        # State that is empty is seldom worth the calls: a model has its first phase for that.
        of_state = [name for name in names if name in symbols.axes.of_state]
        kept = {at_least(axis(name), 1)._replace(reason=EMPTY_STATE): None for name in of_state}
        for small in itertools.product(*((2, 1) if name in of_state else (2, 1, 0) for name in names)):
            pretended = dict(zip(names, small, strict=True))
            at = symbols.axes.examples | pretended
            broken = tuple(condition for condition in asked.values() if not condition.holds_at(at))
            if broken not in tried and not set(broken) & kept.keys():
                tried.add(broken)
                symbols.pretended, symbols.small = pretended, {}
                differs = self.repeat(LOW if HIGH in self.passed else HIGH) is not None
                if differs or not symbols.small.keys() <= asked.keys() or symbols.axes.conditions[recorded:]:
                    kept |= dict.fromkeys(broken)
                del symbols.axes.conditions[recorded:]
        symbols.pretended, symbols.small = {}, asked
        return list(kept)
