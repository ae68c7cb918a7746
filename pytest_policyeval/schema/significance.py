"""This module sets the significance level of a run, and splits it among the run's comparisons."""

import math

# The level is one-sided, so confidence intervals are 95%.
LEVEL = 0.025
# The share of its level that a suite spends on stopping early. The fixed test at its horizon has the rest.
EARLY_SHARE = 0.2


def shared_levels(evaluations: int, suites: int) -> tuple[float, float]:
    """Return the levels at which `worse` is tested: for each evaluation, and for each pooled suite."""
    if evaluations <= 1:
        return LEVEL, LEVEL
    return LEVEL / (2 * evaluations), LEVEL / (2 * max(suites, 1))


def fewest_pairs(level: float) -> int:
    """Return the fewest pairs for which a regression in every pair is significant."""
    return math.ceil(-math.log2(level) - 1e-9)
