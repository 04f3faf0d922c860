"""Literals of C."""

from collections.abc import Iterable


def array(kind: str, items: Iterable[str]) -> str:
    """With an entry of zeros at its end. The names of structs have a capital."""
    zeros = "{0}" if kind[0].isupper() else "0"
    return f"(const {kind}[]){{{', '.join([*items, zeros])}}}"


def text(value: str) -> str:
    """Every byte is an escape, so that no name can end its literal."""
    return '"' + "".join(f"\\{byte:03o}" for byte in value.encode(errors="backslashreplace")) + '"'
