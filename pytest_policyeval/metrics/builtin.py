"""The built-in metrics of one episode. One that does not apply is absent, never 0."""

import math
from collections.abc import Mapping

import numpy as np

from .motion import average_jerk, spectral_arc_length, step_lengths
from .trajectory import Flags, Floats, Route, Trajectory

# Below this driven length, in metres, turning for each metre is mostly noise.
_SHORTEST_FOR_TURNING = 0.05


def before_verdict(trajectory: Trajectory, dt: float | None) -> dict[str, float]:
    """The metrics that rules can read."""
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
            found |= {"smoothness_sparc": spectral_arc_length(positions, dt), "avg_jerk": average_jerk(positions, dt)}
        if trajectory.route is not None:
            found |= _navigation(positions[:, :2], trajectory.headings, trajectory.route, dt)
    if trajectory.contact_forces is not None:
        found["max_contact_force_n"] = trajectory.contact_forces.max(initial=0)
    if trajectory.safety_events is not None:
        found["safety_events"] = sum(bool(flags.any()) for flags in trajectory.safety_events.values())
    if trajectory.colliding is not None:
        found["collisions"] = (np.diff(trajectory.colliding.astype(int), prepend=0) == 1).sum()
    return _present(found)


def after_verdict(
    trajectory: Trajectory, known: Mapping[str, float], success: bool | None, duration: float | None
) -> dict[str, float]:
    """The metrics that depend on whether the episode was solved."""
    found: dict[str, float | None] = {}
    if success is not None and not trajectory.stages:
        found["progress"] = success
    if success and duration:
        stages = _stages_reached(trajectory.stages) if trajectory.stages else 1
        found |= {"execution_time_s": duration, "execution_speed": stages * 60 / duration}
    if success is False and trajectory.safety_events is not None:
        found["safe_failure"] = not known["safety_events"]
    if success and (trajectory.safety_events is not None or trajectory.vetoed is not None):
        found["excellent"] = not known.get("safety_events") and not (
            trajectory.vetoed is not None and trajectory.vetoed.any()
        )
    if "path_ratio" in known:
        found["spl"] = (known["arrived"] if success is None else success) / max(known["path_ratio"], 1)
    return _present(found)


def after_problem(trajectory: Trajectory, judged: bool) -> dict[str, float]:
    """An episode that blew up has no measurements, and must not drop out of the scores that count failures."""
    names = ["progress"] if judged or trajectory.stages else []
    names += ["safe_failure"] if judged and trajectory.safety_events is not None else []
    names += ["reach_avoid"] if trajectory.target_margins is not None else []
    names += ["arrived", "spl", "soft_spl"] if trajectory.route is not None else []
    return dict.fromkeys(names, 0.0)


def _stages_reached(stages: Mapping[str, Flags]) -> int:
    """A stage counts only at or after the step at which the one before it was reached."""
    step = 0
    for reached, flags in enumerate(stages.values()):
        if not flags[step:].any():
            return reached
        step += int(flags[step:].argmax())
    return len(stages)


def _navigation(places: Floats, headings: Floats | None, route: Route, dt: float | None) -> dict[str, float | None]:
    driven, distances = float(step_lengths(places).sum()), np.linalg.norm(places - route.goal, axis=1)
    remaining = max(0, distances[-1] - route.radius)
    within = np.flatnonzero(distances <= route.radius)
    found: dict[str, float | None] = {
        "arrived": bool(len(within)),
        "time_to_target_s": round(within[0] * dt, 12) if len(within) and dt else None,
        "soft_spl": max(0, 1 - remaining / route.length) * route.length / max(driven, route.length),
        "path_ratio": driven / route.length,
    }
    if headings is not None and route.turning is not None and driven >= _SHORTEST_FOR_TURNING:
        found["excess_turning_rad_per_m"] = max(0, np.abs(np.diff(np.unwrap(headings))).sum() - route.turning) / driven
    return found


def _present(found: Mapping[str, float | None]) -> dict[str, float]:
    return {name: float(value) for name, value in found.items() if value is not None and math.isfinite(value)}
