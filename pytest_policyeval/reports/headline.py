"""The verdict of a run in words, which head both report.html and summary.md."""

from collections import Counter
from typing import NamedTuple

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.gates.pool import CAUGHT, FAILED, PASSED, SKIPPED
from pytest_policyeval.results.summary import Gate, Gated, RunSummary


def failed_gates(run: RunSummary) -> list[tuple[Gated, Gate]]:
    return [(each, gate) for each in run.gated for gate in each.gates if gate.status == FAILED]


def is_gated(run: RunSummary) -> bool:
    return any(gate.status != SKIPPED and gate.is_on_the_policy for each in run.gated for gate in each.gates)


class Heading(NamedTuple):
    words: str
    # For the page, and for Markdown.
    sign: str
    emoji: str


def heading(run: RunSummary) -> Heading:
    """Return what heads a report. Only a run that has a gate, and missed none, gets a tick."""
    if not run.passed:
        return Heading("failed", "✕", "❌")
    if any(gate.excused for each in run.gated for gate in each.gates):
        return Heading("gate missed", "!", "⚠️")
    if not is_gated(run):
        return Heading("no gate", "?", "⚪")
    return Heading("passed", "✓", "✅")


def gate_tally(evaluation: Gated) -> str:
    counts = Counter(gate.status for gate in evaluation.gates)
    return (
        ", ".join(f"{counts[status]:,} {status}" for status in (FAILED, CAUGHT, PASSED, SKIPPED) if counts[status])
        or "none"
    )


def verdict_reason(run: RunSummary) -> str:
    counts = Counter(gate.status for each in run.gated for gate in each.gates)
    gates = counted(counts.total(), "gate")
    skipped = f", {counts[SKIPPED]:,} skipped" if counts[SKIPPED] else ""
    if counts[FAILED]:
        return f"{counts[FAILED]:,} of {gates} failed{skipped}."
    if not run.passed:
        return "No gate failed, but another test did. See pytest's output."
    if excused := sum(gate.excused for each in run.gated for gate in each.gates):
        return f"{excused:,} of {gates} missed, but caught in a test or expected to fail, so the run did not fail."
    if is_gated(run):
        return f"{counts[PASSED]:,} of {gates} passed{skipped}."
    if counts[PASSED]:
        return "The evaluation was verified, but no gate judged the policy, so its results could not fail this run."
    return f"{'Every gate was skipped' if skipped else 'There is no gate'}, so the results could not fail this run."


def gate_reason(gate: Gate) -> str:
    """For a short report, in which the whole message of a gate that passed would only repeat the numbers."""
    return gate.note if gate.status == PASSED else gate.message


def gate_outcome(gate: Gate) -> str:
    return "missed and caught" if gate.status == CAUGHT else gate.status
