"""Example inputs for a model's later calls, made from those of its first."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from bridge.frontend.pytorch.axes import OpenAxes
from bridge.frontend.pytorch.inputs import Call
from bridge.relay_ops import sizes
from bridge.relay_ops.sizes import Shape

_MOST_LOOSE_AXES = 4


@dataclass(frozen=True)
class Example:
    """The sizes of one call's open axes."""

    sizes: Mapping[str, int]
    """Of the inputs' axes, and of those of the state's that are not as the call before left them."""
    growing: tuple[str, ...] = ()
    """The inputs' axes that grow with the state, as that of an attention mask does."""
    fixed: tuple[str, ...] = ()
    """The inputs' axes that are not open for this call."""

    def call(self, first: Call, asked: OpenAxes) -> tuple[Call, OpenAxes]:
        """`asked` are the axes as the user gave them."""
        known = {name: self.sizes[name] for name in self.fixed}
        shapes = {
            name: tuple(sizes.substitute(extent, known) for extent in shape)
            for name, shape in asked.shapes.items()
        }
        conditions = (
            each._replace(violation=sizes.substitute(each.violation, known)) for each in asked.conditions
        )
        axes = OpenAxes(
            {name: shape for name, shape in shapes.items() if sizes.is_open(*shape)},
            {name: self.sizes[name] for name in asked.examples if name not in known},
            [condition for condition in conditions if condition.violation != 0],
            list(asked.may_fix),
        )
        inputs = [self._resized(x, asked.shapes.get(name, ())) for name, x in first.inputs.items()]
        return replace(first, arguments=first.on(inputs)), axes

    def _resized(self, x: torch.Tensor, shape: Shape) -> torch.Tensor:
        for at, extent in enumerate(shape):
            if (size := sizes.substitute(extent, self.sizes)) != x.shape[at]:
                x = x.index_select(at, torch.arange(size) % x.shape[at])
        return x


def guesses(asked: OpenAxes, in_state: Collection[str], number: int) -> Iterator[Example]:
    """For the call after `number` others, the likeliest first.

    Only the first call has an example. An axis of which the state keeps no trace may be one that covers all the
    calls so far, and then the model fails, or takes another branch, unless it grows.
    """
    loose = [name for name in asked.examples if name not in in_state][:_MOST_LOOSE_AXES] if in_state else []
    for count in range(len(loose), -1, -1):
        for growing in itertools.combinations(loose, count):
            grown = asked.examples | {name: asked.examples[name] * (number + 1) for name in growing}
            if all(condition.holds_at(grown) for condition in asked.conditions):
                yield Example(grown, growing)
