"""This module lists the built-in metrics, with the direction and the bounds of each."""

from typing import NamedTuple

from .bounds import Bounds

HIGHER = "higher"
LOWER = "lower"

# These say which episodes should have a metric.
ALL = "all"
SOLVED = "solved"
FAILURES = "failures"
# A motion metric may be undefined for a valid trajectory. It counts as missing only if no
# trajectory was recorded.
MOTION = "motion"

SHARE = Bounds(0, 1)
_NEVER_NEGATIVE = Bounds(low=0)


class MetricKind(NamedTuple):
    """This says how to summarize and compare a metric."""

    # HIGHER, LOWER, or None if neither is better.
    better: str | None
    # The episodes that should have it.
    of: str = ALL
    bounds: Bounds = Bounds()
    # Whether every value is 0 or 1, so that the mean is a rate.
    yes_or_no: bool = False


# In the order of reports. Whether more steps are better depends on the task.
BUILT_IN_METRICS = {
    "total_reward": MetricKind(HIGHER),
    "steps": MetricKind(None, ALL, _NEVER_NEGATIVE),
    "safe": MetricKind(HIGHER, ALL, SHARE, yes_or_no=True),
    "reach_avoid": MetricKind(HIGHER, ALL, SHARE, yes_or_no=True),
    "start_value": MetricKind(None),
    "progress": MetricKind(HIGHER, ALL, SHARE),
    "execution_time_s": MetricKind(LOWER, SOLVED, _NEVER_NEGATIVE),
    "execution_speed": MetricKind(HIGHER, SOLVED, _NEVER_NEGATIVE),
    "path_length_m": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "smoothness_sparc": MetricKind(HIGHER, MOTION, Bounds(high=0)),
    "avg_jerk": MetricKind(LOWER, MOTION, _NEVER_NEGATIVE),
    "max_contact_force_n": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "safety_events": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "safe_failure": MetricKind(HIGHER, FAILURES, SHARE, yes_or_no=True),
    "excellent": MetricKind(HIGHER, SOLVED, SHARE, yes_or_no=True),
    "arrived": MetricKind(HIGHER, ALL, SHARE, yes_or_no=True),
    "time_to_target_s": MetricKind(LOWER, MOTION, _NEVER_NEGATIVE),
    "collisions": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "spl": MetricKind(HIGHER, ALL, SHARE),
    "soft_spl": MetricKind(HIGHER, ALL, SHARE),
    "path_ratio": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "excess_turning_rad_per_m": MetricKind(LOWER, MOTION, _NEVER_NEGATIVE),
}
# These are measured, and their names are reserved, only with hardware=True. So each episode's result
# carries their directions and bounds, as it does for the metrics of rules.
HARDWARE_METRICS = {
    "max_body_force_n": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "max_torque_ratio": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "torque_saturation": MetricKind(LOWER, ALL, SHARE),
    "energy_j": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "cost_of_transport": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
    "action_rate": MetricKind(LOWER, ALL, _NEVER_NEGATIVE),
}
# These have columns of their own in episodes.csv.
ROW_METRICS = ("total_reward", "steps")
