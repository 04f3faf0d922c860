"""The tensors and counts that a call leaves for the next, and the slots that they fill as that call's inputs.

A count is a Python int that changes. It is kept as a tensor of no elements, whose first extent is its value.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bridge.frontend.pytorch.open_tensors import OpenTensor, root_of
from bridge.frontend.pytorch.rules.quantization import quantize_as, to_float
from bridge.frontend.pytorch.snapshot import Location, Path
from bridge.frontend.pytorch.subclasses import is_wrapper
from bridge.frontend.pytorch.tape import Tape
from bridge.frontend.pytorch.values import Value, quantization_of, widened
from bridge.relay_ops import sizes
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.sizes import Shape


def is_count(held: Any) -> bool:
    return type(held) is int or isinstance(held, torch.SymInt)


def is_tensor(held: Any) -> bool:
    """Of those that can fill a slot."""
    if isinstance(held, OpenTensor):
        return True
    return isinstance(held, torch.Tensor) and not is_wrapper(held) and held.layout == torch.strided


class Kind(NamedTuple):
    """What all that fills one slot has in common."""

    dtype: torch.dtype | None
    """None for a count."""
    rank: int
    codes: tuple[float, int, str] | None = None


COUNT = Kind(None, 2)


@dataclass(frozen=True)
class Kept:
    """What a call left at one location."""

    location: Location
    kind: Kind
    extents: Shape
    source: Value | torch.Tensor
    """A value of that call's graph, or a constant."""

    @staticmethod
    def at(location: Location, tape: Tape) -> Kept:
        held = location.value
        if isinstance(held, torch.SymInt):
            source = tape.emit(torch.ops.aten.expand.default, tape.value(torch.zeros(())), [held, 0])
            return Kept(location, COUNT, source.extents, source)
        if not is_count(held) and tape.memory.is_traced(held):
            value = tape.value(held)
            return Kept(location, _kind(held, value.quantization), value.extents, value)
        return Kept.constant(location)

    @staticmethod
    def constant(location: Location) -> Kept:
        held = location.value
        if is_count(held):
            return Kept(location, COUNT, (held, 0), torch.zeros(max(held, 0), 0))
        elements = widened(to_float(held.detach())).clone(memory_format=torch.contiguous_format)
        codes = quantization_of(held) if held.is_quantized else None
        return Kept(location, _kind(held, codes), tuple(held.shape), elements)

    @property
    def example(self) -> torch.Tensor:
        return self.source.example if isinstance(self.source, Value) else self.source

    @property
    def identity(self) -> Hashable:
        """Equal for two locations that hold one tensor."""
        return self.location.path if self.kind == COUNT else id(self.location.value)


def _kind(tensor: torch.Tensor, codes: Quantization | None) -> Kind:
    if not tensor.is_quantized or codes is None:
        return Kind(tensor.dtype, tensor.ndim)
    return Kind(tensor.dtype, tensor.ndim, (float(codes.scale), int(codes.zero_point), codes.dtype))


class Slot(NamedTuple):
    """One input of the state."""

    name: str
    paths: tuple[Path, ...]
    """The locations that hold it."""
    kind: Kind
    extents: Shape

    def stand_in(self, value: Value, tape: Tape) -> Any:
        """What the model finds at those locations."""
        if self.kind == COUNT:
            return tape.symbols.symbolic(self.extents[0]) if tape.symbols else self.extents[0]
        if self.kind.codes is None:
            return tape.handle(value, dtype=self.kind.dtype)
        return quantize_as(tape.handle(value), Quantization.of(*self.kind.codes))


def slots_for(history: Mapping[Path, list[Kept]], names: dict[Path, str]) -> list[Slot]:
    """The least general slots that hold all that was seen at each path. `names` gains the new paths' names.

    An extent that varies is an open axis, which all extents that were always equal share.
    """
    together: dict[Hashable, list[Path]] = {}
    for path, seen in history.items():
        together.setdefault(tuple(kept.identity for kept in seen), []).append(path)
        if path not in names:
            name, taken = seen[0].location.name, set(names.values())
            names[path] = name if name not in taken else f"{name}#{len(taken)}"
    axes: dict[Shape, sizes.Size] = {}
    slots = []
    for paths in together.values():
        name, seen, extents = names[paths[0]], history[paths[0]], []
        for at, column in enumerate(zip(*(kept.extents for kept in seen), strict=True)):
            is_fixed = len(set(column)) == 1 and not sizes.is_open(*column)
            own = name if seen[0].kind == COUNT else f"{name}.shape[{at}]"
            extents.append(column[0] if is_fixed else axes.setdefault(column, sizes.axis(own)))
        slots.append(Slot(name, tuple(paths), seen[0].kind, tuple(extents)))
    return slots


def are_filled(slots: Iterable[Slot], left: Mapping[Path, Kept], is_exempt: Callable[[Path], bool]) -> bool:
    """Whether what a call left can be the state that these slots stand for."""
    extents: dict[sizes.Size, sizes.Extent] = {}
    for slot in (each for each in slots if not is_exempt(each.paths[0])):
        found = [left[path] for path in slot.paths if path in left]
        is_one = len(found) == len(slot.paths) and len({kept.identity for kept in found}) == 1
        if not is_one or found[0].kind != slot.kind:
            return False
        for own, extent in zip(slot.extents, found[0].extents, strict=True):
            if (extents.setdefault(own, extent) if sizes.is_open(own) else own) != extent:
                return False
    return True


def sharing_memory(left: Iterable[Kept]) -> set[Path]:
    """The paths whose tensor is a view of the same memory as another that is kept."""
    views: dict[int, dict[int, list[Path]]] = {}
    for kept in left:
        if kept.kind != COUNT and 0 not in kept.extents:
            root = root_of(kept.location.value)
            memory = id(root) if isinstance(root, OpenTensor) else root.untyped_storage()._cdata
            views.setdefault(memory, {}).setdefault(id(kept.location.value), []).append(kept.location.path)
    return {path for each in views.values() if len(each) > 1 for own in each.values() for path in own}
