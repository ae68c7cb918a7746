"""The false alarms that a run may raise, and how its comparisons share them."""

import math

# One-sided, so intervals are 95%.
LEVEL = 0.025
# The share of its level that a suite spends on stopping early. The fixed test at its horizon has the rest.
EARLY_SHARE = 0.2


def shared_levels(evaluations: int, suites: int) -> tuple[float, float]:
    """The level at which `worse` is tested for each compared evaluation, and for each pooled suite of them."""
    if evaluations <= 1:
        return LEVEL, LEVEL
    return LEVEL / (2 * evaluations), LEVEL / (2 * max(suites, 1))


def fewest_pairs(level: float) -> int:
    """With fewer, even a regression in every one is not significant."""
    return math.ceil(-math.log2(level) - 1e-9)
