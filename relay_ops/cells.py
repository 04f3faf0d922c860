"""What one step of each kind of recurrent layer computes. The gates are in PyTorch's order."""

from typing import NamedTuple

from bridge.relay_ops.formula import Formula, Step, larger, number

MOST_GATES = 4
VARIABLES = ("hidden", "cell", "update", "reset")
"""Each is (batch, units). A layer's state is the first one or two."""


def _operands(first: int, count: int) -> list[Step]:
    return [Step("operand", "float32", value=first + at) for at in range(count)]


# A formula's operands: each gate's part from the input, each gate's part from the product, and the variables.
_X, _P = _operands(0, MOST_GATES), _operands(MOST_GATES, MOST_GATES)
_HIDDEN, _CELL, _UPDATE, _RESET = _operands(2 * MOST_GATES, len(VARIABLES))


class Stage(NamedTuple):
    """A product of one variable with the weights of some gates, and the variables that then get new values."""

    source: str
    gates: range
    assignments: dict[str, Formula]


class Cell(NamedTuple):
    states: int
    stages: tuple[Stage, ...]

    @property
    def gates(self) -> int:
        return self.stages[-1].gates.stop


def _stage(source: str, gates: range, **assignments: Step) -> Stage:
    return Stage(source, gates, {name: Formula.of(step) for name, step in assignments.items()})


def _tanh(x: Step) -> Step:
    return Step("tanh", "float32", (x,))


def _gate(position: int) -> Step:
    return Step("sigmoid", "float32", (_X[position] + _P[position],))


def _mixed(candidate: Step, update: Step) -> Step:
    return (_HIDDEN - candidate) * update + candidate


_LSTM = _stage(
    "hidden",
    range(4),
    cell=_gate(1) * _CELL + _gate(0) * _tanh(_X[2] + _P[2]),
    hidden=_gate(3) * _tanh(_CELL),
)
CELLS = {
    "lstm": Cell(2, (_LSTM,)),
    "gru": Cell(1, (_stage("hidden", range(3), hidden=_mixed(_tanh(_X[2] + _gate(0) * _P[2]), _gate(1))),)),
    # ONNX's default resets the hidden state before its product.
    "gru_reset_first": Cell(
        1,
        (
            _stage("hidden", range(2), reset=_gate(0) * _HIDDEN, update=_gate(1)),
            _stage("reset", range(2, 3), hidden=_mixed(_tanh(_X[2] + _P[2]), _UPDATE)),
        ),
    ),
    "rnn_tanh": Cell(1, (_stage("hidden", range(1), hidden=_tanh(_X[0] + _P[0])),)),
    "rnn_relu": Cell(1, (_stage("hidden", range(1), hidden=larger(_X[0] + _P[0], number(0))),)),
}
