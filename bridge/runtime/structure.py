"""Put flat outputs back into the structure that the source model returns.

A structure is JSON: the index of a flat output, null, {"tuple": [...]}, {"list": [...]},
{"dict": {key: ...}} or {"namedtuple": {field: ...}}.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any


def assembler(structure: Any, count: int) -> Callable[[Sequence[Any]], Any]:
    """A function from `count` flat outputs to the structure. Raises ValueError if it is malformed."""
    if structure is None:
        return lambda _: None
    if type(structure) is int and 0 <= structure < count:
        return operator.itemgetter(structure)
    if isinstance(structure, dict) and len(structure) == 1:
        [(kind, children)] = structure.items()
        if kind in ("tuple", "list") and isinstance(children, list):
            parts = [assembler(each, count) for each in children]
            sequence = tuple if kind == "tuple" else list
            return lambda flat: sequence([part(flat) for part in parts])
        if kind in ("dict", "namedtuple") and isinstance(children, dict):
            named = {key: assembler(each, count) for key, each in children.items()}
            if kind == "dict":
                return lambda flat: {key: part(flat) for key, part in named.items()}
            outputs = collections.namedtuple("Outputs", named, rename=True)  # type: ignore[misc]
            return lambda flat: outputs(*[part(flat) for part in named.values()])
    raise ValueError(f"unexpected {structure!r:.60}")
