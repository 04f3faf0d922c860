"""The errors that users are meant to see. Any other exception is a bug in this project."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class BridgeError(Exception):
    """A fault in what the user gave us. The message names the cause and the remedy."""


class UnsupportedModelError(BridgeError, ValueError):
    """The model cannot be read, or cannot be compiled with the right answers."""

    refusals: tuple[tuple[str, str, str], ...] = ()
    """The layer, op and reason of everything that the message's table stands for."""


class TargetError(BridgeError, ValueError):
    """The target is malformed, or this machine cannot build for it or run it."""


class InputError(BridgeError, ValueError):
    """An argument or an input has the wrong name, shape, type or value."""


class ArtifactError(BridgeError, ValueError):
    """An artifact or a file of tuning records cannot be read or written."""


def cause_of(error: BaseException) -> str:
    """One short line. TVM's messages go on with its failed condition, its source files and dumps of IR."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    line = re.sub(r"^.*?Check failed: .*? is false: |^.*?Check failed: .*?\) ?: ", "", line)
    line = re.sub(r"ir\.Op\(.*?name=\"(?:relax\.)?([\w.]+)\".*?\)+", r"\1", line)
    return line[:200].strip() or type(error).__name__


@contextmanager
def reported(task: str) -> Iterator[None]:
    """Around work whose every expected failure already has an error of its own."""
    try:
        yield
    except BridgeError:
        raise
    except MemoryError as error:
        raise UnsupportedModelError(f"there is not enough memory to {task}; use smaller inputs") from error
    except Exception as error:
        raise UnsupportedModelError(
            f"cannot {task} ({cause_of(error)}). This is a bug in tvm-qnn-bridge: please report it"
        ) from error
