"""One finished sweep. Gates and all reports read it from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.conditions.base import Condition, Value
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate, SweepPlan
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, POLICY, EvaluationPlan

from .comparison import CurveComparison, compare_curves
from .curve import Curve


@dataclass(frozen=True)
class SweepResult:
    """Each side's episodes at each value of a sweep.

    Attributes:
        evaluation: The evaluation whose condition was swept.
        plan: What was to be run.
        curves: Each side's curve by role, the policy first.
        rates: The success rates at which reports give its envelope.
    """

    evaluation: EvaluationPlan
    plan: SweepPlan
    curves: Mapping[str, Curve]
    rates: Sequence[EnvelopeRate] = ()

    @classmethod
    def of(
        cls,
        evaluation: EvaluationPlan,
        plan: SweepPlan,
        rows_of: Callable[[Sequence[BatchSpec]], Sequence[EpisodeResult]],
        rates: Sequence[EnvelopeRate] = (),
    ) -> "SweepResult":
        """Gather a sweep's episodes with `rows_of`. Raises if the condition changed none of them."""
        curves = {}
        for role in evaluation.checkpoints:
            rows = {value: rows_of(evaluation.batches_at(plan, value, role)) for value in plan.values}
            results = {value: Result(each, evaluation.rules) for value, each in rows.items()}
            curves[role] = Curve(results, evaluation.conditions[plan.name].nominal)
        if len(plan.values) > 1 and all(map(_is_unchanged, curves.values())):
            raise PolicyEvalError(
                f"all {len(plan.values):,} values of {plan.name} gave the same episodes of {evaluation.name}, so the "
                "sweep shows nothing. Sweep values that are far enough apart to matter, and check that the task "
                "applies the condition before its episodes end."
            )
        return cls(evaluation, plan, curves, rates)

    @property
    def condition(self) -> Condition:
        return self.evaluation.conditions[self.plan.name]

    @property
    def fixed(self) -> dict[str, Value]:
        """The other conditions that the run fixed, with their values."""
        return {name: value for name, value in self.evaluation.fixed.items() if name != self.plan.name}

    @property
    def policy(self) -> Curve:
        return self.curves[POLICY]

    @property
    def baseline(self) -> Curve | None:
        return self.curves.get(BASELINE)

    def label(self, role: str) -> str:
        return self.evaluation.checkpoints[role].label

    def mildest(self, values: Sequence[Value]) -> Value:
        """Return the one of some swept values that is nearest to nominal, or of strings the first."""
        if not self.plan.is_ordered:
            return values[0]
        return min(values, key=lambda value: abs(float(value) - float(self.condition.nominal)))

    @cached_property
    def comparison(self) -> CurveComparison | None:
        """The comparison on success, or None without a baseline or a success rule.

        Each of the evaluation's conditions has an equal share of its level, whether it is swept or not, so that
        selecting tests cannot change a verdict.
        """
        if not (self.baseline and self.policy.success):
            return None
        return compare_curves(self.policy, self.baseline, self.evaluation.level / len(self.evaluation.conditions))


def _is_unchanged(curve: Curve) -> bool:
    """Say whether each seed came to the same end at every value. Digests would differ, as they cover the value."""
    ends = ([(row.end, row.ending, row.checks) for row in result.rows] for result in curve.results.values())
    first = next(ends)
    return all(other == first for other in ends)
