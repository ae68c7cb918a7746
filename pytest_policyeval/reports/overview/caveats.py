"""This module writes the overview's sections on what bears on trusting a pass."""

from collections.abc import Iterator

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.gates.pool import FAILED, PASSED, SKIPPED
from pytest_policyeval.reports.headline import OwnedGate, gate_outcome, gate_reason
from pytest_policyeval.reports.lines import Line, wrap
from pytest_policyeval.reports.wording import (
    early_stop_phrase,
    spot_check_phrase,
)
from pytest_policyeval.results.summary import Gate, Gated, RunSummary, SuiteSummary
from pytest_policyeval.schema.setup import Notice

from .lists import names_of


def other_gate_section(run: RunSummary, width: int) -> Iterator[Line]:
    """Yield the gates that were skipped or caught, or passed with a note, and one example of each outcome."""
    by_outcome: dict[str, list[OwnedGate]] = {}
    for owner in run.gated:
        for gate in owner.gates:
            if outcome := _outcome_to_mention(gate):
                by_outcome.setdefault(outcome, []).append(OwnedGate(owner, gate))
    for outcome, gates in by_outcome.items():
        names = names_of([each.owner for each in gates])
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


def notice_section(run: RunSummary, width: int) -> Iterator[Line]:
    """Yield every kind of notice, with those that have it and the first of its texts."""
    owners: dict[str, list[Gated]] = {}
    texts: dict[str, list[str]] = {}
    for owner in run.gated:
        for notice in _caveats(owner):
            owners.setdefault(notice.kind, []).append(owner)
            texts.setdefault(notice.kind, []).append(notice.text)
    for kind in owners:
        yield from wrap(f"{kind}, in {names_of(owners[kind])}", width, style="yellow")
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
