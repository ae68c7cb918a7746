"""Where things go in the charts of report.html, which are SVG and need no script."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

from pytest_policyeval.base.formatting import number, percent
from pytest_policyeval.results.certificate import Certificate
from pytest_policyeval.results.comparison import Comparison
from pytest_policyeval.results.summary import EvaluationSummary

_BINS = 48
# Half-widths of the difference axis, in points. Even, so that the ticks halfway out are whole.
_REACHES = (2, 4, 10, 20, 40, 60, 80, 100)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    def share(self, value: float) -> float:
        # Halved, because the distance between two finite floats can overflow.
        span = self.high / 2 - self.low / 2
        return (value / 2 - self.low / 2) / span if span else 0.5

    def x(self, value: float) -> str:
        return f"{self.share(value):.2%}"


@dataclass(frozen=True)
class Histogram:
    role: str
    outcome: str
    episodes: int
    # Bin -> its episodes.
    counts: Counter[int]


@dataclass(frozen=True)
class RewardChart:
    axis: Axis
    histograms: Sequence[Histogram]
    left_out: int
    bins: int = _BINS


def rate_axis() -> Axis:
    return Axis(0, 1, [(quarter / 4, percent(quarter / 4)) for quarter in range(5)])


def difference_axis(comparison: Comparison) -> Axis:
    farthest = max(abs(end) for end in (comparison.difference, comparison.low, comparison.high) if isfinite(end)) * 100
    reach = next((reach for reach in _REACHES if reach >= farthest), 100)
    ticks = range(-reach, reach + 1, reach // 2)
    return Axis(-reach / 100, reach / 100, [(tick / 100, f"{tick:+d}" if tick else "0") for tick in ticks])


def calibration_chart(certificate: Certificate) -> Axis:
    """Across it, the values at the start. It reaches 0, where certifying begins."""
    low, high = min(0, certificate.calibration[0].low), max(0, certificate.calibration[-1].high)
    pad = (high / 2 - low / 2) / 10 or 1
    axis = Axis(low - pad, high + pad, [])
    # An end that lies close to 0 would be written over it.
    ends = [end for end in (low, high) if abs(axis.share(end) - axis.share(0)) > 0.12]
    return Axis(axis.low, axis.high, [(tick, f"{tick:.3g}") for tick in sorted([0, *ends])])


def reward_chart(evaluation: EvaluationSummary) -> RewardChart | None:
    """Episodes with a simulation problem are left out, as they are from the mean reward."""
    groups = {
        (role, outcome): [
            row.total_reward
            for row in result.rows
            if row.success is success and not row.problem and isfinite(row.total_reward)
        ]
        for role, result in evaluation.results.items()
        for success, outcome in ((True, "succeeded"), (False, "failed"), (None, "ran"))
    }
    rewards = [reward for group in groups.values() for reward in group]
    if not rewards:
        return None
    low, high = min(rewards), max(rewards)
    axis = Axis(low, high, [(tick, number(tick)) for tick in sorted({low, low / 2 + high / 2, high})])
    histograms = [
        Histogram(role, outcome, len(group), Counter(min(int(axis.share(each) * _BINS), _BINS - 1) for each in group))
        for (role, outcome), group in groups.items()
        if group
    ]
    return RewardChart(axis, histograms, sum(len(result.rows) for result in evaluation.results.values()) - len(rewards))
