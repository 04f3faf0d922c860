"""The ways in which a backend can write one product. All give the same integers."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Size
from bridge.targets.kernel.problems import problem_of


class AnyTiling(Hashable, Protocol):
    """A flat, frozen dataclass of the backend's own. Its fields are what a tuning record stores."""

    @property
    def variant(self) -> Hashable:
        """Tilings of one variant differ in sizes alone, so the time of one says something about the others."""


T = TypeVar("T", bound=AnyTiling)
Fields = dict[str, Any]


class SearchSpace(ABC, Generic[T]):
    default: T
    """What the rules choose."""

    def __init__(self, product: Node) -> None:
        self.op, self.problem = product.op, problem_of(product)

    @abstractmethod
    def candidates(self) -> Sequence[T]:
        """What a tuner may try. The default comes first, and each variant's own default leads that variant."""

    @abstractmethod
    def ranges(self, tiling: T) -> Mapping[str, bool]:
        """By field, whether the kernel is right with this value. It outlives any one list of candidates."""

    @abstractmethod
    def format_1_shapes(self) -> Iterator[tuple[Fields, Fields]]:
        """Each shape that a tuning record of format 1 may give this product, with the tiling fields it implies."""

    def admits(self, tiling: T) -> bool:
        return all(self.ranges(tiling).values())

    def tiling_from(self, given: Mapping[str, Any]) -> T:
        """The tiling that a record describes. Raises ValueError unless it is safe to generate code from."""
        kind: Any = type(self.default)
        fields = {field.name: field for field in dataclasses.fields(kind)}
        for name, value in given.items():
            if name not in fields:
                raise ValueError(f"this release has no choice named {name!r:.40}")
            if type(value) is not fields[name].type:
                raise ValueError(f"{name} cannot be {value!r:.40}")
        for name, field in fields.items():
            if name not in given and field.default is dataclasses.MISSING:
                raise ValueError(f"{name} is missing")
        tiling = kind(**given)
        for name, is_in_range in self.ranges(tiling).items():
            if not is_in_range:
                raise ValueError(f"{name} cannot be {getattr(tiling, name)!r:.40} here")
        return tiling


def summary(value: Any) -> str:
    """A problem or a tiling in one line."""

    def show(name: str, part: Any) -> str:
        if dataclasses.is_dataclass(part) and not isinstance(part, Size):
            return summary(part)
        return f"{name}={','.join(map(str, part)) if isinstance(part, tuple) else part}"

    return " ".join(show(name, part) for name, part in vars(value).items())
