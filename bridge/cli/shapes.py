"""Read `--input-shapes`: all of it, or none."""

import math
import re
from typing import NamedTuple

from bridge.relay_ops.errors import InputError

MAX_ELEMENTS = 2**31 - 1
_DTYPE = r"(?:bool|float(?:16|32|64)|u?int(?:8|16|32|64))(?![\w.-])"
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
    shape: tuple[int, ...]
    dtype: str | None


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


def _dimensions(name: str, text: str) -> tuple[int, ...]:
    sizes = [part.strip() for part in text.strip().removesuffix(",").split(",")] if text.strip() else []
    for size in sizes:
        if not re.fullmatch(r"0|[1-9][0-9]{0,17}", size):
            raise InputError(
                f"--input-shapes gives {name!r} the size {size!r:.40}. Shapes are static: sizes are "
                "whole numbers, with commas between them."
            )
    shape = tuple(map(int, sizes))
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"--input-shapes gives {name!r} more than the limit of {MAX_ELEMENTS:,} elements.")
    return shape
