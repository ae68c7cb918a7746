"""The built-in metrics: which way is better, and which episodes should have each."""

from typing import NamedTuple

HIGHER, LOWER = "higher", "lower"
# A SOUND metric need not apply to an episode whose motion was measured, and is missing from any other.
ALL, SOLVED, FAILURES, SOUND = "all", "solved", "failures", "sound"


class Kind(NamedTuple):
    better: str | None
    of: str = ALL
    # Its mean is a rate.
    yes_or_no: bool = False


# In the order of reports. Whether more steps are better depends on the task.
BUILT_IN_METRICS = {
    "total_reward": Kind(HIGHER),
    "steps": Kind(None),
    "safe": Kind(HIGHER, ALL, True),
    "reach_avoid": Kind(HIGHER, ALL, True),
    "start_value": Kind(None),
    "progress": Kind(HIGHER),
    "execution_time_s": Kind(LOWER, SOLVED),
    "execution_speed": Kind(HIGHER, SOLVED),
    "path_length_m": Kind(LOWER),
    "smoothness_sparc": Kind(HIGHER, SOUND),
    "avg_jerk": Kind(LOWER, SOUND),
    "max_contact_force_n": Kind(LOWER),
    "safety_events": Kind(LOWER),
    "safe_failure": Kind(HIGHER, FAILURES, True),
    "excellent": Kind(HIGHER, SOLVED, True),
    "arrived": Kind(HIGHER, ALL, True),
    "time_to_target_s": Kind(LOWER, SOUND),
    "collisions": Kind(LOWER),
    "spl": Kind(HIGHER),
    "soft_spl": Kind(HIGHER),
    "path_ratio": Kind(LOWER),
    "excess_turning_rad_per_m": Kind(LOWER, SOUND),
}
# These have columns of their own in episodes.csv.
ROW_METRICS = ("total_reward", "steps")
