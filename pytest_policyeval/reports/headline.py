"""This module words a run's verdict, which heads both report.html and summary.md."""

from collections import Counter
from typing import NamedTuple

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.gates.pool import CAUGHT, FAILED, PASSED, SKIPPED
from pytest_policyeval.results.summary import Gate, Gated, RunSummary


class OwnedGate(NamedTuple):
    """An owned gate is a gate together with the evaluation or suite that it judged."""

    owner: Gated
    gate: Gate


class Heading(NamedTuple):
    """A heading gives a run's verdict in words, as a sign for HTML and as an emoji for Markdown."""

    words: str
    sign: str
    emoji: str


def failed_gates(run: RunSummary) -> list[OwnedGate]:
    """Return every gate that failed, those of evaluations before those of suites."""
    failed = []
    for owner in run.gated:
        failed += [OwnedGate(owner, gate) for gate in owner.gates if gate.status == FAILED]
    return failed


def is_gated(run: RunSummary) -> bool:
    """Return whether any gate judged the policy."""
    return any(gate.status != SKIPPED and gate.is_on_the_policy for gate in _all_gates(run))


def heading(run: RunSummary) -> Heading:
    """Return what heads a report. Only a run that has a gate, and missed none, gets a tick."""
    if not run.passed:
        return Heading("failed", "✕", "❌")
    if any(gate.excused for gate in _all_gates(run)):
        return Heading("gate missed", "!", "⚠️")
    if not is_gated(run):
        return Heading("no gate", "?", "⚪")
    return Heading("passed", "✓", "✅")


def gate_tally(evaluation: Gated) -> str:
    """Return the number of gates of each status, as in "1 failed, 2 passed"."""
    counts = Counter(gate.status for gate in evaluation.gates)
    statuses = [status for status in (FAILED, CAUGHT, PASSED, SKIPPED) if counts[status]]
    return ", ".join(f"{counts[status]:,} {status}" for status in statuses) or "none"


def verdict_reason(run: RunSummary) -> str:
    """Return the sentence that explains the heading."""
    gates = _all_gates(run)
    counts = Counter(gate.status for gate in gates)
    excused = sum(gate.excused for gate in gates)
    total = counted(len(gates), "gate")
    skipped = ""
    if counts[SKIPPED]:
        skipped = f", {counts[SKIPPED]:,} skipped"

    if counts[FAILED]:
        return f"{counts[FAILED]:,} of {total} failed{skipped}."
    if not run.passed:
        return "No gate failed, but another test did. See pytest's output."
    if excused:
        return f"{excused:,} of {total} missed, but caught in a test or expected to fail, so the run did not fail."
    if is_gated(run):
        return f"{counts[PASSED]:,} of {total} passed{skipped}."
    if counts[PASSED]:
        return "The evaluation was verified, but no gate judged the policy, so its results could not fail this run."
    if skipped:
        return "Every gate was skipped, so the results could not fail this run."
    return "There is no gate, so the results could not fail this run."


def gate_reason(gate: Gate) -> str:
    """Return what a short report says about a gate.

    The whole message of a gate that passed would only repeat the report's numbers.
    """
    if gate.status == PASSED:
        return gate.note
    return gate.message


def gate_outcome(gate: Gate) -> str:
    """Return a gate's status in words."""
    if gate.status == CAUGHT:
        return "missed and caught"
    return gate.status


def _all_gates(run: RunSummary) -> list[Gate]:
    return [gate for owner in run.gated for gate in owner.gates]
