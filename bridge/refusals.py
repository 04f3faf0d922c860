"""One error for everything in a model that cannot be converted."""

from collections.abc import Iterable
from typing import NamedTuple

from bridge.relay_ops.errors import BridgeError, UnsupportedModelError, cause_of
from bridge.tables import format_table

_LAYERS_SHOWN = 3


class Refusal(NamedTuple):
    layer: str
    op: str
    reason: str


def refuse_all(refusals: Iterable[Refusal], verdict: str = "cannot be converted") -> None:
    """Raise if there are any. Those that differ only in their layer share a row."""
    refusals = tuple(refusals)
    groups: dict[tuple[str, str], list[str]] = {}
    for layer, op, reason in refusals:
        groups.setdefault((op, reason), []).append(layer or "(root)")
    if not groups:
        return
    rows = [
        [f"  {listed(layers)}", op, reason + f" ({len(layers)} times)" * (len(layers) > 1)]
        for (op, reason), layers in groups.items()
    ]
    count = sum(map(len, groups.values()))
    error = UnsupportedModelError(
        f"{count} operation{'s' * (count > 1)} {verdict}\n{format_table(rows[0], rows[1:])}"
    )
    error.refusals = refusals
    raise error


def reason_for(error: Exception) -> str:
    """Why a converter failed."""
    return str(error) if isinstance(error, BridgeError) else f"cannot take these operands ({cause_of(error)})"


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    hidden = len(distinct) - _LAYERS_SHOWN
    return ", ".join(distinct[:_LAYERS_SHOWN]) + f" and {hidden} more" * (hidden > 0)
