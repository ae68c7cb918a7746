"""The task that users subclass for batched MuJoCo."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.tasks.protocol import Simulation, SimulationOptions, Task

if TYPE_CHECKING:
    from .sim import Sim


class MujocoTask(Task):
    """A MuJoCo model, and array code that works on a whole batch of its episodes.

    Set `model` and write `observe`; the rest is optional. Each step runs `act`, then `substep` and the physics
    `substeps` times, then `endings`, `reward`, `signals` and `observe`. Each batch runs on a fresh copy of the task,
    so methods may keep arrays on `self`.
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
    #: `(low, high)` that actions are clipped to. The default is the control ranges, or no bounds with your own `act`.
    action_bounds: tuple[Any, Any] | None = None
    #: The same two for an adversary's action. The default is that of the policy's.
    disturbance_size: int | None = None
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
        """Apply the policy's actions."""
        sim.ctrl[:] = action

    def disturb(self, sim: Sim, action: Any) -> None:
        """Apply an adversary's actions, after `act`. With no adversary, this is not called."""

    def substep(self, sim: Sim) -> None:
        """Runs before each physics step, as a PD controller must."""

    def observe(self, sim: Sim) -> Any:
        """What the policy sees: an array with a row for each episode, or a dict of such."""
        raise PolicyEvalError(
            f"{type(self).__name__} needs a method observe(self, sim) that returns what the policy sees."
        )

    def endings(self, sim: Sim) -> Mapping[str, Any]:
        """Name -> a boolean for each episode: the conditions that end one early."""
        return {}

    def reward(self, sim: Sim) -> Any:
        """A number for each episode."""
        return sim.xp.zeros(sim.batch)

    def signals(self, sim: Sim) -> Mapping[str, Any]:
        """Name -> a value for each episode: what rules read as `episode.trace` and `episode.final`."""
        return {}

    def margins(self, sim: Sim) -> Any:
        """`g` or `(g, l)`, a number for each episode: `g < 0` is a violation, and `l >= 0` is in the target."""

    def stages(self, sim: Sim) -> Mapping[str, Any]:
        """Name -> a boolean for each episode, in the order in which the stages should be reached."""
        return {}

    def safety_events(self, sim: Sim) -> Mapping[str, Any]:
        """Name -> a boolean for each episode: whether that unwanted thing is happening."""
        return {}

    def vetoed(self, sim: Sim) -> Any:
        """A boolean for each episode: whether a safety layer refused this step's motion."""

    def colliding(self, sim: Sim) -> Any:
        """A boolean for each episode. Each run of steps on which it is true is one collision."""

    def route(self, sim: Sim) -> Mapping[str, Any]:
        """After `reset`: the `goal` (x, y), its `radius`, and the shortest path's `length` and `turning`."""
        return {}

    @property
    def _may_have_margins(self) -> bool:
        return overrides(self, "margins")

    def _simulation(self, build: SimulationOptions) -> Simulation:
        import mujoco

        try:
            from pytest_policyeval.tasks.mujoco.cpu.simulation import CpuSimulation
        except ModuleNotFoundError as error:
            if error.name != "mujoco.batch":
                raise
            raise PolicyEvalError(
                f"MujocoTask runs on mujoco.batch, which MuJoCo {mujoco.__version__} lacks. "
                "Upgrade to MuJoCo 3.17 or later, or use GymTask."
            ) from None
        if build.engine == "cpu":
            return CpuSimulation(self, build)
        import_extra("mujoco_warp", "warp")
        from pytest_policyeval.tasks.mujoco.warp.simulation import WarpSimulation

        return WarpSimulation(self, build)


def overrides(task: MujocoTask, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(MujocoTask, method)
