"""Read `--input-shapes`: all of it, or none."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from bridge.relay_ops.errors import InputError

MAX_ELEMENTS = 2**31 - 1
_DTYPE = r"(?:bool|bfloat16|float(?:16|32|64)|u?int(?:8|16|32|64))(?![\w.-])"
_WORD = r"""[^\s\[\](),;"'=:]+"""
# A bare name may hold colons or spaces, not both: "x:1 y:[2]" is a mistake, and not one name.
_BARE = rf"{_WORD}(?::+{_WORD})*|(?!{_DTYPE}\s){_WORD}(?:[ ]+{_WORD})+"
_ENTRY = re.compile(
    rf"""
    (?: "(?P<double>[^"]+)" | '(?P<single>[^']+)' | (?P<bare>{_BARE}) )
    \s*:\s* (?: \[(?P<square>[^\[\]()]*)\] | \((?P<round>[^\[\]()]*)\) )
    (?: \s*:\s* (?P<dtype>{_DTYPE}) )?
    (?: \s*[,;]\s* | \s+ | \Z )
    """,
    re.VERBOSE,
)
_FORM = 'Write "name:[1,900,256]", with a space between inputs, and a dtype if needed: "ids:[1,128]:int64".'


class Declared(NamedTuple):
    shape: tuple[int | None, ...]
    """None for an open axis."""
    dtype: str | None

    def fits(self, shape: Sequence[int | str]) -> bool:
        """A name stands for an open axis, which takes any size."""
        return len(shape) == len(self.shape) and all(
            a in (None, b) or isinstance(b, str) for a, b in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        return f"[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


def parse_shapes(text: str) -> dict[str, Declared]:
    text, position = text.strip(), 0
    found: dict[str, Declared] = {}
    while position < len(text) or not found:
        entry = _ENTRY.match(text, position)
        if entry is None:
            raise InputError(f"Cannot read {text[position:]!r:.80} in --input-shapes. {_FORM}")
        name = entry["double"] or entry["single"] or entry["bare"]
        if name in found:
            raise InputError(f"--input-shapes gives {name!r} twice.")
        found[name] = Declared(_dimensions(name, entry["square"] or entry["round"] or ""), entry["dtype"])
        position = entry.end()
    return found


def _dimensions(name: str, text: str) -> tuple[int | None, ...]:
    sizes = [part.strip() for part in text.strip().removesuffix(",").split(",")] if text.strip() else []
    for size in sizes:
        if not re.fullmatch(r"\?|-1|0|[1-9][0-9]{0,17}", size):
            raise InputError(
                f"--input-shapes gives {name!r} the size {size!r:.40}. Sizes are whole numbers, or ? for an "
                "open axis, with commas between them."
            )
    shape = tuple(None if size in ("?", "-1") else int(size) for size in sizes)
    if math.prod(size for size in shape if size is not None) > MAX_ELEMENTS:
        raise InputError(f"--input-shapes gives {name!r} more than the limit of {MAX_ELEMENTS:,} elements.")
    return shape
