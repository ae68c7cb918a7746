"""This module lays out plain-text tables for a terminal."""

import unicodedata
from collections.abc import Sequence

from pytest_policyeval.base.formatting import printable


def aligned_lines(rows: Sequence[Sequence[str]], *, gap: int, right_from: int | None = None) -> list[str]:
    """Return one line for each row, with the cells padded into columns.

    Args:
        rows: The cells of each row. Control characters in them are spelled out.
        gap: The number of spaces between columns.
        right_from: The index of the first column that is aligned to the right. By default, every
            column is aligned to the left.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - display_width(cell))
            if right_from is not None and index >= right_from:
                cells.append(padding + cell)
            else:
                cells.append(cell + padding)
        lines.append((" " * gap).join(cells).rstrip())
    return lines


def display_width(text: str) -> int:
    """Return the number of terminal cells that the text takes up."""
    width = 0
    for character in text:
        if unicodedata.combining(character):
            continue
        width += 1
        if unicodedata.east_asian_width(character) in ("W", "F"):
            width += 1
    return width
