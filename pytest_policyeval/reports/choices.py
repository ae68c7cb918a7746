"""This module words a selection or a bisection, for the terminal, summary.md and report.html."""

from typing import NamedTuple

from pytest_policyeval.results.choices import bisection_sentences, selection_sentences
from pytest_policyeval.schema.choices import Bisection, Selection


class ChoiceLines(NamedTuple):
    """What a report says of how its policy was chosen."""

    title: str
    sentences: list[str]


def choice_lines(choice: Selection | Bisection) -> ChoiceLines:
    if isinstance(choice, Selection):
        return ChoiceLines("Selection", selection_sentences(choice))
    return ChoiceLines("Bisection", bisection_sentences(choice))
