"""Computes the built-in metrics of one episode. A metric that does not apply is absent, never 0."""

import math
from collections.abc import Mapping

import numpy as np

from .hardware import hardware_metrics
from .motion import average_jerk, spectral_arc_length, step_lengths
from .trajectory import Flags, Floats, Route, Trajectory

# Below this driven length, in metres, turning for each metre is mostly noise.
_SHORTEST_FOR_TURNING = 0.05


def before_verdict(trajectory: Trajectory, dt: float | None) -> dict[str, float]:
    """Return the metrics that do not depend on success, which rules can therefore read."""
    found: dict[str, float | None] = {}
    if trajectory.safety_margins is not None:
        found["safe"] = bool((trajectory.safety_margins >= 0).all())
    if trajectory.target_margins is not None:
        found["reach_avoid"] = found["safe"] and bool((trajectory.target_margins >= 0).any())
    if trajectory.stages:
        found["progress"] = _stages_reached(trajectory.stages) / len(trajectory.stages)
    if (positions := trajectory.positions) is not None:
        found["path_length_m"] = step_lengths(positions).sum()
        if dt is not None and np.isfinite(positions).all():
            found["smoothness_sparc"] = spectral_arc_length(positions, dt)
            found["avg_jerk"] = average_jerk(positions, dt)
        if trajectory.route is not None:
            found |= _navigation(positions[:, :2], trajectory.headings, trajectory.route, dt)
    if trajectory.contact_forces is not None:
        found["max_contact_force_n"] = trajectory.contact_forces.max(initial=0)
    if trajectory.hardware is not None and dt is not None:
        found |= hardware_metrics(trajectory.hardware, dt)
    if trajectory.safety_events is not None:
        found["safety_events"] = sum(bool(flags.any()) for flags in trajectory.safety_events.values())
    if trajectory.colliding is not None:
        # A collision starts wherever the flag turns from false to true.
        starts = np.diff(trajectory.colliding.astype(int), prepend=0) == 1
        found["collisions"] = starts.sum()
    return _present(found)


def after_verdict(
    trajectory: Trajectory, known: Mapping[str, float], success: bool | None, duration: float | None
) -> dict[str, float]:
    """Return the metrics that depend on whether the episode was solved.

    Args:
        trajectory: the episode's series.
        known: the result of `before_verdict`.
        success: whether the episode was solved, or None if no rule judged it.
        duration: the episode's length in seconds, or None if that is unknown.
    """
    found: dict[str, float | None] = {}
    if success is not None and not trajectory.stages:
        found["progress"] = success
    if success and duration:
        stages = 1
        if trajectory.stages:
            stages = _stages_reached(trajectory.stages)
        found["execution_time_s"] = duration
        # The speed is in stages per minute.
        found["execution_speed"] = stages * 60 / duration
    if success is False and trajectory.safety_events is not None:
        found["safe_failure"] = not known["safety_events"]
    if success and (trajectory.safety_events is not None or trajectory.vetoed is not None):
        was_vetoed = trajectory.vetoed is not None and trajectory.vetoed.any()
        found["excellent"] = not known.get("safety_events") and not was_vetoed
    if "path_ratio" in known:
        solved = known["arrived"] if success is None else success
        found["spl"] = solved / max(known["path_ratio"], 1)
    return _present(found)


def after_problem(trajectory: Trajectory, judged: bool) -> dict[str, float]:
    """Return the metrics of an episode that ended with a simulation problem.

    It has no measurements, but it must still count as 0 in the metrics that count failures.
    """
    names = []
    if judged or trajectory.stages:
        names.append("progress")
    if judged and trajectory.safety_events is not None:
        names.append("safe_failure")
    if trajectory.target_margins is not None:
        names.append("reach_avoid")
    if trajectory.route is not None:
        names += ["arrived", "spl", "soft_spl"]
    return dict.fromkeys(names, 0.0)


def _stages_reached(stages: Mapping[str, Flags]) -> int:
    """Count the stages reached in order.

    Each counts only from the step that reached the one before.
    """
    step = 0
    for reached, flags in enumerate(stages.values()):
        if not flags[step:].any():
            return reached
        step += int(flags[step:].argmax())
    return len(stages)


def _navigation(xy: Floats, headings: Floats | None, route: Route, dt: float | None) -> dict[str, float | None]:
    driven = float(step_lengths(xy).sum())
    distances = np.linalg.norm(xy - route.goal, axis=1)
    steps_at_goal = np.flatnonzero(distances <= route.radius)
    arrived = len(steps_at_goal) > 0
    found: dict[str, float | None] = {"arrived": arrived}
    if arrived and dt:
        found["time_to_target_s"] = round(steps_at_goal[0] * dt, 12)
    remaining = max(0, distances[-1] - route.radius)
    progress = max(0, 1 - remaining / route.length)
    found["soft_spl"] = progress * route.length / max(driven, route.length)
    found["path_ratio"] = driven / route.length
    if headings is not None and route.turning is not None and driven >= _SHORTEST_FOR_TURNING:
        turned = np.abs(np.diff(np.unwrap(headings))).sum()
        found["excess_turning_rad_per_m"] = max(0, turned - route.turning) / driven
    return found


def _present(found: Mapping[str, float | None]) -> dict[str, float]:
    """Return the metrics that have a finite value, as floats."""
    return {name: float(value) for name, value in found.items() if value is not None and math.isfinite(value)}
