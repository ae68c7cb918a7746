"""This module writes the report that ends a run on the terminal."""

from collections.abc import Iterator, Sequence

from pytest_policyeval.base.formatting import counted, episode_list, percent, printable
from pytest_policyeval.gates.pool import FAILED, PASSED
from pytest_policyeval.results.result import Result, interleaved_failures
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gated, RunSummary, SuiteSummary
from pytest_policyeval.results.sweeps.replay import split_off_command
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY

from .advice import next_steps, replay_command
from .cases import CaseLines, failed_case_lines, search_lines
from .choices import choice_lines
from .columns import aligned_lines
from .headline import gate_outcome, gate_reason
from .lines import BLANK, VERDICT_STYLES, Line, command_lines, titled_sections, wrap
from .overview.sections import is_shortened, overview
from .sweeps import sweep_lines
from .wording import (
    NOT_RECORDED,
    adversary_cell,
    adversary_of,
    bin_range,
    comparison_caveat,
    comparison_headline,
    conditions_phrase,
    early_stop_phrase,
    how_it_ended,
    level_phrase,
    metric_range,
    missed_phrase,
    other_failures_phrase,
    safety_phrases,
    shown_metrics,
    strongest_phrase,
    tested_facts,
)

_FAILURES_SHOWN = 3
_GROUPS_SHOWN = 6
_ROLE_STYLES = {POLICY: "bold"}
_GATE_STYLES = {PASSED: "green", FAILED: "red"}


def run_sections(run: RunSummary, width: int, *, verbose: bool = False) -> Iterator[tuple[str, Iterator[Line]]]:
    """Yield the title and the lines of each part of a run's report.

    Args:
        run: The finished run.
        width: The terminal's width in columns.
        verbose: Whether even a large run gets each evaluation's report, in place of the overview.
    """
    if is_shortened(len(run.evaluations), verbose):
        yield counted(len(run.evaluations), "evaluation"), overview(run, width)
    else:
        yield from _full_reports(run, width)
    if run.choice is not None:
        title, sentences = choice_lines(run.choice)
        yield title.lower(), (line for sentence in sentences for line in wrap(sentence, width, hanging=0))


def _full_reports(run: RunSummary, width: int) -> Iterator[tuple[str, Iterator[Line]]]:
    for evaluation in run.evaluations:
        yield evaluation.name, terminal_report(evaluation, width)
    for suite in run.suites:
        yield suite.name, suite_report(suite, width)
    for adversaries in run.adversary_sets:
        yield f"{adversaries.name} against each adversary", adversary_set_report(adversaries)


