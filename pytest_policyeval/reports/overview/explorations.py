"""This module writes the overview's sections on pinned cases, searches and sweeps."""

from collections.abc import Iterator, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.reports.cases import CaseLines, failed_case_lines, search_lines
from pytest_policyeval.reports.lines import Line, command_lines, wrap
from pytest_policyeval.reports.sweeps import sweep_lines
from pytest_policyeval.results.summary import EvaluationSummary

from .lists import DETAILS_SHOWN, first_entries, names_of, short_list


def pinned_case_section(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    with_failures = [each for each in evaluations if failed_case_lines(each)]
    yield from first_entries(with_failures, _pinned_entry, width)
    known = [each for each in evaluations if any(result.case.known and not result.holds for result in each.cases)]
    if known:
        yield from wrap(f"Cases that are known to fail still do, in {names_of(known)}", width)


def _pinned_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    cases = failed_case_lines(evaluation)
    for case in cases[:DETAILS_SHOWN]:
        yield from wrap(f"{evaluation.name}: {case.name}", width, style="red")
        yield from command_lines(case.replay)
    yield from _cases_left_out(cases, width)


def search_section(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    with_findings = []
    without_findings = []
    for evaluation in evaluations:
        if any(search.result.found_after is not None for search in evaluation.searches):
            with_findings.append(evaluation)
        elif evaluation.searches:
            without_findings.append(evaluation)
    yield from first_entries(with_findings, _search_entry, width)
    if without_findings:
        yield from wrap(f"Nothing was found, which proves no rate, in {names_of(without_findings)}", width)


def _search_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for search in evaluation.searches:
        outcome, cases = search_lines(evaluation, search)
        yield from wrap(f"{evaluation.name}: {outcome}", width)
        for case in cases[:DETAILS_SHOWN]:
            yield from wrap(case.headline, width, indent=4, style="red")
            yield from command_lines(case.replay)
            yield from command_lines(case.pin)
        yield from _cases_left_out(cases, width)


def _cases_left_out(cases: Sequence[CaseLines], width: int) -> Iterator[Line]:
    names = [case.name for case in cases[DETAILS_SHOWN:]]
    if names:
        yield from wrap(f"and {counted(len(names), 'more case')}: {short_list(names)}", width, indent=4)


def sweep_section(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    worse = []
    others = []
    for evaluation in evaluations:
        if any(sweep_lines(sweep).worse for sweep in evaluation.sweeps):
            worse.append(evaluation)
        elif evaluation.sweeps:
            others.append(evaluation)
    # The two have their own limits, so that what is cut from the first is known to be worse.
    yield from first_entries(worse, _sweep_entry, width)
    yield from first_entries(others, _sweep_entry, width)


def _sweep_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for lines in map(sweep_lines, evaluation.sweeps):
        yield from wrap(f"{evaluation.name}: {lines.headline}", width)
        if lines.worse:
            yield from wrap(lines.worse, width, indent=4, style="red")
