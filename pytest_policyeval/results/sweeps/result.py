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
from pytest_policyeval.schema.setup import Notice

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
        batch_notices: What was noticed as its batches ran.
    """

    evaluation: EvaluationPlan
    plan: SweepPlan
    curves: Mapping[str, Curve]
    rates: Sequence[EnvelopeRate] = ()
    batch_notices: Sequence[Notice] = ()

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

    @property
    def idle_values(self) -> list[Value]:
        """The values that are not nominal, and at which every side went exactly as at the mildest one."""
        reference = self.mildest(self.plan.values)
        if self.condition.nominal in self.plan.values:
            reference = self.condition.nominal

        def ends_at(value: Value) -> list[object]:
            rows = (row for curve in self.curves.values() for row in curve.results[value].rows)
            return [(row.last_seen, row.ending, row.checks, row.metrics) for row in rows]

        usual = ends_at(reference)
        return [value for value in self.plan.values if value != reference and ends_at(value) == usual]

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
    first, *others = map(_ends, curve.results.values())
    return all(other == first for other in others)


def _ends(result: Result) -> object:
    """Return the end that each seed came to. Digests would differ in any case, as they cover the value."""
    return [(row.end, row.ending, row.checks) for row in result.rows]
