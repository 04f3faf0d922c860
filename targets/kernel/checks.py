"""What a kernel requires of its input's values. `bridge.runtime` knows a failure by its exception's class."""

from typing import NamedTuple

from bridge.relay_ops.sizes import Extent


class Check(NamedTuple):
    """Every key must be at least 0 and below `entries`."""

    entries: Extent
    error: str
    message: str


NO_ZERO_DIVISOR = Check(
    1, "ZeroDivisionError", "an integer division by zero; give a divisor with no zero in it"
)
"""The keys say whether a divisor is zero."""


def index_into(entries: Extent) -> Check:
    return Check(entries, "IndexError", f"an index is out of range for a table of {entries} entries")


def bag_within(keys: Extent) -> Check:
    """For where a bag starts and ends, and for its length."""
    return Check(
        keys + 1, "IndexError", "the offsets of an embedding bag must not fall, or pass the number of indices"
    )
