"""Where along a sweep the policy is worse than the baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pytest_policyeval.results.comparison import are_paired, success_gains
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.stats import betting
from pytest_policyeval.stats.paired.mcnemar import p_at_most, paired_test
from pytest_policyeval.stats.samples import Sample

from .curve import Curve


class Changes(NamedTuple):
    """How many of one value's episodes only the policy solved, and only the baseline."""

    improved: int
    regressed: int
    episodes: int

    @classmethod
    def of(cls, gains: Sample) -> "Changes":
        present = gains.present
        return cls(int((present > 0).sum()), int((present < 0).sum()), len(present))

    @property
    def gain(self) -> int:
        return self.improved - self.regressed

    @property
    def p_worse(self) -> float:
        """The one-sided p-value of McNemar's exact test."""
        return p_at_most(0.0, self.regressed, self.improved, self.episodes)

    @property
    def low(self) -> float:
        """The lower end of the 95% confidence interval of the difference in rates."""
        return paired_test(*self).low


@dataclass(frozen=True)
class CurveComparison:
    """The policy's success against the baseline's, seed by seed, at each value and over the whole curve.

    Attributes:
        changes: What changed at each value.
        worse_overall: Whether the mean rate over all values is significantly lower.
        difference: The policy's mean rate over all values minus the baseline's.
        level: The chance of any false `worse`, in all these tests together.
        value_level: The one-sided level of the test at one value.
        paired: Whether both sides met the same world in every episode.
        rests_on_copies: Whether it is worse, but would not be without the episodes that are copies.
    """

    changes: Mapping[Value, Changes]
    worse_overall: bool
    difference: float
    level: float
    value_level: float
    paired: bool = True
    rests_on_copies: bool = False

    @property
    def worse_at(self) -> list[Value]:
        return [value for value, changes in self.changes.items() if changes.p_worse <= self.value_level]

    @property
    def is_worse(self) -> bool:
        return self.worse_overall or bool(self.worse_at)

    @property
    def approximate(self) -> bool:
        """Whether it is worse with no guarantee on the error rate."""
        return self.is_worse and (self.rests_on_copies or not self.paired)


def compare_curves(policy: Curve, baseline: Curve, level: float) -> CurveComparison:
    """Compare two curves. The whole curve gets half of `level`, and the values share the other half."""
    sides = {value: (result, baseline.results[value]) for value, result in policy.results.items()}
    gains = {value: success_gains(*pair) for value, pair in sides.items()}
    comparison = _compare({value: replace(each, copies=None) for value, each in gains.items()}, level)
    # Copies are no evidence of a loss. But a task that mostly repeats itself must still be able to fail.
    rests_on_copies = False
    if comparison.is_worse and any(each.distinct < len(each.present) for each in gains.values()):
        rests_on_copies = not _compare({value: each.without_copies() for value, each in gains.items()}, level).is_worse
    paired = all(are_paired(*pair) for pair in sides.values())
    return replace(comparison, paired=paired, rests_on_copies=rests_on_copies)


def _compare(gains: Mapping[Value, Sample], level: float) -> CurveComparison:
    value_level = level / (2 * len(gains))
    changes = {value: Changes.of(sample) for value, sample in gains.items()}
    # All values ran the same seeds, so the seed is the unit. The bet holds however a seed's episodes go together.
    whole = Sample(np.concatenate([sample.values for sample in gains.values()]), shared_seeds=True)
    difference = float(whole.present.mean())
    worse_overall = difference < 0 and betting.p_value(whole.negated(), -1.0, 0.0) <= level / 2
    return CurveComparison(changes, worse_overall, difference, level, value_level)
