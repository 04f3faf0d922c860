"""Spell a tensor that was written in slices as a concatenation of views, which needs no gather."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from bridge.frontend.pytorch.values import Value

aten = torch.ops.aten
_MOST_PARTS = 512
_MOST_PERIOD = 4
"""Of writes with a step, such as `x[..., 1::2] = y`."""


class Emit(Protocol):
    def __call__(self, op: torch._ops.OpOverload, *args: object) -> Value: ...


Assembly = Callable[[Emit, Sequence[Value]], Value]


def assembled(positions: torch.Tensor, ends: list[int]) -> Assembly | None:
    """`positions` count through the pieces that were written, flattened and end to end. None if it is irregular."""
    owners = torch.bucketize(positions.contiguous(), torch.tensor(ends), right=True)
    return _assembled(positions, owners, [0, *ends], _MOST_PARTS) if positions.numel() else None


def _assembled(
    positions: torch.Tensor, owners: torch.Tensor, starts: list[int], room: int
) -> Assembly | None:
    shape = list(positions.shape)
    for axis, size in enumerate(shape):
        lines = owners.movedim(axis, 0).reshape(size, -1)
        cuts = ((lines[1:] != lines[:-1]).any(1).nonzero().flatten() + 1).tolist()
        if not cuts:
            continue
        periods = (n for n in range(2, _MOST_PERIOD + 1) if size % n == 0 and len(cuts) >= n)
        if period := next((n for n in periods if torch.equal(lines[n:], lines[:-n])), None):
            split = (axis, (-1, period))
            whole = _assembled(positions.unflatten(*split), owners.unflatten(*split), starts, room)
            return whole and _then(whole, aten.reshape.default, shape)
        if len(cuts) >= room:
            return None
        pairs = zip(positions.tensor_split(cuts, axis), owners.tensor_split(cuts, axis), strict=True)
        parts = [_assembled(*pair, starts, room // (len(cuts) + 1)) for pair in pairs]
        return _joined([part for part in parts if part], axis) if all(parts) else None
    owner = int(owners.flatten()[0])
    return _view(positions - starts[owner], owner, starts[owner + 1] - starts[owner])


def _view(positions: torch.Tensor, owner: int, size: int) -> Assembly | None:
    """A transposed slice of one piece, if each of its strides divides those that are larger."""
    first, shape = int(positions.flatten()[0]), list(positions.shape)
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    strides = {axis: int(positions.select(axis, 1).flatten()[0]) - first for axis in axes}
    order = sorted(axes, key=strides.__getitem__, reverse=True)
    steps = [size, *(strides[axis] for axis in order), 1]
    if min(steps) < 1 or any(outer % inner for outer, inner in itertools.pairwise(steps)):
        return None
    whole = [outer // inner for outer, inner in itertools.pairwise(steps)]
    corner = [first % outer // inner for outer, inner in itertools.pairwise(steps)]
    lengths, back = [*(shape[axis] for axis in order), 1], [order.index(axis) for axis in axes]
    taken = torch.arange(size).view(whole)[
        tuple(slice(at, at + n) for at, n in zip(corner, lengths, strict=True))
    ]
    if not torch.equal(taken.permute(*back, -1).flatten(), positions.flatten()):
        return None

    view = _then(lambda _, pieces: pieces[owner], aten.reshape.default, whole)
    for axis, (at, length) in enumerate(zip(corner, lengths, strict=True)):
        view = _then(view, aten.slice.Tensor, axis, at, at + length, 1) if length < whole[axis] else view
    if order != axes:
        view = _then(view, aten.permute.default, [*back, len(axes)])
    return _then(view, aten.reshape.default, shape)


def _then(assembly: Assembly, op: torch._ops.OpOverload, *options: object) -> Assembly:
    return lambda emit, pieces: emit(op, assembly(emit, pieces), *options)


def _joined(parts: list[Assembly], axis: int) -> Assembly:
    return lambda emit, pieces: emit(aten.cat.default, [part(emit, pieces) for part in parts], axis)
