"""Plans and runs gates without pytest, for `evaluate()` and `policyeval compare`."""

from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import NamedTuple

from pytest_policyeval.base.errors import GateFailed
from pytest_policyeval.gates.evaluation import Evaluation, Suite
from pytest_policyeval.gates.pool import EpisodePool, EpisodeSource, Verdict
from pytest_policyeval.results.summary import Gate
from pytest_policyeval.rollout.rules import refuse_returned
from pytest_policyeval.run.asked_gates import SUITE_GATE, AskedGates, GateFunction
from pytest_policyeval.run.gate_record import GateRecord
from pytest_policyeval.schema.plan import RunPlan

_CURE = "Call a method such as require_success(), or assert the condition"


class PlannedGate(NamedTuple):
    """A planned gate is a function, with the evaluation or the suite that it will be called with."""

    name: str
    function: GateFunction
    # The name of that evaluation or suite.
    owner: str
    is_on_suite: bool = False


def plan_asked_gates(asked: AskedGates, run: RunPlan, may_have_margins: Mapping[str, bool]) -> list[PlannedGate]:
    """Return the gates of each evaluation, and then those of each suite. `may_have_margins` is by evaluation."""
    gates = []
    for plan in run.evaluations:
        pooled = asked.gate_suite(len(_suite_members(run, plan.name)))
        functions = asked.for_evaluation(plan, may_have_margins=may_have_margins[plan.name], pooled=pooled)
        gates += [PlannedGate(name, function, plan.name) for name, function in functions.items()]
    for suite, members in run.suites.items():
        if asked.gate_suite(len(members)):
            gates.append(PlannedGate(SUITE_GATE, methodcaller("require_not_worse"), suite, is_on_suite=True))
    return gates


def _suite_members(run: RunPlan, evaluation: str) -> tuple[str, ...]:
    """Return the names in an evaluation's suite, or only its own if it is in none."""
    for members in run.suites.values():
        if evaluation in members:
            return members
    return (evaluation,)


class LocalGates:
    """Calls gates as pytest would call tests: a miss is kept, and the next gate still runs."""

    def __init__(self, run: RunPlan, source: EpisodeSource) -> None:
        self._run = run
        self._source = source
        self._plans = {plan.name: plan for plan in run.evaluations}
        #: By the name of an evaluation or a suite.
        self.gates: dict[str, list[Gate]] = {}
        self.first_failure: AssertionError | None = None

    def run(self, gate: PlannedGate) -> None:
        verdicts: list[Verdict] = []
        subject = self._subject(gate, verdicts)

        def call() -> None:
            refuse_returned(gate.function(subject), f"the gate {gate.name}", _CURE)

        self._judge(gate.owner, gate.name, verdicts, call)

    def _subject(self, gate: PlannedGate, verdicts: list[Verdict]) -> Evaluation | Suite:
        """Return what the gate is called with."""
        if gate.is_on_suite:
            members = [self._plans[name] for name in self._run.suites[gate.owner]]
            return Suite(EpisodePool(gate.owner, members, self._source, members, is_suite=True), verdicts)
        members = [self._plans[name] for name in _suite_members(self._run, gate.owner)]
        return Evaluation(EpisodePool(gate.owner, [self._plans[gate.owner]], self._source, members), verdicts)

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
            if self.first_failure is None:
                failure.add_note(f"This is the gate {name} of {owner}.")
                self.first_failure = failure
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
