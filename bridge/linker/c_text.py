"""Literals of C."""

from collections.abc import Iterable

_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if not (bytes([byte]).isalnum() or byte == ord(" "))}


def array(kind: str, items: Iterable[str]) -> str:
    """With an entry of zeros at its end. The names of structs have a capital."""
    zeros = "{0}" if kind[0].isupper() else "0"
    return f"(const {kind}[]){{{', '.join([*items, zeros])}}}"


def text(value: str | bytes) -> str:
    """Only letters, digits and spaces are not escapes, so that no name can end its literal."""
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return '"' + data.decode("latin-1").translate(_ESCAPES) + '"'