def terminal_report(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    """Yield the report of one evaluation.

    Args:
        evaluation: The finished evaluation.
        width: The terminal's width in columns. Sentences are wrapped to it. Commands never are, so
            that they can be copied.
    """
    notices = list(_notices(evaluation, width))
    yield from notices
    sections = {
        "RESULT": list(_result(evaluation, width)),
        "WHAT WAS TESTED": list(_tested(evaluation, width)),
        "WENT WRONG": list(_went_wrong(evaluation, width)),
        "SEARCH": list(_searches(evaluation, width)),
        "PINNED CASES THAT FAIL": list(_failed_cases(evaluation, width)),
        "NEXT": list(_next_steps(evaluation, width)),
    }
    body = list(titled_sections(sections))
    # The report does not begin with a blank line.
    if not notices:
        body = body[1:]
    yield from body
    for reason in dict.fromkeys(each.no_video for each in evaluation.all_recordings if each.has_failed_video):
        yield BLANK
        yield from wrap(f"Recordings have no video: {reason}", width, indent=0)


def suite_report(suite: SuiteSummary, width: int) -> Iterator[Line]:
    """Yield the report of a suite: each member's rates, then the pooled rates and the gates.

    Args:
        suite: The finished suite.
        width: The terminal's width in columns.
    """
    yield from _notices(suite, width)
    name_width = max(len(member.name) for member in suite.members)
    for member in suite.members:
        rates = [str(result.success) for result in member.results.values() if result.success]
        text = f"{member.name:<{name_width}}  {' against '.join(rates)}"
        yield from wrap(text, width, hanging=name_width + 2)
    yield BLANK
    yield from _rates(suite, width)
    if suite.comparison:
        yield from wrap(level_phrase(suite), width)
    yield from _gates(suite, width)


def adversary_set_report(adversaries: AdversarySet) -> Iterator[Line]:
    """Yield a table of the results against each adversary, and name the strongest."""
    first = adversaries.members[0]
    rows = [["adversary", *map(first.label, first.results)]]
    for member in adversaries.members:
        cells = [adversary_cell(member, role) for role in first.results]
        rows.append([adversary_of(member), *cells])
    yield from _table(rows)
    yield Line(f"  {printable(strongest_phrase(adversaries))}", "bold")


def _notices(evaluation: Gated, width: int) -> Iterator[Line]:
    for notice in evaluation.notices:
        yield from wrap(f"NOTICE  {notice.text}", width, indent=0, hanging=8, style="yellow")


def _result(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    yield from _rates(evaluation, width)
    yield from _calibration(evaluation)
    yield BLANK
    yield from _checks_and_metrics(evaluation)
    yield from _failure_groups(evaluation.policy, width)
    yield from _sweeps(evaluation, width)
    yield from _gates(evaluation, width)


def _rates(evaluation: Gated, width: int) -> Iterator[Line]:
    for role, result in evaluation.results.items():
        text = f"{evaluation.label(role)} {_success_phrase(result)}"
        yield from wrap(text, width, style=_ROLE_STYLES.get(role))
    comparison = evaluation.comparison
    if comparison is not None:
        style = VERDICT_STYLES.get(comparison.verdict)
        yield from wrap(comparison_headline(comparison), width, style=style)
        if caveat := comparison_caveat(comparison):
            yield from wrap(caveat, width, indent=4, hanging=0)
    if stopped := early_stop_phrase(evaluation):
        yield from wrap(stopped, width, hanging=0, style="yellow")
    for role in evaluation.results:
        yield from _safety(evaluation, role, width)


def _success_phrase(result: Result) -> str:
    success = result.success
    if success is None:
        return f"ran {counted(len(result.rows), 'episode')}; with no rule, there is no success rate"
    return f"succeeded in {success.count:,} of {success.n:,}: {percent(success.rate)}{success._range}"


def _safety(evaluation: Gated, role: str, width: int) -> Iterator[Line]:
    phrases = safety_phrases(evaluation, role)
    if not phrases:
        return
    yield BLANK
    yield from wrap(f"{evaluation.label(role)} {phrases[0]}", width, style=_ROLE_STYLES.get(role))
    for phrase in phrases[1:]:
        yield from wrap(phrase, width, indent=4)


def _calibration(evaluation: EvaluationSummary) -> Iterator[Line]:
    certificate = evaluation.certificates.get(POLICY)
    if certificate is None or not certificate.calibration:
        return
    rows = [["value at the start", "succeeded"]]
    for value_bin in certificate.calibration:
        rows.append([bin_range(value_bin), str(value_bin.success)])
    yield BLANK
    yield from _table(rows)


def _failure_groups(result: Result, width: int) -> Iterator[Line]:
    groups = result.failure_groups
    if groups:
        yield BLANK
    for group in groups[:_GROUPS_SHOWN]:
        text = f"{len(group.rows):,} {missed_phrase(group)}: {episode_list(group.episodes)}"
        yield from wrap(text, width)
    if len(groups) > _GROUPS_SHOWN:
        yield Line(f"  {other_failures_phrase(groups[_GROUPS_SHOWN:])}")


def _sweeps(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    if evaluation.sweeps:
        yield BLANK
    for lines in map(sweep_lines, evaluation.sweeps):
        yield from wrap(lines.headline, width, style="bold")
        if lines.worse:
            yield from wrap(lines.worse, width, indent=4, style="red")
        yield from wrap(lines.scope, width, indent=4)


def _gates(evaluation: Gated, width: int) -> Iterator[Line]:
    if evaluation.gates:
        yield BLANK
    for gate in evaluation.gates:
        text = f"{gate_outcome(gate).upper()} {gate.name}"
        reason, command = split_off_command(gate_reason(gate))
        if reason:
            text += f": {reason}"
        yield from wrap(text, width, style=_GATE_STYLES.get(gate.status, "yellow"))
        yield from command_lines(command)


def _checks_and_metrics(evaluation: EvaluationSummary) -> list[Line]:
    results = list(evaluation.results.values())
    rows = []
    if evaluation.baseline:
        rows.append(["", *evaluation.results])
    for name in evaluation.check_names:
        rows.append([name, *(_check_count(result, name) for result in results)])
    for name in shown_metrics(evaluation):
        rows.append([name, *(metric_range(result, name) for result in results)])
    if any(result.clipped for result in results):
        rows.append(["steps clipped", *(percent(result.clipped) for result in results)])
    return _table(rows, right_from=1)


def _check_count(result: Result, name: str) -> str:
    rate = result.checks.get(name)
    if rate is None:
        return "-"
    return f"{rate.count:,}/{rate.n:,}"


def _tested(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for name, fact in tested_facts(evaluation).items():
        yield from wrap(f"{name:<12}{fact}", width, hanging=12)


def _went_wrong(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    regressed: set[int] = set()
    if evaluation.comparison:
        regressed.update(evaluation.comparison._regressions)
    for row in _failures_to_show(evaluation.policy):
        text = f"episode {row.number}: {how_it_ended(row)}"
        if row.number in regressed:
            text += "; the baseline solved it"
        yield from wrap(text, width)
        if row.conditions:
            yield from wrap(conditions_phrase(evaluation.plan, row), width, indent=4, hanging=0)
        if row.checks:
            yield from wrap(_check_outcomes(row), width, indent=4, hanging=0)
        if recording := evaluation.recording(POLICY, row.number):
            yield Line(f"    {recording.files['mcap']}")
        else:
            yield Line(f"    {NOT_RECORDED}")
        yield from command_lines(replay_command(evaluation, row))


def _failures_to_show(result: Result) -> list[EpisodeResult]:
    """Return the worst failure of each kind, then the second worst of each, while there is room."""
    groups_shown = min(len(result.failure_groups), _GROUPS_SHOWN)
    return interleaved_failures(result)[: max(_FAILURES_SHOWN, groups_shown)]


def _check_outcomes(row: EpisodeResult) -> str:
    """Return each check's outcome. One that failed the episode is in capitals."""
    notes = dict(row.notes)
    parts = []
    for name, held in row.checks.items():
        if held:
            part = f"{name}: yes"
        elif name in row.missed:
            part = f"{name}: NO"
        else:
            part = f"{name}: no"
        if name in notes:
            part += f" ({notes[name]})"
        parts.append(part)
    return ", ".join(parts)


def _searches(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for index, search in enumerate(evaluation.searches):
        if index:
            yield BLANK
        outcome, cases = search_lines(evaluation, search)
        yield from wrap(outcome, width, hanging=0)
        for case in cases:
            yield BLANK
            yield from wrap(case.headline, width, style="red")
            for detail in case.details:
                yield from wrap(detail, width)
            yield from _files_and_commands(case)


def _failed_cases(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    # Each one's gate has said how it went.
    for case in failed_case_lines(evaluation):
        yield from wrap(case.name, width)
        yield from _files_and_commands(case)


def _files_and_commands(case: CaseLines) -> Iterator[Line]:
    for each in case.recordings:
        yield Line(f"    {each.recording.files['mcap']}")
    if not case.recordings:
        yield Line(f"    {NOT_RECORDED}")
    yield from command_lines(case.replay)
    yield from command_lines(case.pin)


def _next_steps(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for step in next_steps(evaluation):
        yield from wrap(step.text, width, hanging=0)
        yield from command_lines(step.command)


def _table(rows: Sequence[Sequence[str]], right_from: int | None = None) -> list[Line]:
    return [Line(f"  {line}") for line in aligned_lines(rows, gap=3, right_from=right_from)]
