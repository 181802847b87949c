"""Aligns plain text in columns."""

import unicodedata
from collections.abc import Collection, Sequence


def get_text_width(text: str) -> int:
    """Count the terminal cells that printable text occupies."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in spacing)


def pad_text(text: str, width: int, align_right: bool = False) -> str:
    spaces = " " * (width - get_text_width(text))
    return spaces + text if align_right else text + spaces


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int] = ()
) -> str:
    """Format a table in which the `numeric` columns are aligned to the right."""
    widths = [max(map(get_text_width, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            pad_text(cell, width, align_right=column in numeric)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (header, *rows)
    )
