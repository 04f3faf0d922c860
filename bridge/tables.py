"""Text tables whose cells may hold names from a model."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """A name from a model, with no character that could move the cursor or start a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """Columns whose index is in `numeric` are aligned to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    specs = [f"{'>' if at in numeric else '<'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, specs)).rstrip() for line in lines)
