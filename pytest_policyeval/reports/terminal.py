"""The report that ends a run on the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_policyeval.base.formatting import counted, episode_list, percent, printable
from pytest_policyeval.gates.pool import FAILED, PASSED
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import AdversarySet, EvaluationSummary, Gated, SuiteSummary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.stats.paired.mcnemar import BETTER, WORSE

from .advice import next_steps, replay_command
from .headline import gate_outcome, gate_reason
from .wording import (
    NOT_RECORDED,
    adversary_of,
    bin_range,
    comparison_caveat,
    comparison_headline,
    contest_cell,
    early_stop_phrase,
    how_it_ended,
    level_phrase,
    metric_range,
    missed_phrase,
    safety_phrases,
    shown_metrics,
    strongest_phrase,
    tested_facts,
)

_FAILURES_SHOWN = 3
_GROUPS_SHOWN = 6


class Line(NamedTuple):
    text: str
    # A keyword of pytest's terminal writer.
    style: str | None = None


def terminal_report(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    """Sentences are wrapped to `width`. Commands never are, so that they can be copied."""
    yield from _notices(evaluation, width)
    sections = {
        "RESULT": _result(evaluation, width),
        "WHAT WAS TESTED": _tested(evaluation, width),
        "WENT WRONG": _went_wrong(evaluation, width),
        "NEXT": _next(evaluation, width),
    }
    for title, section in sections.items():
        if lines := list(section):
            if title != "RESULT" or evaluation.notices:
                yield Line("")
            yield Line(title, "bold")
            yield from lines
    for why in dict.fromkeys(each.no_video for each in evaluation.recordings if each.no_video):
        yield Line("")
        yield from _wrapped(f"Recordings have no video: {why}", width, 0, 2)


def suite_report(suite: SuiteSummary, width: int) -> Iterator[Line]:
    yield from _notices(suite, width)
    size = max(len(each.name) for each in suite.members)
    for each in suite.members:
        rates = " against ".join(str(side.success) for side in each.results.values() if side.success)
        yield from _wrapped(f"{each.name:<{size}}  {rates}", width, 2, size + 4)
    yield Line("")
    yield from _rates(suite, width)
    if suite.comparison:
        yield from _wrapped(level_phrase(suite), width, 2, 4)
    yield from _gates(suite, width)


def contest_report(contest: AdversarySet) -> Iterator[Line]:
    sides = contest.members[0].results
    rows = [[adversary_of(each), *(contest_cell(each, role) for role in sides)] for each in contest.members]
    yield from _aligned([["adversary", *map(contest.members[0].label, sides)], *rows], "<")
    yield Line(f"  {printable(strongest_phrase(contest))}", "bold")


def _notices(evaluation: Gated, width: int) -> Iterator[Line]:
    for notice in evaluation.notices:
        yield from _wrapped(f"NOTICE  {notice.text}", width, 0, 8, "yellow")


def _result(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    yield from _rates(evaluation, width)
    yield from _calibration(evaluation)
    yield Line("")
    yield from _table(evaluation)
    yield from _failure_groups(evaluation.policy, width)
    yield from _gates(evaluation, width)


def _rates(evaluation: Gated, width: int) -> Iterator[Line]:
    for role, side in evaluation.results.items():
        label, success = evaluation.label(role), side.success
        if success is None:
            text = f"{label} ran {counted(len(side.rows), 'episode')}; with no rule, there is no success rate"
        else:
            text = f"{label} succeeded in {success.count:,} of {success.n:,}: {percent(success.rate)}{success._range}"
        yield from _wrapped(text, width, 2, 4, "bold" if role == POLICY else None)
    if (comparison := evaluation.comparison) is not None:
        style = {BETTER: "green", WORSE: "red"}.get(comparison.verdict)
        yield from _wrapped(comparison_headline(comparison), width, 2, 4, style)
        if caveat := comparison_caveat(comparison):
            yield from _wrapped(caveat, width, 4, 4)
    if stopped := early_stop_phrase(evaluation):
        yield from _wrapped(stopped, width, 2, 2, "yellow")
    for role in evaluation.results:
        if phrases := safety_phrases(evaluation, role):
            yield Line("")
            yield from _wrapped(
                f"{evaluation.label(role)} {phrases[0]}", width, 2, 4, "bold" if role == POLICY else None
            )
        for phrase in phrases[1:]:
            yield from _wrapped(phrase, width, 4, 6)


def _calibration(evaluation: EvaluationSummary) -> Iterator[Line]:
    if (certificate := evaluation.certificates.get(POLICY)) and certificate.calibration:
        yield Line("")
        rows = [[bin_range(each), str(each.success)] for each in certificate.calibration]
        yield from _aligned([["value at the start", "succeeded"], *rows], "<")


def _failure_groups(result: Result, width: int) -> Iterator[Line]:
    if result.failure_groups:
        yield Line("")
    for group in result.failure_groups[:_GROUPS_SHOWN]:
        yield from _wrapped(f"{len(group.rows):,} {missed_phrase(group)}: {episode_list(group.episodes)}", width, 2, 4)
    if rest := result.failure_groups[_GROUPS_SHOWN:]:
        yield Line(f"  {sum(len(group.rows) for group in rest):,} failed in {counted(len(rest), 'other way')}")


def _gates(evaluation: Gated, width: int) -> Iterator[Line]:
    if evaluation.gates:
        yield Line("")
    for gate in evaluation.gates:
        why = f": {gate_reason(gate)}" if gate_reason(gate) else ""
        style = {PASSED: "green", FAILED: "red"}.get(gate.status, "yellow")
        yield from _wrapped(f"{gate_outcome(gate).upper()} {gate.name}{why}", width, 2, 4, style)


def _table(evaluation: EvaluationSummary) -> Iterator[Line]:
    sides = list(evaluation.results.values())

    def held(side: Result, name: str) -> str:
        return f"{rate.count:,}/{rate.n:,}" if (rate := side.checks.get(name)) else "-"

    rows = [["", *evaluation.results]] if evaluation.baseline else []
    rows += [[name, *(held(side, name) for side in sides)] for name in evaluation.check_names]
    rows += [[name, *(metric_range(side, name) for side in sides)] for name in shown_metrics(evaluation)]
    if any(side.clipped for side in sides):
        rows += [["steps clipped", *(percent(side.clipped) for side in sides)]]
    yield from _aligned(rows, ">")


def _aligned(texts: Sequence[Sequence[str]], side: str) -> Iterator[Line]:
    rows = [list(map(printable, row)) for row in texts]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        rest = "".join(f"   {cell:{side}{width}}" for cell, width in zip(cells, widths[1:], strict=True))
        yield Line(f"  {name:<{widths[0]}}{rest}".rstrip())


def _tested(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for name, fact in tested_facts(evaluation).items():
        yield from _wrapped(f"{name:<12}{fact}", width, 2, 14)


def _went_wrong(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    groups = evaluation.policy.failure_groups[:_GROUPS_SHOWN]
    # The worst of each kind, then the second worst of each, and so on.
    ranked = [group.rows[rank] for rank in range(_FAILURES_SHOWN) for group in groups if rank < len(group.rows)]
    regressed = set(evaluation.comparison.regressed if evaluation.comparison else ())
    for row in ranked[: max(_FAILURES_SHOWN, len(groups))]:
        solved = "; the baseline solved it" if row.number in regressed else ""
        yield from _wrapped(f"episode {row.number}: {how_it_ended(row)}{solved}", width, 2, 4)
        if row.checks:
            yield from _wrapped(_checks(row), width, 4, 4)
        recording = evaluation.recording(POLICY, row.number)
        yield Line(f"    {recording.files['mcap'] if recording else NOT_RECORDED}")
        if command := replay_command(evaluation, row):
            yield Line(f"    {command}", "cyan")


def _checks(row: EpisodeResult) -> str:
    notes = dict(row.notes)
    return ", ".join(
        f"{name}: {'yes' if held else 'NO' if name in row.missed else 'no'}"
        + (f" ({notes[name]})" if name in notes else "")
        for name, held in row.checks.items()
    )


def _next(evaluation: EvaluationSummary, width: int) -> Iterator[Line]:
    for step in next_steps(evaluation):
        yield from _wrapped(step.text, width, 2, 2)
        if step.command:
            yield Line(f"    {step.command}", "cyan")


def _wrapped(text: str, width: int, first: int, rest: int, style: str | None = None) -> Sequence[Line]:
    lines = textwrap.wrap(
        printable(text),
        max(width, 40),
        initial_indent=" " * first,
        subsequent_indent=" " * rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Line(line, style) for line in lines]
