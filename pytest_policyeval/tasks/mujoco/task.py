"""The task that users subclass for batched MuJoCo."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.protocol import Task

if TYPE_CHECKING:
    from .sim import Sim


class MujocoTask(Task):
    """A MuJoCo model, and array code that works on a whole batch of its episodes.

    Set `model` and write `observe`; the rest is optional. Each step runs `act`, then `substep` and
    the physics `substeps` times, then `endings`, `reward`, `signals` and `observe`. Each batch runs
    on a fresh copy of the task, so methods may keep arrays on `self`.

    Every method is given `sim`, the batch of simulations. The first axis of its fields, and of
    the arrays that the methods return, has a row for each episode.
    """

    #: A path to an MJCF, URDF or MJB file, an `MjSpec` or an `MjModel`.
    model: Any = None
    #: Physics steps for each action.
    substeps: int = 1
    #: Seconds of simulated time.
    time_limit: float = 10.0
    #: Seconds for each physics step, in place of the model's.
    timestep: float | None = None
    #: The name or index of the keyframe that episodes start from, before `reset`.
    keyframe: str | int | None = None
    #: Numbers in an action, where `act` takes another count than the model has controls.
    action_size: int | None = None
    #: `(low, high)` that actions are clipped to. The default is the control ranges, or no bounds
    #: with your own `act`.
    action_bounds: tuple[Any, Any] | None = None
    #: Numbers in an adversary's action. The default is the policy's.
    disturbance_size: int | None = None
    #: `(low, high)` that an adversary's actions are clipped to. The default is the policy's.
    disturbance_bounds: tuple[Any, Any] | None = None
    #: The site or body whose motion is measured. For navigation, its x axis is the heading.
    tracked: str | None = None
    #: The root body of the robot, whose contact forces are measured.
    robot: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A name that a parent class chose is inherited; its default name is not.
        if not hasattr(cls, "name") or any(cls.name == parent.__name__ for parent in cls.__mro__[1:]):
            cls.name = vars(cls).get("name", cls.__name__)

    def reset(self, sim: Sim) -> None:
        """Set the start of every episode of the batch, drawing from `sim.rng`."""

    def act(self, sim: Sim, action: Any) -> None:
        """Apply the policy's actions. By default, they are the controls.

        Args:
            sim: the batch of simulations.
            action: a row for each episode, clipped to `action_bounds`.
        """
        sim.ctrl[:] = action

    def disturb(self, sim: Sim, action: Any) -> None:
        """Apply an adversary's actions, after `act`. With no adversary, this is not called.

        Args:
            sim: the batch of simulations.
            action: a row for each episode, clipped to `disturbance_bounds`.
        """

    def substep(self, sim: Sim) -> None:
        """Run code before each physics step, such as a PD controller."""

    def observe(self, sim: Sim) -> Any:
        """Return what the policy sees: an array with a row for each episode, or a dict of such arrays."""
        raise PolicyEvalError(
            f"{type(self).__name__} needs a method observe(self, sim) that returns what the policy sees."
        )

    def endings(self, sim: Sim) -> Mapping[str, Any]:
        """Return a dict that maps each ending's name to a boolean for each episode. True ends that episode."""
        return {}

    def reward(self, sim: Sim) -> Any:
        """Return this step's reward, as a number for each episode."""
        return sim.xp.zeros(sim.batch)

    def signals(self, sim: Sim) -> Mapping[str, Any]:
        """Return a dict of values for each episode, which rules read as `episode.trace` and `episode.final`."""
        return {}

    def margins(self, sim: Sim) -> Any:
        """Return `g` or `(g, l)` for each episode.

        `g < 0` is a safety violation, and `l >= 0` is in the target.
        """

    def stages(self, sim: Sim) -> Mapping[str, Any]:
        """Return a dict of booleans for each episode, in the order in which the stages should be reached."""
        return {}

    def safety_events(self, sim: Sim) -> Mapping[str, Any]:
        """Return a dict of booleans for each episode, each true while that unwanted event is happening."""
        return {}

    def vetoed(self, sim: Sim) -> Any:
        """Return, for each episode, whether a safety layer refused this step's motion."""

    def colliding(self, sim: Sim) -> Any:
        """Return, for each episode, whether it is in collision.

        Consecutive true steps are one collision.
        """

    def route(self, sim: Sim) -> Mapping[str, Any]:
        """Describe each episode's navigation goal. This is called once, after `reset`.

        Returns:
            A dict with the `goal` (x, y) and its `radius`, and the shortest path's `length`, all
            in metres. It may also have that path's total `turning`, in radians.
        """
        return {}

    @property
    def _may_have_margins(self) -> bool:
        return overrides(self, "margins")


def overrides(task: MujocoTask, method: str) -> bool:
    """Return whether the task has its own version of a method of `MujocoTask`."""
    function = getattr(getattr(task, method), "__func__", None)
    return function is not getattr(MujocoTask, method)
