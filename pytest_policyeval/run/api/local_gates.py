"""Runs the gates of one call of `evaluate()`, and notes how each went."""

from collections.abc import Callable

from pytest_policyeval.base.errors import GateFailed
from pytest_policyeval.gates.evaluation import Evaluation, Suite
from pytest_policyeval.gates.pool import EpisodePool, Verdict
from pytest_policyeval.results.summary import Gate
from pytest_policyeval.rollout.rules import refuse_returned
from pytest_policyeval.run.asked_gates import GateFunction
from pytest_policyeval.run.gate_record import GateRecord

_CURE = "Call a method such as require_success(), or assert the condition"


class LocalGates:
    """Calls gates as pytest would call tests: a miss is kept, and the next gate still runs."""

    def __init__(self) -> None:
        #: By the name of an evaluation or a suite.
        self.gates: dict[str, list[Gate]] = {}
        self.first_failure: AssertionError | None = None

    def run(self, name: str, gate: GateFunction, pool: EpisodePool) -> None:
        verdicts: list[Verdict] = []
        subject: Evaluation | Suite = Evaluation(pool, verdicts)
        if pool.is_suite:
            subject = Suite(pool, verdicts)
        self._judge(pool.name, name, verdicts, lambda: refuse_returned(gate(subject), f"the gate {name}", _CURE))

    def note_verdict(self, owner: str, name: str, verdict: Verdict) -> None:
        """Note a gate that was judged elsewhere."""

        def raise_if_failed() -> None:
            if verdict.status == "failed":
                raise GateFailed(verdict.message)

        self._judge(owner, name, [verdict], raise_if_failed)

    def _judge(self, owner: str, name: str, verdicts: list[Verdict], call: Callable[[], object]) -> None:
        try:
            call()
        except AssertionError as error:
            failure = _as_gate_failure(name, error)
            self.first_failure = self.first_failure or failure
            record = GateRecord.of_error(owner, name, "failed", str(failure), verdicts)
        else:
            record = GateRecord.of_return(owner, name, verdicts)
        self.gates.setdefault(owner, []).append(record.as_gate())


def _as_gate_failure(name: str, error: AssertionError) -> GateFailed:
    if isinstance(error, GateFailed):
        return error
    failure = GateFailed(str(error) or f"an assert in the gate {name} failed.")
    failure.__cause__ = error
    return failure
