"""The policy against the baseline, on success or on a metric."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.metric_kinds import HIGHER
from pytest_policyeval.schema.plan import EvaluationPlan, horizon_share, worse_level
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.bootstrap import exact_mean
from pytest_policyeval.stats.paired.choice import compare_gains
from pytest_policyeval.stats.paired.mcnemar import WORSE
from pytest_policyeval.stats.samples import Sample
from pytest_policyeval.stats.sequential.evaluation import follow_pairs
from pytest_policyeval.stats.sequential.suite import follow_suite_pairs

from .result import NO_INTERVAL, Comparison, Result

WORSE_ON_COPIES = "That it is worse is approximate: it rests on episodes that are copies of each other."
_WORSE_ON_SHARED_SEEDS = (
    "That it is worse is approximate: the evaluations share their seeds, so a policy that is as good, but fails in "
    "other episodes, is called worse more often than the level says. For an exact test, give the marker "
    'seeds="independent".'
)


def why_approximate(policy: Result) -> str:
    """Return why a `worse` on success has no guarantee."""
    on_shared_seeds = policy.evaluations > 1 and policy.shared_seeds and not policy.stopped
    return _WORSE_ON_SHARED_SEEDS if on_shared_seeds else WORSE_ON_COPIES


def success_gains(policy: Result, baseline: Result) -> Sample:
    """Return 1 for each episode that improved, -1 for each that regressed, and 0 for the others."""
    pairs = zip(policy.rows, baseline.rows, strict=True)
    return policy.sample([bool(new.success) - bool(old.success) for new, old in pairs], baseline)


def compare_success(policy: Result, baseline: Result, plans: Sequence[EvaluationPlan]) -> Comparison:
    """After an early stop, the verdict is that of the sequential test, and there is no interval."""
    gains = success_gains(policy, baseline)
    improved, regressed = _changed(gains)
    pairs = len(policy.rows)
    difference = (len(improved) - len(regressed)) / pairs
    if policy.stopped:
        verdict, level = _sequential_verdict(gains, plans), worse_level(plans)
        on_copies = verdict == WORSE and int((gains.without_copies().present < 0).sum()) < len(regressed)
        return Comparison(
            verdict, improved, regressed, difference, *NO_INTERVAL, math.nan, pairs, level=level, approximate=on_copies
        )
    share = horizon_share(plans)
    level = share * worse_level(plans)
    test = compare_gains(gains, 1.0, yes_or_no=True, worse_level=level, level=share * LEVEL)
    return Comparison(
        verdict=test.verdict,
        improved=improved,
        regressed=regressed,
        difference=difference,
        low=test.low,
        high=test.high,
        p_value=test.p_value,
        pairs=pairs,
        level=level,
        approximate=test.approximate,
    )


def _sequential_verdict(gains: Sample, plans: Sequence[EvaluationPlan]) -> str:
    level = worse_level(plans)
    if gains.is_pooled:
        return follow_suite_pairs(_rounds(gains), level)
    assert gains.copies is not None
    differences = gains.values[0].astype(int).tolist()
    return follow_pairs(differences, plans[0].episodes, worse_level=level, copies=gains.copies[0].tolist()).verdict


def _rounds(sample: Sample) -> Iterator[Sample]:
    assert sample.copies is not None
    for seed in range(sample.values.shape[1]):
        yield Sample(sample.values[:, [seed]], sample.shared_seeds, sample.copies[:, [seed]])


def metric_gains(name: str, policy: Result, baseline: Result) -> Sample:
    """Return how much better the policy did in each episode, which is NaN where either side lacks the metric."""
    new, old = policy.metrics[name], baseline.metrics[name]
    if new.better is None:
        raise PolicyEvalError(
            f"it is not known whether more {name} is better. Record a metric with episode.metric(..., better=...)."
        )
    gains = new.values - old.values if new.better == HIGHER else old.values - new.values
    if np.isnan(gains).all():
        raise PolicyEvalError(f"there is no episode in which both sides have {name}, so it cannot be compared.")
    return policy.sample(gains, baseline)


def compare_metric(name: str, policy: Result, baseline: Result, bounds: Bounds, level: float) -> Comparison:
    """`bounds` are the metric's, and `level` is the one at which `worse` is tested."""
    gains = metric_gains(name, policy, baseline)
    both = ~np.isnan(gains.values.ravel())
    new, old = policy.metrics[name].values[both], baseline.metrics[name].values[both]
    yes_or_no = bounds.span is not None and bool(np.isin([new, old], np.array(bounds)).all())
    test = compare_gains(gains, bounds.span, yes_or_no=yes_or_no, worse_level=level)
    difference, low, high = test.difference, test.low, test.high
    if policy.metrics[name].better != HIGHER:
        difference, low, high = -difference, -high, -low
    improved, regressed = _changed(gains)
    return Comparison(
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


def _changed(gains: Sample) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the places of the episodes that improved, and of those that regressed."""
    return tuple(np.flatnonzero(gains.values > 0).tolist()), tuple(np.flatnonzero(gains.values < 0).tolist())
