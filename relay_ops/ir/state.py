"""A model that keeps state is a module of several functions, its phases: `main`, `phase_1`, and so on.

Each is a pure function. After the model's own inputs it takes the state, and after its outputs it returns the
state for the next call. The state that `main` takes, if any, starts as zeros, and its own open axes as 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tvm

from bridge.relay_ops import sizes
from bridge.relay_ops.errors import UnsupportedModelError
from bridge.relay_ops.ir.attributes import ARGUMENTS, OUTPUTS, STATE
from bridge.relay_ops.ir.axes import conditions_of, example_sizes, with_sizes
from bridge.relay_ops.ir.graph import Graph, Node
from bridge.relay_ops.qnn import Type


class State(NamedTuple):
    """What one phase does with it."""

    reads: int
    """How many of the last parameters it is. They have its tensors' names."""
    leaves: tuple[str, ...]
    """The names of the last results."""
    stage: int
    """How many calls come before it, or at least so many if no phase's is higher. A call takes the first phase of its
    stage whose conditions hold. If none is of stage 0, the first call takes `main`."""

    @staticmethod
    def of(phase: tvm.IRModule) -> State | None:
        found = STATE.get(phase)
        return None if found is None else State(found["reads"], tuple(found["leaves"]), found["stage"])

    def attach(self, phase: tvm.IRModule) -> None:
        STATE.set(phase, self._asdict())


NO_STATE = State(0, (), 0)


def ends_of(phase: Graph) -> tuple[list[Node], list[Node], list[Node], list[Node]]:
    """The inputs and the state that it reads, then the outputs and the state that it leaves."""
    state = State.of(phase.mod) or NO_STATE
    inputs, outputs = len(phase.parameters) - state.reads, len(phase.outputs) - len(state.leaves)
    return (
        phase.parameters[:inputs],
        phase.parameters[inputs:],
        phase.outputs[:outputs],
        phase.outputs[outputs:],
    )


def phases_of(mod: tvm.IRModule) -> list[tvm.IRModule]:
    """Each as the `main` of a module of its own. A model with no state is its own one phase."""
    phases: list[tvm.IRModule] = []
    while (name := _name(len(phases))) in mod:
        phases.append(tvm.IRModule({"main": mod[name].with_attr("global_symbol", "main")}))
    return phases if len(phases) > 1 else [mod]


def joined(phases: Sequence[tvm.IRModule]) -> tvm.IRModule:
    if len(phases) == 1:
        return phases[0]
    named = {_name(number): phase["main"] for number, phase in enumerate(phases)}
    return tvm.IRModule({name: function.with_attr("global_symbol", name) for name, function in named.items()})


def on_each_phase(change: Callable[[tvm.IRModule], tvm.IRModule], mod: tvm.IRModule) -> tvm.IRModule:
    return joined(list(map(change, phases_of(mod))))


def first_call(mod: tvm.IRModule) -> tvm.IRModule:
    """As a model with no state, which takes and returns it among its tensors."""
    if State.of(mod) is None:
        return mod
    main = mod["main"]
    for attribute in (STATE, OUTPUTS, ARGUMENTS):
        main = main.without_attr(attribute.name)
    return tvm.IRModule({"main": main})


def require_stateless(mod: tvm.IRModule, task: str) -> None:
    if State.of(mod) is not None:
        raise UnsupportedModelError(
            f"{task} takes no model that keeps state from one call to the next. Pass the state in and out as tensors."
        )


def tie_axes(phase: tvm.IRModule) -> tvm.IRModule:
    """Give each axis of the state that must equal an input's, as a batch does, that one's name."""
    state, parameters = State.of(phase), list(phase["main"].params)
    assert state is not None
    given = sizes.axes_in(
        *(n for each in parameters[: len(parameters) - state.reads] for n in Type.of(each).shape)
    )
    names = {
        name: sizes.axis(name) for name in sorted(example_sizes(phase), key=lambda name: name not in given)
    }
    ties: dict[str, sizes.Extent] = {}
    for _ in names:  # An axis may be tied through another of the state's.
        for condition in conditions_of(phase):
            gap = sizes.substitute(condition.violation, ties)
            pair = [name for name in names if name in sizes.axes_in(gap)]
            is_mixed = [name in given for name in pair] == [True, False]
            if is_mixed and names[pair[0]] - names[pair[1]] in (gap, -gap):
                ties[pair[1]] = names[pair[0]]
    return with_sizes(phase, ties) if ties else phase


def _name(number: int) -> str:
    return f"phase_{number}" if number else "main"
