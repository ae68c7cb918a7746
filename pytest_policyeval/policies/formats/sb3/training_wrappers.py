"""Comparing a task with the environment that a Stable-Baselines3 model was trained on."""

from typing import Any

from pytest_policyeval.tasks.protocol import Simulation

# These change neither what a policy sees nor what its actions do. predict() transposes images by itself.
PASSIVE_WRAPPERS = (
    "ClipReward",
    "ClipRewardEnv",
    "Monitor",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
    "TransformReward",
    "VecCheckNan",
    "VecMonitor",
    "VecTransposeImage",
    "VecVideoRecorder",
)

TASK_NORMALISES = (
    "The task normalises its observations, so the policy's own statistics are not applied as well. If the task's "
    "statistics are another checkpoint's, remove its normalising wrapper."
)


def wrapper_names(simulation: Simulation) -> set[str]:
    """Return the names of the task's classes, among which are its wrappers and their bases."""
    return {thing.__name__ for thing in simulation.parts.code if isinstance(thing, type)}


def task_normalises(simulation: Simulation) -> bool:
    """Tell whether the task has a normalising wrapper."""
    return getattr(simulation, "normalises", False) or "NormalizeObservation" in wrapper_names(simulation)


def action_scale_warning(network: Any) -> str:
    """Return a warning if training on a tensor environment scaled actions otherwise, or else empty text."""
    space = network.action_space
    if not network.squash_output:
        return ""
    if (space.low == -1).all() and (space.high == 1).all():
        return ""
    return (
        "On a tensor environment, safety-stable-baselines trains with actions from -1 to 1, but predict() stretches "
        f"them to the action space, from {space.low} to {space.high}. Train with a space from -1 to 1, and scale "
        "actions inside the environment."
    )
