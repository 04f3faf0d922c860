"""Why a part of a PyTorch model is refused, and where its code is."""

import contextlib
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from bridge.refusals import Refusal

KEEPS_STATE = "keeps state from one call to the next; pass the state in and out as tensors"
UNFIT_STATE = "keeps state that never settles into the same tensors and counts; keep it in a tensor"
WRITES_SHARED_STATE = "keeps state in two views of one tensor, and writes to one; clone each as it is stored"
READS_VALUE = "branches on an input's value, or reads it into Python; use torch.where"
DRAWS_RANDOM = "draws random numbers; pass them in as an input"

_NOT_THE_MODEL = (str(Path(torch.__file__).parent), contextlib.__file__, "<eval")


class DeclinedError(Exception):
    """Raised by a rule, with the reason, for arguments that it cannot convert."""


class Origin(NamedTuple):
    """The place in the model that something comes from."""

    layer: str
    op: str
    line: str = ""
    """As in "model.py:41", if it was Python code."""

    def refusal(self, reason: str) -> Refusal:
        """Adds the source line to the reason, before the remedy that may follow a semicolon."""
        cause, mark, remedy = reason.partition("; ")
        return Refusal(self.layer, self.op, f"{cause} ({self.line}){mark}{remedy}" if self.line else reason)


def current_line(caller: FrameType | None) -> str:
    """The line of the model's own code that is running, inside the frame that called the model."""
    return _first_line(traceback.walk_stack(sys._getframe()), caller)


def failing_line(error: BaseException) -> str:
    return _first_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_line(frames: Iterable[tuple[FrameType, int]], end: FrameType | None = None) -> str:
    for frame, line in frames:
        if frame is end:
            break
        if name := _model_file(frame.f_code.co_filename, frame.f_globals.get("__name__") or ""):
            return f"{name}:{line}"
    return ""


@cache
def _model_file(path: str, module: str) -> str:
    package = module.partition(".")[0]
    is_library = path.startswith(_NOT_THE_MODEL) or package == "bridge" or package in sys.stdlib_module_names
    return "" if is_library else Path(path).name
