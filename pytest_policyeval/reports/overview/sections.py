"""This module writes the overview that the terminal shows in place of each report of a large run.

The overview gives the verdict, what failed, and whatever bears on trusting the numbers. Every list
in it has a limit, and counts what it leaves out.
"""

import math
from collections.abc import Iterator, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.gates.pool import FAILED, PASSED
from pytest_policyeval.reports.advice import replay_command
from pytest_policyeval.reports.headline import heading, verdict_reason
from pytest_policyeval.reports.lines import BLANK, VERDICT_STYLES, Line, command_lines, titled_sections, wrap
from pytest_policyeval.reports.wording import (
    comparison_caveat,
    comparison_headline,
    safety_phrases,
    strongest_phrase,
)
from pytest_policyeval.results.summary import EvaluationSummary, Gate, Gated, RunSummary, SuiteSummary
from pytest_policyeval.results.sweeps.replay import split_off_command
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.stats.paired.mcnemar import BETTER, NO_CLEAR_DIFFERENCE, WORSE

from .caveats import notice_section, other_gate_section
from .explorations import pinned_case_section, search_section, sweep_section
from .lists import (
    DETAILS_SHOWN,
    ENTRIES_SHOWN,
    first_entries,
    left_out_line,
    names_of,
    rate_phrase,
    short_list,
)

# With more evaluations than this, a run is large. A full report takes about 50 lines.
MAX_FULL_REPORTS = 10

_FAILED_SHOWN = 10
_HEADING_STYLES = {PASSED: "green", FAILED: "red"}
# An undecided gate fails, with a message that starts with this.
_UNDECIDED = "Undecided"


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
        "WORSE THAN THE BASELINE": list(first_entries(worse, _worse_entry, width)),
        "PINNED CASES THAT FAIL": list(pinned_case_section(evaluations, width)),
        "SEARCH": list(search_section(evaluations, width)),
        "SWEEPS": list(sweep_section(evaluations, width)),
        "SUITES": list(_suites(run.suites, width)),
        "OTHER GATES": list(other_gate_section(run, width)),
        "NOTICES": list(notice_section(run, width)),
        "SAFETY": list(_safety(evaluations, width)),
        "ADVERSARIES": list(_adversaries(run, width)),
        "LOWEST SUCCESS RATES OF THE REST": list(_lowest_rates(others, width)),
    }
    yield from titled_sections(sections)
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
    yield from left_out_line(left_out, width)
    undecided = [each for each in left_out if any(map(_is_undecided, each.gates))]
    if undecided:
        yield from wrap(f"Of those, {len(undecided):,} had an undecided gate: {names_of(undecided)}", width)


def _failed_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    text = rate_phrase(evaluation)
    if _is_worse(evaluation):
        text += ", worse than the baseline"
    yield from wrap(text, width, style="bold")
    yield from _failed_gate_lines(evaluation, width)
    yield from _replay(evaluation)


def _failed_gate_lines(owner: Gated, width: int) -> Iterator[Line]:
    gates = _failed_gates(owner)
    for gate in gates[:DETAILS_SHOWN]:
        reason, command = split_off_command(gate.message)
        yield from wrap(f"{gate.name}: {reason}", width, indent=4, style="red")
        yield from command_lines(command)
    left_out = gates[DETAILS_SHOWN:]
    if left_out:
        text = f"and {counted(len(left_out), 'more failed gate')}"
        if undecided := sum(map(_is_undecided, left_out)):
            text += f" ({undecided:,} undecided)"
        yield from wrap(f"{text}: {short_list([gate.name for gate in left_out])}", width, indent=4, style="red")


def _worse_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    yield from wrap(rate_phrase(evaluation), width, style="bold")
    yield from wrap(str(evaluation.comparison), width, indent=4, style="red")
    yield from _replay(evaluation)


def _replay(evaluation: EvaluationSummary) -> Iterator[Line]:
    row = _failure_to_replay(evaluation)
    if row is not None:
        yield from command_lines(replay_command(evaluation, row))


def _failure_to_replay(evaluation: EvaluationSummary) -> EpisodeResult | None:
    """Return the worst failure of the commonest kind. One that the baseline solved comes first."""
    failures = [row for group in evaluation.policy.failure_groups for row in group.rows]
    if evaluation.comparison:
        regressed = set(evaluation.comparison._regressions)
        for row in failures:
            if row.number in regressed:
                return row
    return next(iter(failures), None)


# Suites


def _suites(suites: Sequence[SuiteSummary], width: int) -> Iterator[Line]:
    ordered = sorted(suites, key=lambda suite: (not _failed_gates(suite), not _is_worse(suite)))
    yield from first_entries(ordered, _suite_entry, width)
    left_out = ordered[ENTRIES_SHOWN:]
    if failed := [suite for suite in left_out if _failed_gates(suite)]:
        yield from wrap(f"Of those, {len(failed):,} failed a gate: {names_of(failed)}", width, style="red")
    if worse := [suite for suite in left_out if _is_worse(suite)]:
        yield from wrap(f"Of those, {len(worse):,} did worse than the baseline: {names_of(worse)}", width, style="red")


def _suite_entry(suite: SuiteSummary, width: int) -> Iterator[Line]:
    yield from wrap(rate_phrase(suite), width, style="bold")
    if comparison := suite.comparison:
        style = VERDICT_STYLES.get(comparison.verdict)
        yield from wrap(comparison_headline(comparison), width, indent=4, style=style)
        if caveat := comparison_caveat(comparison):
            yield from wrap(caveat, width, indent=4)
    yield from _failed_gate_lines(suite, width)


# The other results


def _safety(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    unsafe = [each for each in evaluations if _safe_rate(each) < 1]
    yield from first_entries(sorted(unsafe, key=_safe_rate), _safety_entry, width)


def _safety_entry(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    yield from wrap(f"{evaluation.name}: {safety_phrases(evaluation, POLICY)[0]}", width)


def _adversaries(run: RunSummary, width: int) -> Iterator[Line]:
    sets = run.adversary_sets
    for adversaries in sets[:ENTRIES_SHOWN]:
        yield from wrap(f"{adversaries.name}: {strongest_phrase(adversaries)}", width)
    if len(sets) > ENTRIES_SHOWN:
        yield from wrap(f"and {len(sets) - ENTRIES_SHOWN:,} more", width)


def _lowest_rates(evaluations: Sequence[EvaluationSummary], width: int) -> Iterator[Line]:
    """Yield the first of the evaluations, which are sorted by success rate."""
    for index, evaluation in enumerate(evaluations[:ENTRIES_SHOWN]):
        yield from wrap(rate_phrase(evaluation), width)
        if index == 0:
            # If only a suite's gate failed, or there is no gate, this is the only episode on offer.
            yield from _replay(evaluation)
    if len(evaluations) > ENTRIES_SHOWN:
        yield from wrap(f"and {len(evaluations) - ENTRIES_SHOWN:,} more", width)


# Ranking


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
