"""This module writes the overview that the terminal shows in place of each report of a large run.

The overview gives the verdict, what failed, and whatever bears on trusting the numbers. Every list
in it has a limit, and counts what it leaves out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pytest_policyeval.base.formatting import counted, printable
from pytest_policyeval.gates.pool import FAILED, PASSED, SKIPPED
from pytest_policyeval.results.summary import EvaluationSummary, Gate, Gated, RunSummary, SuiteSummary
from pytest_policyeval.results.sweeps.replay import split_off_command
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE

from .advice import replay_command
from .cases import CaseLines, failed_case_lines, search_lines
from .headline import OwnedGate, gate_outcome, gate_reason, heading, verdict_reason
from .lines import BLANK, Line, wrap
from .sweeps import sweep_lines
from .wording import (
    comparison_caveat,
    comparison_headline,
    early_stop_phrase,
    safety_phrases,
    spot_check_phrase,
    strongest_phrase,
)

# With more evaluations than this, a run is large. A full report takes about 50 lines.
MAX_FULL_REPORTS = 10

_FAILED_SHOWN = 10
_ENTRIES_SHOWN = 5
# This is the limit for the gates or the cases of one evaluation.
_DETAILS_SHOWN = 3
_NAMES_SHOWN = 8
_HEADING_STYLES = {PASSED: "green", FAILED: "red"}
_COMPARISON_STYLES = {BETTER: "green", WORSE: "red"}
# An undecided gate fails, with a message that starts with this.
_UNDECIDED = "Undecided"

_Owner = TypeVar("_Owner", bound=Gated)


def is_shortened(evaluations: int, verbose: bool) -> bool:
    """Return whether the terminal shows the overview for a run with this many evaluations."""
    return evaluations > MAX_FULL_REPORTS and not verbose


def overview(run: RunSummary, width: int) -> Iterator[Line]:
    """Yield the overview of a run.

    Args:
        run: The finished run.
        width: The terminal's width in columns. Sentences are wrapped to it. Commands never are, so
            that they can be copied.
    """
    evaluations = sorted(run.evaluations, key=_success_rate)
    failed = [each for each in evaluations if _failed_gates(each)]
    failed_in_detail = {each.name for each in failed[:_FAILED_SHOWN]}
    worse = [each for each in evaluations if _is_worse(each) and each.name not in failed_in_detail]
    others = [each for each in evaluations if not _failed_gates(each) and not _is_worse(each)]

    yield from _verdict(run, len(failed), width)
    sections = {
        "FAILED": list(_failed(failed, width)),
        "WORSE THAN THE BASELINE": list(_entries(worse, _worse_entry, width)),
        "PINNED CASES THAT FAIL": list(_pinned_cases(evaluations, width)),
        "SEARCH": list(_searches(evaluations, width)),
        "SWEEPS": list(_sweeps(evaluations, width)),
        "SUITES": list(_suites(run.suites, width)),
        "OTHER GATES": list(_other_gates(run, width)),
        "NOTICES": list(_notices(run, width)),
        "SAFETY": list(_safety(evaluations, width)),
        "ADVERSARIES": list(_adversaries(run, width)),
        "LOWEST SUCCESS RATES OF THE REST": list(_lowest_rates(others, width)),
    }
    for title, lines in sections.items():
        if lines:
            yield BLANK
            yield Line(title, "bold")
            yield from lines
    yield BLANK
    yield from wrap("For each evaluation's full report, open report.html or add -v.", width, indent=0)


# The verdict


def _verdict(run: RunSummary, failed: int, width: int) -> Iterator[Line]:
    words = heading(run).words
    style = _HEADING_STYLES.get(words, "yellow")
    yield from wrap(f"{words.upper()}: {verdict_reason(run)}", width, indent=0, style=style)
    if failed:
        yield from wrap(f"{failed:,} of {counted(len(run.evaluations), 'evaluation')} failed a gate.", width)
    verdicts = [each.comparison.verdict for each in run.evaluations if each.comparison]
    if not verdicts:
        return
    text = (
        f"Against the baseline: {verdicts.count(WORSE):,} worse, {verdicts.count(BETTER):,} better, "
        f"{verdicts.count(NO_CLEAR_DIFFERENCE):,} with no clear difference"
    )
    if NO_CLEAR_DIFFERENCE in verdicts:
        text += ", which is not the same as equal"
    yield from wrap(f"{text}.", width)


# What failed


def _failed(failed: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    for evaluation in failed[:_FAILED_SHOWN]:
        yield from _failed_entry(evaluation, width)
    left_out = failed[_FAILED_SHOWN:]
    yield from _left_out(left_out, width)
    undecided = [each for each in left_out if any(map(_is_undecided, each.gates))]
    if undecided:
        yield from wrap(f"Of those, {len(undecided):,} had an undecided gate: {_names(undecided)}", width)


def _failed_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    text = _rate_phrase(evaluation)
    if _is_worse(evaluation):
        text += ", worse than the baseline"
    yield from wrap(text, width, style="bold")
    yield from _failed_gate_lines(evaluation, width)
    yield from _replay(evaluation)


def _failed_gate_lines(owner: Gated, width: int) -> Iterator[Line]:
    gates = _failed_gates(owner)
    for gate in gates[:_DETAILS_SHOWN]:
        reason, command = split_off_command(gate.message)
        yield from wrap(f"{gate.name}: {reason}", width, indent=4, style="red")
        yield from _command(command)
    left_out = gates[_DETAILS_SHOWN:]
    if left_out:
        text = f"and {counted(len(left_out), 'more failed gate')}"
        if undecided := sum(map(_is_undecided, left_out)):
            text += f" ({undecided:,} undecided)"
        yield from wrap(f"{text}: {_short_list([gate.name for gate in left_out])}", width, indent=4, style="red")


def _worse_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    yield from wrap(_rate_phrase(evaluation), width, style="bold")
    yield from wrap(str(evaluation.comparison), width, indent=4, style="red")
    yield from _replay(evaluation)


def _replay(evaluation: EvaluationSummary) -> Iterator[Line]:
    row = _failure_to_replay(evaluation)
    if row is not None:
        yield from _command(replay_command(evaluation, row))


def _failure_to_replay(evaluation: EvaluationSummary) -> EpisodeResult | None:
    """Return the worst failure of the commonest kind. One that the baseline solved comes first."""
    failures = [row for group in evaluation.policy.failure_groups for row in group.rows]
    if evaluation.comparison:
        regressed = set(evaluation.comparison._regressions)
        for row in failures:
            if row.number in regressed:
                return row
    return next(iter(failures), None)


# Pinned cases, searches and sweeps


def _pinned_cases(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    with_failures = [each for each in evaluations if failed_case_lines(each)]
    yield from _entries(with_failures, _pinned_entry, width)
    known = [each for each in evaluations if any(result.case.known and not result.holds for result in each.cases)]
    if known:
        yield from wrap(f"Cases that are known to fail still do, in {_names(known)}", width)


def _pinned_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    cases = failed_case_lines(evaluation)
    for case in cases[:_DETAILS_SHOWN]:
        yield from wrap(f"{evaluation.name}: {case.name}", width, style="red")
        yield from _command(case.replay)
    yield from _cases_left_out(cases, width)


def _searches(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    with_findings = []
    without_findings = []
    for evaluation in evaluations:
        if any(search.result.found_after is not None for search in evaluation.searches):
            with_findings.append(evaluation)
        elif evaluation.searches:
            without_findings.append(evaluation)
    yield from _entries(with_findings, _search_entry, width)
    if without_findings:
        yield from wrap(f"Nothing was found, which proves no rate, in {_names(without_findings)}", width)


def _search_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for search in evaluation.searches:
        outcome, cases = search_lines(evaluation, search)
        yield from wrap(f"{evaluation.name}: {outcome}", width)
        for case in cases[:_DETAILS_SHOWN]:
            yield from wrap(case.headline, width, indent=4, style="red")
            yield from _command(case.replay)
            yield from _command(case.pin)
        yield from _cases_left_out(cases, width)


def _cases_left_out(cases: Sequence[CaseLines], width: int) -> Iterator[Line]:
    names = [case.name for case in cases[_DETAILS_SHOWN:]]
    if names:
        yield from wrap(f"and {counted(len(names), 'more case')}: {_short_list(names)}", width, indent=4)


def _sweeps(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    worse = []
    others = []
    for evaluation in evaluations:
        if any(sweep_lines(sweep).worse for sweep in evaluation.sweeps):
            worse.append(evaluation)
        elif evaluation.sweeps:
            others.append(evaluation)
    # The two have their own limits, so that what is cut from the first is known to be worse.
    yield from _entries(worse, _sweep_entry, width)
    yield from _entries(others, _sweep_entry, width)


def _sweep_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for lines in map(sweep_lines, evaluation.sweeps):
        yield from wrap(f"{evaluation.name}: {lines.headline}", width)
        if lines.worse:
            yield from wrap(lines.worse, width, indent=4, style="red")


# Suites, and the gates that did not fail


def _suites(suites: Sequence[SuiteSummary], width: int) -> Iterator[Line]:
    ordered = sorted(suites, key=lambda suite: (not _failed_gates(suite), not _is_worse(suite)))
    yield from _entries(ordered, _suite_entry, width)
    left_out = ordered[_ENTRIES_SHOWN:]
    if failed := [suite for suite in left_out if _failed_gates(suite)]:
        yield from wrap(f"Of those, {len(failed):,} failed a gate: {_names(failed)}", width, style="red")
    if worse := [suite for suite in left_out if _is_worse(suite)]:
        yield from wrap(f"Of those, {len(worse):,} did worse than the baseline: {_names(worse)}", width, style="red")


def _suite_entry(suite: SuiteSummary, width: int) -> Iterator[Line]:
    yield from wrap(_rate_phrase(suite), width, style="bold")
    if comparison := suite.comparison:
        style = _COMPARISON_STYLES.get(comparison.verdict)
        yield from wrap(comparison_headline(comparison), width, indent=4, style=style)
        if caveat := comparison_caveat(comparison):
            yield from wrap(caveat, width, indent=4)
    yield from _failed_gate_lines(suite, width)


def _other_gates(run: RunSummary, width: int) -> Iterator[Line]:
    """Yield the gates that were skipped or caught, or passed with a note, and one example of each outcome."""
    by_outcome: dict[str, list[OwnedGate]] = {}
    for owner in run.gated:
        for gate in owner.gates:
            if outcome := _outcome_to_mention(gate):
                by_outcome.setdefault(outcome, []).append(OwnedGate(owner, gate))
    for outcome, gates in by_outcome.items():
        names = _names([each.owner for each in gates])
        yield from wrap(f"{counted(len(gates), 'gate')} {outcome}, in {names}", width, style="yellow")
        first = gates[0].gate
        yield from wrap(f"{first.name}: {gate_reason(first)}", width, indent=4)
        if len(gates) > 1:
            yield from wrap(f"and {len(gates) - 1:,} more", width, indent=4)


def _outcome_to_mention(gate: Gate) -> str | None:
    if gate.status == FAILED:
        return None
    if gate.status == SKIPPED and gate.excused:
        return "missed as expected"
    if gate.status != PASSED:
        return gate_outcome(gate)
    if gate.note:
        return "passed with a note"
    return None


# What bears on trusting the numbers


def _notices(run: RunSummary, width: int) -> Iterator[Line]:
    """Yield every kind of notice, with those that have it and the first of its texts."""
    owners: dict[str, list[Gated]] = {}
    texts: dict[str, list[str]] = {}
    for owner in run.gated:
        for notice in _caveats(owner):
            owners.setdefault(notice.kind, []).append(owner)
            texts.setdefault(notice.kind, []).append(notice.text)
    for kind in owners:
        yield from wrap(f"{kind}, in {_names(owners[kind])}", width, style="yellow")
        first, *others = dict.fromkeys(texts[kind])
        if others:
            yield from wrap(f"{owners[kind][0].name}: {first}", width, indent=4, hanging=0)
            yield from wrap(f"and {len(others):,} more with another text", width, indent=4)
        else:
            yield from wrap(first, width, indent=4, hanging=0)


def _caveats(owner: Gated) -> Iterator[Notice]:
    """Yield the notices, and as further notices the warnings that a full report has in other places."""
    yield from owner.notices
    if stopped := early_stop_phrase(owner):
        yield Notice("stopped early", stopped)
    if isinstance(owner, SuiteSummary):
        return
    checks = [check for of_role in owner.spot_checks.values() for check in of_role]
    if any(check.why_not is not None for check in checks):
        yield Notice("incomplete spot check", spot_check_phrase(owner))
    for recording in owner.all_recordings:
        if recording.has_failed_video:
            yield Notice("no video", str(recording.no_video))


# The other results


def _safety(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    unsafe = [each for each in evaluations if _safe_rate(each) < 1]
    yield from _entries(sorted(unsafe, key=_safe_rate), _safety_entry, width)


def _safety_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    yield from wrap(f"{evaluation.name}: {safety_phrases(evaluation, POLICY)[0]}", width)


def _adversaries(run: RunSummary, width: int) -> Iterator[Line]:
    sets = run.adversary_sets
    for adversaries in sets[:_ENTRIES_SHOWN]:
        yield from wrap(f"{adversaries.name}: {strongest_phrase(adversaries)}", width)
    if len(sets) > _ENTRIES_SHOWN:
        yield from wrap(f"and {len(sets) - _ENTRIES_SHOWN:,} more", width)


def _lowest_rates(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    """Yield the first of the evaluations, which are sorted by success rate."""
    for index, evaluation in enumerate(evaluations[:_ENTRIES_SHOWN]):
        yield from wrap(_rate_phrase(evaluation), width)
        if index == 0:
            # If only a suite's gate failed, or there is no gate, this is the only episode on offer.
            yield from _replay(evaluation)
    if len(evaluations) > _ENTRIES_SHOWN:
        yield from wrap(f"and {len(evaluations) - _ENTRIES_SHOWN:,} more", width)


# Lists and phrases


def _entries(owners: Sequence[_Owner], entry: Callable[[_Owner, int], Iterator[Line]], width: int) -> Iterator[Line]:
    """Yield the entries of the first few evaluations or suites, and count the rest."""
    for owner in owners[:_ENTRIES_SHOWN]:
        yield from entry(owner, width)
    yield from _left_out(owners[_ENTRIES_SHOWN:], width)


def _left_out(owners: Sequence[Gated], width: int) -> Iterator[Line]:
    if owners:
        yield from wrap(f"and {len(owners):,} more: {_names(owners)}", width)


def _names(owners: Sequence[Gated]) -> str:
    return _short_list(list(dict.fromkeys(owner.name for owner in owners)))


def _short_list(names: Sequence[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN:,} more"
    return text


def _command(command: str | None) -> Iterator[Line]:
    if command:
        yield Line(f"    {printable(command)}", "cyan")


def _rate_phrase(owner: Gated) -> str:
    success = owner.policy.success
    if success is None:
        return f"{owner.name}: {counted(len(owner.policy.rows), 'episode')}, no success rule"
    return f"{owner.name}: {success}"


def _success_rate(evaluation: EvaluationSummary) -> float:
    """Return the policy's success rate, or infinity if it has none, so that it is sorted last."""
    if evaluation.policy.success is None:
        return math.inf
    return evaluation.policy.success.rate


def _safe_rate(evaluation: EvaluationSummary) -> float:
    """Return the share of episodes in which the policy stayed safe. Without margins, none is unsafe."""
    if evaluation.policy.safe is None:
        return 1.0
    return evaluation.policy.safe.rate


def _failed_gates(owner: Gated) -> list[Gate]:
    return [gate for gate in owner.gates if gate.status == FAILED]


def _is_undecided(gate: Gate) -> bool:
    return gate.status == FAILED and gate.message.startswith(_UNDECIDED)


def _is_worse(owner: Gated) -> bool:
    return owner.comparison is not None and owner.comparison.verdict == WORSE
