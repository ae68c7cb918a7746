"""The gates that flags, ini settings or `evaluate()`'s keywords ask for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.choices import BISECT_GATE
from pytest_policyeval.schema.episode_result import ADD_SUCCESS_RULE
from pytest_policyeval.schema.plan import BASELINE, VERIFY_GATE, EvaluationPlan
from pytest_policyeval.schema.searches import plan_search
from pytest_policyeval.schema.significance import fewest_pairs

_REQUIRE_SUCCESS = "require-success"
_FAIL_IF_WORSE = "fail-if-worse"
_TOLERANCE = "policy-tolerance"
_SEARCH = "policy-search"
SUITE_GATE = f"{_FAIL_IF_WORSE}-suite"

# Is given an evaluation or a suite, and raises if it misses.
GateFunction = Callable[[Any], object]


@dataclass(frozen=True)
class AskedGates:
    """Which gates every evaluation gets."""

    require_success: float | None
    # By the gate's name: its tolerance, or None for the gate that fails on any clear loss.
    comparisons: Mapping[str, float | None]
    verify: bool
    # The budget of a search, for each evaluation that has conditions.
    search: int | None = None

    @classmethod
    def of(cls, flags: Mapping[str, Any], ini: Mapping[str, Any]) -> "AskedGates":
        """Read the options that were given, by their names without `policyeval_`."""
        values = {**ini, **flags}
        tolerance = values.get("tolerance")
        comparisons: dict[str, float | None] = {}
        if "fail_if_worse" in flags and "tolerance" not in flags:
            # A setting must not soften a flag. Its own gate stays, too.
            comparisons[_FAIL_IF_WORSE] = None
        elif "fail_if_worse" in values:
            comparisons[_FAIL_IF_WORSE] = tolerance
        if tolerance is not None and tolerance not in comparisons.values():
            comparisons[_TOLERANCE] = tolerance
        return cls(values.get("require_success"), comparisons, "verify" in values, values.get("search"))

    @property
    def judge_the_policy(self) -> bool:
        return self.require_success is not None or bool(self.comparisons)

    def searches(self, conditions: Collection[str]) -> bool:
        """Say whether an evaluation with these conditions is searched."""
        return self.search is not None and bool(conditions)

    def gate_suite(self, evaluations: int) -> bool:
        """Say whether a suite is also compared as a whole, since a small loss on every task shows only there.

        Tasks that are each within a tolerance are so together.
        """
        return None in self.comparisons.values() and evaluations > 1

    def for_evaluation(self, plan: EvaluationPlan, *, may_have_margins: bool, pooled: bool) -> dict[str, GateFunction]:
        """Return one evaluation's gates by name, and refuse now what would otherwise fail after its episodes.

        With `pooled`, its suite is gated too.
        """
        if self.comparisons and BASELINE not in plan.checkpoints:
            flag = f"--{next(iter(self.comparisons))}"
            raise PolicyEvalError(
                f"{flag} needs a baseline for {plan.name}. Give one with --compare=old.pt, or compare= in evaluate()."
            )
        searches = self.searches(plan.conditions)
        if (self.judge_the_policy or searches) and not plan.rules and not may_have_margins:
            raise PolicyEvalError(f"{plan.name} has no success rule to gate on. {ADD_SUCCESS_RULE}")
        gates: dict[str, GateFunction] = {}
        if self.require_success is not None:
            gates[_REQUIRE_SUCCESS] = methodcaller("require_success", self.require_success)
        for name, tolerance in self.comparisons.items():
            # Too few episodes to fail alone still count in the suite.
            only_in_suite = pooled and tolerance is None and plan.episodes < fewest_pairs(plan.level)
            if not only_in_suite:
                gates[name] = methodcaller("require_not_worse", tolerance=tolerance)
        if searches:
            budget = plan_search(plan, self.search, guide=None, regression=False).budget
            gates[_SEARCH] = lambda evaluation: evaluation.search(budget=budget).require_none()
        return gates


def refuse_search_without_conditions(declared: Iterable[Collection[str]], source: str) -> None:
    """Raise unless some evaluation has conditions. `source` is what asked for a search."""
    if not any(declared):
        raise PolicyEvalError(
            f"{source} looks within the ranges of conditions, and no evaluation has any. Declare some, as in "
            'conditions={"push": vary.Push("trunk", 0, 60)}.'
        )


def is_asked_gate(name: str) -> bool:
    return name.startswith((_REQUIRE_SUCCESS, _FAIL_IF_WORSE, _TOLERANCE, _SEARCH, VERIFY_GATE, BISECT_GATE))
