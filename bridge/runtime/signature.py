"""Take a call as the source model took it, and find the flat inputs in it.

A signature is JSON, with an entry for each argument: the index of a flat input, {"list": [...]},
{"dict": {key: ...}} with each key as `repr` spells it, {"object": {attribute: ...}}, or {"constant": text}
for what is built in. {"overwritten": ...} is around an argument that the source wrote to, and {"state": type}
stands for one that held its state.
"""

import enum
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bridge.relay_ops.errors import InputError
from bridge.runtime.arrays import is_torch, plain_torch
from bridge.runtime.formats.manifest import inputs_in

_LONGEST_TEXT = 200


def describe(value: Any) -> str:
    """A text that is the same for equal values, in any process."""
    known: dict[int, tuple[Any, str]] = {}

    def text_of(part: Any) -> str:
        if id(part) not in known:
            known[id(part)] = part, "..."  # For a part that holds itself.
            text = _spelled(part, text_of)
            if len(text) > _LONGEST_TEXT:
                text = f"{text[:60]}... (sha256 {hashlib.sha256(ascii(text).encode()).hexdigest()})"
            known[id(part)] = part, text
        return known[id(part)][1]

    return text_of(value)


def _spelled(value: Any, text_of: Callable[[Any], str]) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, int | float | str | bytes | range | enum.Enum | None) or inspect.isroutine(value):
        return repr(value)
    if isinstance(value, type):
        return value.__qualname__
    if hasattr(type(value), "__dlpack__"):
        if is_torch(value):
            value = plain_torch(value).cpu()
            value = value.double() if value.is_floating_point() else value  # NumPy has no bfloat16.
        array = np.asarray(value)
        return f"array({list(array.shape)}, {hashlib.sha256(array.tobytes()).hexdigest()})"
    if isinstance(value, Mapping):
        return (
            "{" + ", ".join(sorted(f"{text_of(key)}: {text_of(part)}" for key, part in value.items())) + "}"
        )
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(text_of, value))) + "}"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(text_of, value))}]"
    if state := object.__getstate__(value):
        return f"{type(value).__name__}({text_of(state)})"
    return f"{type(value).__name__}()" if type(value).__repr__ is object.__repr__ else repr(value)


class Signature:
    def __init__(self, arguments: dict[str, Any], input_names: Sequence[str]) -> None:
        self._arguments, self._inputs = arguments, list(input_names)
        self._required = [name for name, entry in arguments.items() if list(inputs_in(entry))]

    def fits(self, args: Sequence[Any], named: Mapping[str, Any]) -> bool:
        """Whether this is the source's way to call, and not one with flat inputs."""
        if len(args) > len(self._inputs) or any(
            n in self._arguments and n not in self._inputs for n in named
        ):
            return True
        if any(_is_container(value) for value in args):
            return True
        is_short_or_long = len(args) + len(named) != len(self._inputs)
        return is_short_or_long and not all(hasattr(value, "__dlpack__") for value in args)

    def flatten(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = list(self._arguments)
        given = dict(zip(names, args, strict=False))
        if problem := call_problem(names, self._required, len(args), named, "argument"):
            raise InputError(f"{problem}. The model takes ({', '.join(names)}).")
        flat: dict[int, Any] = {}
        for name, value in (given | dict(named)).items():
            self._take(self._arguments[name], value, name, flat)
        return [flat[index] for index in range(len(self._inputs))]

    def _take(self, entry: Any, value: Any, name: str, flat: dict[int, Any]) -> None:
        if type(entry) is int:
            flat[entry] = value
            return
        [(kind, content)] = entry.items()
        if kind == "constant":
            if describe(value) != content:
                raise InputError(
                    f"Argument {name} is {describe(value)}, and the model was compiled with {content} built in. "
                    "Import the model again with the value that you need."
                )
            return
        if kind == "state":
            if value is not None:
                raise InputError(
                    f"Argument {name} was the source's {content}, and the session keeps that state itself. "
                    "Leave it out, or give None."
                )
            return
        if kind == "overwritten":
            raise InputError(
                f"The source model writes to its argument {name}, which a compiled model never does. Make it "
                "return the new values; or, if they are not needed, pass each tensor as an input of its own: "
                f"{', '.join(self._inputs[index] for index in inputs_in(content))}."
            )
        wanted = dict(enumerate(content)) if kind == "list" else content
        parts = _parts(kind, value, wanted)
        if parts is None or parts.keys() != wanted.keys():
            shape = (
                f"a list or tuple of {len(wanted)}" if kind == "list" else f"a {kind} of {', '.join(content)}"
            )
            raise InputError(
                f"Argument {name} must be {shape}, as in the example that the model was imported with."
            )
        for key, part in parts.items():
            self._take(wanted[key], part, f"{name}.{key}" if kind == "object" else f"{name}[{key}]", flat)


def call_problem(
    names: Sequence[str], required: Sequence[str], count: int, named: Mapping[str, Any], noun: str
) -> str | None:
    """What is wrong with `count` values by position and these by name."""
    if count > len(names):
        return f"Got {count} {noun}s"
    for name in named:
        if name not in names:
            return f"There is no {noun} named {name!r}"
        if name in names[:count]:
            return f"{noun.capitalize()} {name!r} was given twice"
    missing = [name for name in names[count:] if name in required and name not in named]
    return f"{noun.capitalize()} {missing[0]!r} is missing" if missing else None


def _is_container(value: Any) -> bool:
    return not (hasattr(value, "__dlpack__") or isinstance(value, int | float | np.generic))


def _parts(kind: str, value: Any, wanted: Mapping[Any, Any]) -> dict[Any, Any] | None:
    if kind == "object":
        return {name: getattr(value, name) for name in wanted if hasattr(value, name)}
    if kind == "dict":
        return {repr(key): part for key, part in value.items()} if isinstance(value, Mapping) else None
    return dict(enumerate(value)) if isinstance(value, Sequence) and not isinstance(value, str) else None
