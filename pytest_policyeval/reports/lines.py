"""This module holds the styled, wrapped lines that the terminal's reports are made of."""

import textwrap
from typing import NamedTuple

from pytest_policyeval.base.formatting import printable

_MIN_WIDTH = 40


class Line(NamedTuple):
    """A line of the report has a style, which is a keyword of pytest's terminal writer."""

    text: str
    style: str | None = None


BLANK = Line("")


def wrap(text: str, width: int, *, indent: int = 2, hanging: int = 2, style: str | None = None) -> list[Line]:
    """Wrap a paragraph. Its later lines are indented by `hanging` more spaces than its first."""
    lines = textwrap.wrap(
        printable(text),
        max(width, _MIN_WIDTH),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Line(line, style) for line in lines]
