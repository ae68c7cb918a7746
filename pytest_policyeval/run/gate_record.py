"""How one gate went, in plain values that can cross between processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pytest_policyeval.gates.pool import Verdict
    from pytest_policyeval.results.summary import Gate


class GateRecord(NamedTuple):
    """A gate is one test or function. It may have called several `require_*` methods, each with a verdict."""

    # The name of its evaluation or suite.
    owner: str
    name: str
    status: str
    message: str
    # The success rates that it required.
    rates: Sequence[float]
    # If it passed: what it showed that the report's own numbers do not.
    note: str = ""
    # Whether it was missed in a test that caught the error, or that is expected to fail.
    excused: bool = False
    # The safe rates and the certificate's precisions that it required.
    safe_rates: Sequence[float] = ()
    precisions: Sequence[float] = ()

    @classmethod
    def of_return(cls, owner: str, name: str, verdicts: Sequence[Verdict]) -> GateRecord:
        """Return the record of a gate that raised nothing."""
        note = " ".join(verdict.note for verdict in verdicts if verdict.note)
        missed = [verdict.message for verdict in verdicts if verdict.status == "failed"]
        if missed:
            message = f"The test caught this, and so passed: {' '.join(missed)}"
            return cls._of(owner, name, "caught", message, verdicts)._replace(note=note, excused=True)
        message = " ".join(verdict.message for verdict in verdicts)
        if are_all_skipped(verdicts):
            return cls._of(owner, name, "skipped", message, verdicts)
        return cls._of(owner, name, "passed", message, verdicts)._replace(note=note)

    @classmethod
    def of_error(cls, owner: str, name: str, status: str, message: str, verdicts: Sequence[Verdict]) -> GateRecord:
        """Return the record of a gate that failed or skipped."""
        return cls._of(owner, name, status, message, verdicts)

    @classmethod
    def _of(cls, owner: str, name: str, status: str, message: str, verdicts: Sequence[Verdict]) -> GateRecord:
        """Return a record with the rates that the verdicts required."""
        rates = [verdict.rate for verdict in verdicts if verdict.rate is not None]
        safe_rates = tuple(verdict.safe_rate for verdict in verdicts if verdict.safe_rate is not None)
        precisions = tuple(verdict.precision for verdict in verdicts if verdict.precision is not None)
        return cls(owner, name, status, message, rates, safe_rates=safe_rates, precisions=precisions)

    def as_gate(self) -> Gate:
        from pytest_policyeval.results.summary import Gate

        return Gate(
            self.name,
            self.status,
            self.message,
            tuple(self.rates),
            self.note,
            self.excused,
            tuple(self.safe_rates),
            tuple(self.precisions),
        )


def are_all_skipped(verdicts: Sequence[Verdict]) -> bool:
    return bool(verdicts) and all(verdict.status == "skipped" for verdict in verdicts)
