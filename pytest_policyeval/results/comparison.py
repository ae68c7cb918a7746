"""The comparison of the policy with the baseline, on success or on a metric."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import points
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import HIGHER
from pytest_policyeval.schema.plan import EvaluationPlan, horizon_share, worse_level
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.bootstrap import exact_mean
from pytest_policyeval.stats.paired.choice import compare_gains
from pytest_policyeval.stats.paired.mcnemar import NO_CLEAR_DIFFERENCE, WORSE
from pytest_policyeval.stats.samples import Sample
from pytest_policyeval.stats.sequential.evaluation import follow_pairs
from pytest_policyeval.stats.sequential.suite import follow_suite_pairs

from .result import Result

WORSE_ON_COPIES = "That it is worse is approximate: it rests on episodes that are copies of each other."
NOT_PAIRED = "The two checkpoints did not meet the same world in every episode, so this is not paired, and approximate."
_WORSE_ON_SHARED_SEEDS = (
    "That it is worse is approximate: the evaluations share their seeds, so a policy that is as good, but fails in "
    "other episodes, is called worse more often than the level says. For an exact test, give the marker "
    'seeds="independent".'
)


@dataclass(frozen=True)
class Comparison:
    """The policy against the baseline, episode by episode.

    Attributes:
        verdict: "better", "worse" or "no clear difference".
        improved: The numbers of the episodes in which the policy did better.
        regressed: The numbers of the episodes in which it did worse.
        difference: The policy's rate or mean minus the baseline's. A mean is in the metric's units.
        low: The lower end of the difference's confidence interval, or NaN after an early stop.
        high: The upper end, or NaN after an early stop.
        p_value: The two-sided p-value, or NaN after an early stop.
        pairs: The number of episodes in which both sides have a value.
        means: For a metric, the policy's mean and the baseline's.
        level: The one-sided level at which "worse" was tested. The interval's end on that side is
            at this level too.
        approximate: Whether the verdict is "better" or "worse" with no guarantee on its error rate.
        paired: Whether both sides met the same world in every episode. If not, `improved` and
            `regressed` match episodes by their numbers only.
    """

    verdict: str
    improved: tuple[int, ...]
    regressed: tuple[int, ...]
    difference: float
    low: float
    high: float
    p_value: float
    pairs: int
    means: tuple[float, ...] = ()
    level: float = LEVEL
    approximate: bool = False
    paired: bool = True

    @property
    def _regressions(self) -> tuple[int, ...]:
        """The episodes of which a report may say that the baseline did better in the same one."""
        if not self.paired:
            return ()
        return self.regressed

    def __str__(self) -> str:
        if self.means:
            difference = f"{self.difference:+.4g}, likely {self.low:+.4g} to {self.high:+.4g}"
        else:
            difference = points(self.difference, self.low, self.high)
        details = [f"{len(self.improved):,} improved", f"{len(self.regressed):,} regressed"]
        if not self.paired:
            details = ["not paired"]
        if not math.isnan(self.p_value):
            details.append(f"p = {self.p_value:.2g}")
        if self.approximate:
            details.append("approximate")
        return f"{difference} ({', '.join(details)})"


def are_paired(policy: Result, baseline: Result) -> bool:
    """Return whether both sides met the same world in every episode."""
    return all(new.is_paired_with(old) for new, old in zip(policy.rows, baseline.rows, strict=True))


def _marked_if_unpaired(comparison: Comparison, policy: Result, baseline: Result) -> Comparison:
    if are_paired(policy, baseline):
        return comparison
    # The test holds if the worlds are independent draws from one distribution, and that cannot be known.
    return replace(comparison, paired=False, approximate=comparison.verdict != NO_CLEAR_DIFFERENCE)


def why_approximate(policy: Result, comparison: Comparison) -> str:
    """Return why a verdict on success has no guarantee."""
    if not comparison.paired:
        return NOT_PAIRED
    if policy.evaluations > 1 and policy.shared_seeds and not policy.stopped:
        return _WORSE_ON_SHARED_SEEDS
    return WORSE_ON_COPIES


def success_gains(policy: Result, baseline: Result) -> Sample:
    """Return 1 for each episode that improved, -1 for each that regressed, and 0 for the others."""
    pairs = zip(policy.rows, baseline.rows, strict=True)
    return policy.sample([bool(new.success) - bool(old.success) for new, old in pairs], baseline)


def compare_success(policy: Result, baseline: Result, plans: Sequence[EvaluationPlan]) -> Comparison:
    """Compare the two sides' success on the same episodes."""
    return _marked_if_unpaired(_compare_success(policy, baseline, plans), policy, baseline)


def _compare_success(policy: Result, baseline: Result, plans: Sequence[EvaluationPlan]) -> Comparison:
    gains = success_gains(policy, baseline)
    if policy.stopped:
        return _compare_after_early_stop(gains, plans)
    improved, regressed = _changed(gains)
    pairs = len(policy.rows)
    share = horizon_share(plans)
    level = share * worse_level(plans)
    test = compare_gains(gains, 1.0, yes_or_no=True, worse_level=level, level=share * LEVEL)
    return Comparison(
        verdict=test.verdict,
        improved=improved,
        regressed=regressed,
        difference=(len(improved) - len(regressed)) / pairs,
        low=test.low,
        high=test.high,
        p_value=test.p_value,
        pairs=pairs,
        level=level,
        approximate=test.approximate,
    )


