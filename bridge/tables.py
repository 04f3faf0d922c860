"""Text tables whose cells may hold names from a model."""

import itertools
import shutil
import textwrap
from collections.abc import Sequence

_NARROWEST = 8


def printable(text: str) -> str:
    """A name from a model, with no character that could move the cursor or start a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """Columns whose index is in `numeric` are aligned to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(_line(line, widths, numeric) for line in lines)


def wrapped(text: str, indent: int) -> str:
    """Broken to the terminal's width, with later lines indented."""
    width = max(shutil.get_terminal_size().columns, indent + _NARROWEST)
    return textwrap.fill(printable(text), width, subsequent_indent=" " * indent, break_on_hyphens=False)


def fitted_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric: Sequence[int] = (),
    notes: Sequence[Sequence[str]] = (),
) -> str:
    """A table no wider than the terminal: its widest columns wrap. `notes` go under each row."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    room = shutil.get_terminal_size().columns - 2 * (len(widths) - 1)
    while sum(widths) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    found = []
    for row, below in itertools.zip_longest(lines, [(), *notes], fillvalue=()):
        cells = [
            textwrap.wrap(cell, max(width, 1), break_on_hyphens=False)
            for cell, width in zip(row, widths, strict=True)
        ]
        found += [_line(parts, widths, numeric) for parts in itertools.zip_longest(*cells, fillvalue="")]
        found += [wrapped(f"    {note}", indent=6) for note in below]
    return "\n".join(found)


def _line(cells: Sequence[str], widths: Sequence[int], numeric: Sequence[int]) -> str:
    specs = [f"{'>' if at in numeric else '<'}{width}" for at, width in enumerate(widths)]
    return "  ".join(map(format, cells, specs)).rstrip()
