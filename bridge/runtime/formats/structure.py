"""Put flat outputs back into the structure that the source model returns.

A structure is JSON: the index of a flat output, null, {"tuple": [...]}, {"list": [...]},
{"dict": {key: ...}}, {"record": {field: ...}} or {"namedtuple": {field: ...}}.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any


class Record(dict[str, Any]):
    """A dict that can also be read by attribute and by position, as an output of transformers can."""

    _absent: frozenset[str] = frozenset()
    """Fields that read as None, and are no keys."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self._absent:
            raise AttributeError(f"the model has no output {name!r}; it has {', '.join(self)}")
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def _record(
    parts: dict[str, Callable[[Sequence[Any]], Any]], absent: frozenset[str], flat: Sequence[Any]
) -> Record:
    record = Record({key: part(flat) for key, part in parts.items() if key not in absent})
    record._absent = absent
    return record


def assembler(structure: Any, count: int) -> Callable[[Sequence[Any]], Any]:
    """A function from `count` flat outputs to the structure. Raises ValueError if it is malformed."""
    if structure is None:
        return lambda _: None
    if type(structure) is int and 0 <= structure < count:
        return operator.itemgetter(structure)
    if isinstance(structure, dict) and len(structure) == 1:
        [(kind, children)] = structure.items()
        if kind in ("tuple", "list") and isinstance(children, list):
            parts = [assembler(child, count) for child in children]
            sequence = tuple if kind == "tuple" else list
            return lambda flat: sequence([part(flat) for part in parts])
        if kind in ("dict", "record", "namedtuple") and isinstance(children, dict):
            named = {key: assembler(child, count) for key, child in children.items()}
            if kind == "dict":
                return lambda flat: {key: part(flat) for key, part in named.items()}
            if kind == "record":
                return functools.partial(
                    _record, named, frozenset(k for k in children if children[k] is None)
                )
            outputs = collections.namedtuple("Outputs", named, rename=True)  # type: ignore[misc]
            return lambda flat: outputs(*[part(flat) for part in named.values()])
    raise ValueError(f"unexpected {structure!r:.60}")
