"""One error for everything in a model that cannot be converted."""

import contextlib
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from relay_ops.errors import UnsupportedModelError


class Refusal(NamedTuple):
    layer: str
    op: str
    reason: str


class DeclinedError(Exception):
    """Raised by a rule, with the reason, for arguments that it cannot convert."""


def refuse_all(refusals: Iterable[Refusal]) -> None:
    """Raise if there are any."""
    rows = [each._replace(layer=each.layer or "(root)") for each in dict.fromkeys(refusals)]
    if not rows:
        return
    layers, ops = max(len(each.layer) for each in rows), max(len(each.op) for each in rows)
    lines = [f"  {each.layer:{layers}}   {each.op:{ops}}   {each.reason}" for each in rows]
    count = "1 operation" if len(rows) == 1 else f"{len(rows)} operations"
    raise UnsupportedModelError("\n".join([f"{count} cannot be converted", *lines]))


def keeps_state(layer: str, op: str) -> Refusal:
    return Refusal(layer, op, "keeps state from one call to the next; pass the state in and out as a tensor")


def reads_value(layer: str, op: str) -> Refusal:
    reason = f"branches on an input's value, or reads it into Python{_model_line()}; use torch.where"
    return Refusal(layer, op, reason)


def _model_line() -> str:
    """Where the model's own code is, if it is Python code that called us."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent), contextlib.__file__)
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_name == "capture":
            break
        if not frame.f_code.co_filename.startswith(libraries):
            return f" ({Path(frame.f_code.co_filename).name}:{line})"
    return ""
