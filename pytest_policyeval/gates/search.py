"""What `Evaluation.search` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.result import Rate
from pytest_policyeval.results.searches.wording import case_headline, missed_checks, nothing_found, rate_of_failure
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import SearchResult

from .pool import FAILED, PASSED, Gating, Verdict


@dataclass(frozen=True)
class Case:
    """A failure that a search found, shrunk to its causes.

    Attributes:
        name: The name by which `policyeval pin --case` knows it.
        conditions: The value of every condition, in its own units.
        causes: The searched conditions that it needs, which are those that are not nominal. There is none for a
            failure that fails at nominal values too, or that no other seed repeats.
        seed: The seed of an episode that shows it.
        missed: The checks that this episode missed.
        fails: How often these conditions failed on fresh seeds.
    """

    name: str
    conditions: Mapping[str, Value]
    causes: tuple[str, ...]
    seed: int
    missed: tuple[str, ...]
    fails: Rate


class Search:
    """What a search found, and the gate on it.

    Attributes:
        cases: Up to three failures, with different causes.
        found_after: The episodes that it tried up to its first failure, or None if it found none.
        episodes: All that it simulated, for shrinking and for the baseline too.
    """

    def __init__(self, plan: EvaluationPlan, result: SearchResult, gating: Gating) -> None:
        self.cases = [
            Case(
                name=case.name,
                conditions=dict(case.conditions),
                causes=case.causes,
                seed=case.example.row.seed,
                missed=missed_checks(case.example.row),
                fails=rate_of_failure(case.tally),
            )
            for case in result.cases
        ]
        self.found_after = result.found_after
        self.episodes = result.episodes
        self._plan = plan
        self._result = result
        self._gating = gating

    def __repr__(self) -> str:
        return f"<search of {self._plan.name} with {counted(len(self._result.cases), 'case')}>"

    def require_none(self) -> None:
        """Require that the search found no failure. A pass proves no rate.

        Raises:
            GateFailed: If it found one.
        """
        __tracebackhide__ = True
        plan, result = self._plan, self._result
        with self._gating.judging():
            if result.cases:
                headlines = " ".join(f"It {case_headline(plan, case)}." for case in result.cases)
                verdict = Verdict(FAILED, f"The search found {counted(len(result.cases), 'case')}. {headlines}")
            else:
                verdict = Verdict(PASSED, f"The search found {nothing_found(plan, result)}")
            self._gating.record(verdict)
