"""This module holds the styled, wrapped lines that the terminal's reports are made of."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE

VERDICT_STYLES = {BETTER: "green", WORSE: "red"}
_MIN_WIDTH = 40


class Line(NamedTuple):
    """A line of the report has a style, which is a keyword of pytest's terminal writer."""

    text: str
    style: str | None = None


BLANK = Line("")


def titled_sections(sections: Mapping[str, Sequence[Line]]) -> Iterator[Line]:
    """Yield each section that has any lines, after a blank line and its title."""
    for title, lines in sections.items():
        if lines:
            yield BLANK
            yield Line(title, "bold")
            yield from lines


def command_lines(command: str | None) -> Iterator[Line]:
    """Yield the line of a shell command, if there is one. It is never wrapped, so that it can be copied."""
    if command:
        yield Line(f"    {printable(command)}", "cyan")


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
