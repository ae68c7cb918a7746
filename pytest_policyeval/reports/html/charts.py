"""This module computes the geometry of report.html's charts, which are SVG and need no script."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple

from pytest_policyeval.base.formatting import number, percent
from pytest_policyeval.results.certificate import Certificate
from pytest_policyeval.results.comparison import Comparison
from pytest_policyeval.results.summary import EvaluationSummary

_BINS = 48
# The difference axis has one of these half-widths, in percentage points. They are even, so that
# the ticks halfway out are whole numbers.
_HALF_WIDTHS = (2, 4, 10, 20, 40, 60, 80, 100)
# Labels that are closer than this share of the axis would overlap.
_MIN_TICK_DISTANCE = 0.12
_OUTCOMES = {True: "succeeded", False: "failed", None: "ran"}


class Tick(NamedTuple):
    """A tick is a labelled value on an axis."""

    value: float
    label: str


@dataclass(frozen=True)
class Axis:
    """An axis maps the values from `low` to `high` onto the width of a chart."""

    low: float
    high: float
    ticks: Sequence[Tick]

    def share(self, value: float) -> float:
        """Return the value's position, from 0 at the left to 1 at the right."""
        # Everything is halved, because the distance between two finite floats can overflow.
        span = self.high / 2 - self.low / 2
        if not span:
            return 0.5
        return (value / 2 - self.low / 2) / span

    def x(self, value: float) -> str:
        """Return the value's position as an SVG coordinate."""
        return f"{self.share(value):.2%}"


@dataclass(frozen=True)
class Histogram:
    """A histogram counts the rewards of one role's episodes that had one outcome."""

    role: str
    outcome: str
    episodes: int
    # The number of episodes in each bin.
    counts: Counter[int]


@dataclass(frozen=True)
class RewardChart:
    """A reward chart is a stack of histograms on one axis."""

    axis: Axis
    histograms: Sequence[Histogram]
    # The number of episodes that are in no histogram.
    left_out: int
    bins: int = _BINS


def rate_axis() -> Axis:
    """Return the axis from 0 to 100%."""
    return Axis(0, 1, [Tick(rate, percent(rate)) for rate in (0.0, 0.25, 0.5, 0.75, 1.0)])


def difference_axis(comparison: Comparison) -> Axis:
    """Return the narrowest axis around 0 that holds the difference and its confidence interval."""
    values = (comparison.difference, comparison.low, comparison.high)
    farthest = 100 * max(abs(value) for value in values if isfinite(value))
    half_width = min((width for width in _HALF_WIDTHS if width >= farthest), default=100)
    ticks = []
    for points in range(-half_width, half_width + 1, half_width // 2):
        ticks.append(Tick(points / 100, f"{points:+d}" if points else "0"))
    return Axis(-half_width / 100, half_width / 100, ticks)


def calibration_axis(certificate: Certificate) -> Axis:
    """Return the axis of the values at episodes' starts. It includes 0, where certifying begins."""
    low = min(0, certificate.calibration[0].low)
    high = max(0, certificate.calibration[-1].high)
    margin = (high / 2 - low / 2) / 10 or 1
    axis = Axis(low - margin, high + margin, [])
    values: list[float] = [0]
    for end in (low, high):
        if abs(axis.share(end) - axis.share(0)) > _MIN_TICK_DISTANCE:
            values.append(end)
    return Axis(axis.low, axis.high, [Tick(value, f"{value:.3g}") for value in sorted(values)])


def reward_chart(evaluation: EvaluationSummary) -> RewardChart | None:
    """Return histograms of the total reward by role and outcome, or None if there is no reward.

    Episodes with a simulation problem are left out, as they are from the mean reward.
    """
    groups = {}
    for role, result in evaluation.results.items():
        usable = [row for row in result.rows if not row.problem and isfinite(row.total_reward)]
        for success, outcome in _OUTCOMES.items():
            groups[role, outcome] = [row.total_reward for row in usable if row.success is success]
    rewards = [reward for group in groups.values() for reward in group]
    if not rewards:
        return None

    low, high = min(rewards), max(rewards)
    middle = low / 2 + high / 2
    axis = Axis(low, high, [Tick(value, number(value)) for value in sorted({low, middle, high})])
    histograms = []
    for (role, outcome), group in groups.items():
        if group:
            counts = Counter(min(int(axis.share(reward) * _BINS), _BINS - 1) for reward in group)
            histograms.append(Histogram(role, outcome, len(group), counts))
    episodes = sum(len(result.rows) for result in evaluation.results.values())
    return RewardChart(axis, histograms, left_out=episodes - len(rewards))
