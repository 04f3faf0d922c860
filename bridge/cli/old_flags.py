"""The flags of TVM 0.19's tvmc that steered Relay."""

import argparse
from typing import Any

from bridge import terminal

_REFUSED = (
    "--executor",
    "--runtime",
    "--pass-config",
    "--disabled-pass",
    "--desired-layout-ops",
    "--mixed-precision-ops",
    "--config",
)


class _Ignored(argparse.Action):
    """An old flag that is accepted and ignored, since it could not change a result."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if value != self.default:
            terminal.say(f"Warning: {flag} {value} has no effect: {self.const}.")


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} sets up Relay in TVM 0.19's tvmc, and has no meaning here. Leave it out.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"action": _Ignored, "help": argparse.SUPPRESS}
    parser.add_argument(
        "-O", "--opt-level", choices=list("0123"), default="3", const="every pass always runs", **hidden
    )
    parser.add_argument("--desired-layout", const="layouts are chosen automatically", **hidden)
    parser.add_argument(*_REFUSED, action=_Refused, nargs="?", help=argparse.SUPPRESS)
