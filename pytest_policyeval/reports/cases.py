"""This module words searches and their cases, for the terminal, summary.md and report.html."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_policyeval.base.formatting import command_line
from pytest_policyeval.results.cases.wording import how_it_went
from pytest_policyeval.results.searches.replay import pin_command, replay_command
from pytest_policyeval.results.searches.summary import SearchSummary
from pytest_policyeval.results.searches.wording import (
    case_details,
    case_headline,
    what_was_found,
)
from pytest_policyeval.results.summary import EvaluationSummary
from pytest_policyeval.schema.recordings import CaseRecording
from pytest_policyeval.schema.searches import FoundCase


class CaseLines(NamedTuple):
    """What a report says of one case, which a search found or which is pinned."""

    name: str
    headline: str
    details: Sequence[str]
    recordings: Sequence[CaseRecording]
    replay: str | None = None
    pin: str | None = None


class SearchLines(NamedTuple):
    """What a report says of one search."""

    outcome: str
    cases: Sequence[CaseLines]


def search_lines(evaluation: EvaluationSummary, search: SearchSummary) -> SearchLines:
    outcome = f"The search found {what_was_found(evaluation.plan, search.result)}"
    return SearchLines(outcome, [found_case_lines(evaluation, case) for case in search.result.cases])


def found_case_lines(evaluation: EvaluationSummary, case: FoundCase) -> CaseLines:
    plan = evaluation.plan
    batch, row, _ = case.example
    return CaseLines(
        name=case.name,
        headline=case_headline(plan, case),
        details=case_details(plan, case),
        recordings=evaluation.recordings_of_case(case.name, row),
        replay=replay_command(plan, batch, row) if case.repeats else None,
        pin=pin_command(plan, case),
    )


def failed_case_lines(evaluation: EvaluationSummary) -> list[CaseLines]:
    """Return the lines of each pinned case that fails its gate."""
    plan = evaluation.plan
    lines = []
    for result in evaluation.cases:
        if result.holds or result.case.known:
            continue
        replay = None
        if plan.replay is not None:
            replay = command_line(plan.replay.of_item(result.case.gate_name))
        recordings = evaluation.recordings_of_case(result.recording_name, result.failures[0].row)
        lines.append(CaseLines(result.case.name, how_it_went(plan, result), (), recordings, replay))
    return lines