def _compare_after_early_stop(gains: Sample, plans: Sequence[EvaluationPlan]) -> Comparison:
    """Return the verdict of the sequential test, which has no interval and no p-value."""
    improved, regressed = _changed(gains)
    pairs = gains.values.size
    verdict = _sequential_verdict(gains, plans)
    distinct_regressions = int((gains.without_copies().present < 0).sum())
    return Comparison(
        verdict=verdict,
        improved=improved,
        regressed=regressed,
        difference=(len(improved) - len(regressed)) / pairs,
        low=math.nan,
        high=math.nan,
        p_value=math.nan,
        pairs=pairs,
        level=worse_level(plans),
        approximate=verdict == WORSE and distinct_regressions < len(regressed),
    )


def _sequential_verdict(gains: Sample, plans: Sequence[EvaluationPlan]) -> str:
    level = worse_level(plans)
    if gains.is_pooled:
        return follow_suite_pairs(_rounds(gains), level)
    assert gains.copies is not None
    differences = gains.values[0].astype(int).tolist()
    copies = gains.copies[0].tolist()
    return follow_pairs(differences, plans[0].episodes, worse_level=level, copies=copies).verdict


def _rounds(sample: Sample) -> Iterator[Sample]:
    """Split a suite's sample into rounds of one episode from each evaluation."""
    assert sample.copies is not None
    for seed in range(sample.values.shape[1]):
        yield Sample(sample.values[:, [seed]], sample.shared_seeds, sample.copies[:, [seed]])


def metric_gains(name: str, policy: Result, baseline: Result) -> Sample:
    """Return how much better the policy did in each episode, or NaN if a side lacks the metric."""
    new, old = policy.metrics[name], baseline.metrics[name]
    if new.better is None:
        raise PolicyEvalError(
            f"it is not known whether more {name} is better. Record a metric with episode.metric(..., better=...)."
        )
    if new.better == HIGHER:
        gains = new.values - old.values
    else:
        gains = old.values - new.values
    if np.isnan(gains).all():
        raise PolicyEvalError(f"there is no episode in which both sides have {name}, so it cannot be compared.")
    return policy.sample(gains, baseline)


def compare_metric(name: str, policy: Result, baseline: Result, bounds: Bounds, level: float) -> Comparison:
    """Compare the two sides' means of a metric, over the episodes in which both have it.

    Args:
        name: The metric.
        policy: The policy's episodes.
        baseline: The baseline's episodes.
        bounds: The values that the metric can take.
        level: The one-sided level at which `worse` is tested.
    """
    gains = metric_gains(name, policy, baseline)
    both = ~np.isnan(gains.values.ravel())
    new = policy.metrics[name].values[both]
    old = baseline.metrics[name].values[both]
    yes_or_no = bounds.span is not None and bool(np.isin([new, old], np.array(bounds)).all())
    test = compare_gains(gains, bounds.span, yes_or_no=yes_or_no, worse_level=level)
    difference, low, high = test.difference, test.low, test.high
    if policy.metrics[name].better != HIGHER:
        difference, low, high = -difference, -high, -low
    improved, regressed = _changed(gains)
    comparison = Comparison(
        verdict=test.verdict,
        improved=improved,
        regressed=regressed,
        # Adding 0 turns a negative zero into a plain one.
        difference=difference + 0.0,
        low=low + 0.0,
        high=high + 0.0,
        p_value=test.p_value,
        pairs=len(new),
        means=(exact_mean(new), exact_mean(old)),
        level=level,
        approximate=test.approximate,
    )
    return _marked_if_unpaired(comparison, policy, baseline)


class MetricVerdict(NamedTuple):
    """A metric's verdict is the two fields of a `Comparison` that say whether a change is clear."""

    verdict: str
    approximate: bool


def metric_verdict(name: str, policy: Result, baseline: Result, bounds: Bounds, level: float) -> MetricVerdict:
    """Return the verdict of `compare_metric`, which takes the same arguments, without its interval.

    The interval at the strict level of a large suite takes many resamples. The verdict seldom does.
    """
    gains = metric_gains(name, policy, baseline)
    if bounds.span is None and not gains.is_correlated and _loss_p_value_bound(gains) < level:
        # Without bounds, no verdict about a mean has a guarantee.
        return MetricVerdict(WORSE, approximate=True)
    # A stricter level matters only if the usual one finds a loss.
    comparison = compare_metric(name, policy, baseline, bounds, max(level, LEVEL))
    if comparison.verdict == WORSE and level < LEVEL:
        comparison = compare_metric(name, policy, baseline, bounds, level)
    return MetricVerdict(comparison.verdict, comparison.approximate)


def _loss_p_value_bound(gains: Sample) -> float:
    """Return Hoeffding's upper bound on the sign-flip test's one-sided p-value for a loss."""
    values = gains.present
    if values.sum() >= 0:
        return 1.0
    scaled = values / np.abs(values).max()
    return math.exp(-(scaled.sum() ** 2) / (2 * (scaled**2).sum()))


def _changed(gains: Sample) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the indices of the episodes that improved, and of those that regressed."""
    improved = np.flatnonzero(gains.values > 0).tolist()
    regressed = np.flatnonzero(gains.values < 0).tolist()
    return tuple(improved), tuple(regressed)
