"""Messages, progress and numeric flags. Results go to standard output, and all else to standard error."""

import argparse
import contextlib
import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from bridge.tables import printable

_CLEAR_LINE = "\r\033[K"


def say(message: str) -> None:
    print(_CLEAR_LINE * sys.stderr.isatty() + message, file=sys.stderr)


def show_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    say(f"Warning: {message}")


@contextlib.contextmanager
def progress(verbose: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function that shows the current step: on a line of its own if verbose, else on a terminal."""
    start = time.monotonic()

    def show(step: str) -> None:
        line = f"[{time.monotonic() - start:5.1f} s] {printable(step)}"
        if verbose:
            say(line)
        elif sys.stderr.isatty():
            print(
                _CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1],
                end="",
                file=sys.stderr,
                flush=True,
            )

    try:
        yield show
    finally:
        print(_CLEAR_LINE * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1,000,000,000")
    return int(text)


def positive_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
