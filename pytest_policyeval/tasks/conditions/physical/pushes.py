"""When and in which direction each row is pushed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.built_in import Push
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.setup import TaskSetup
from pytest_policyeval.tasks.conditions.batch import Applied, BatchConditions

# Times in steps are rounded to this many decimals, so that 0.3 / 0.1 is three steps.
_DECIMALS = 9


@dataclass(frozen=True)
class ScheduledPush:
    """One `Push` in each row of a batch.

    Attributes:
        name: The condition's name.
        body: The name of the body that is pushed.
        forces: Each row's force in the world's frame, in newtons.
        starts: When each row's push starts, in control steps. It need not be a whole number.
        ends: When it ends, likewise.
    """

    name: str
    body: str
    forces: Array
    starts: Array
    ends: Array

    @property
    def steps(self) -> range:
        """The steps in which some row is pushed. The first step of an episode is 0."""
        return range(math.floor(self.starts.min()), math.ceil(self.ends.max()))

    def forces_during(self, step: int) -> Array:
        """Return each row's force for one step.

        A step that the push covers in part gets that share of the force, which keeps the impulse exact.
        """
        share = np.minimum(self.ends, step + 1) - np.maximum(self.starts, step)
        forces: Array = self.forces * np.maximum(share, 0)[:, None]
        return forces


def scheduled_pushes(conditions: BatchConditions, setup: TaskSetup) -> list[ScheduledPush]:
    """Return the pushes that have a force in some row."""
    return [_schedule(applied, setup) for applied in conditions.applied(Push)]


def _schedule(applied: Applied[Push], setup: TaskSetup) -> ScheduledPush:
    push = applied.condition
    assert setup.dt is not None
    earliest, latest = _start_range(push, setup)
    shares, turns = np.array([applied.generator(row).random(2) for row in range(len(applied.values))]).T
    if push.direction is None:
        angles = 2 * np.pi * turns
        directions = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=1)
    else:
        directions = np.array(push.direction) / math.hypot(*push.direction)
    start_seconds = earliest + shares * (latest - earliest)
    return ScheduledPush(
        name=applied.name,
        body=push.body,
        forces=applied.values[:, None] * directions,
        starts=np.round(start_seconds / setup.dt, _DECIMALS),
        ends=np.round((start_seconds + push.seconds) / setup.dt, _DECIMALS),
    )


def _start_range(push: Push, setup: TaskSetup) -> tuple[float, float]:
    """Return the earliest and the latest start, in seconds."""
    if push.between is not None:
        return push.between
    assert setup.dt is not None
    assert setup.max_steps is not None
    time_limit = setup.max_steps * setup.dt
    return time_limit / 3, 2 * time_limit / 3


def refuse_mistimed_pushes(conditions: Mapping[str, Condition], setup: TaskSetup) -> None:
    """Raise for a push that cannot be timed, or that the time limit may cut off."""
    for name, push in conditions.items():
        if not isinstance(push, Push):
            continue
        if setup.dt is None:
            raise PolicyEvalError(
                f"the push {name!r} is timed in seconds, and the environment does not say how long a step is. "
                "Give GymTask a dt."
            )
        if setup.max_steps is None:
            if push.between is None:
                raise PolicyEvalError(
                    f"the push {name!r} starts in the middle third of the time limit, and the environment has none. "
                    "Give vary.Push its earliest and latest start, as in between=(1, 2), or GymTask a max_steps."
                )
            continue
        _, latest = _start_range(push, setup)
        if round((latest + push.seconds) / setup.dt, _DECIMALS) > setup.max_steps:
            raise PolicyEvalError(
                f"the push {name!r} may start at {latest:.4g} s and lasts {push.seconds:.4g} s, but episodes end at "
                f"{setup.max_steps * setup.dt:.4g} s. Give vary.Push an earlier between=, or fewer seconds=."
            )


def refuse_success_before_push(spec: BatchSpec, setup: TaskSetup, results: Sequence[EpisodeResult]) -> None:
    """Raise if one of a batch's episodes succeeded, and did not last until the end of its pushes."""
    for push in scheduled_pushes(BatchConditions.of(spec), setup):
        assert setup.dt is not None
        for result in results:
            row = result.number % spec.width
            if result.success and push.forces[row].any() and result.steps < push.ends[row]:
                raise PolicyEvalError(
                    f"episode {result.number} of {spec.evaluation} succeeded after {result.steps * setup.dt:.4g} s, "
                    f"but its push {push.name!r} is from {push.starts[row] * setup.dt:.4g} to "
                    f"{push.ends[row] * setup.dt:.4g} s. That success does not show that the policy takes the push. "
                    "Give vary.Push an earlier start, with between=(earliest, latest) in seconds."
                )
