"""Opens a `MujocoTask` on the chosen engine. No other module imports `cpu` or `warp`."""

from importlib import import_module

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.tasks.protocol import Cures, Simulation, SimulationOptions, TaskKind

from .task import MujocoTask


def _require(engine: str) -> None:
    """Raise unless an engine's libraries are installed."""
    import mujoco

    try:
        import_module("mujoco.batch")
    except ModuleNotFoundError as error:
        if error.name != "mujoco.batch":
            raise
        raise PolicyEvalError(
            f"MujocoTask runs on mujoco.batch, which MuJoCo {mujoco.__version__} lacks. "
            "Upgrade to MuJoCo 3.17 or later, or use GymTask."
        ) from None
    if engine == "warp":
        import_extra("mujoco_warp", "warp")


def _open(task: MujocoTask, options: SimulationOptions) -> Simulation:
    _require(options.engine)
    if options.engine == "cpu":
        from .cpu.simulation import CpuSimulation

        return CpuSimulation(task, options)
    from .warp.simulation import WarpSimulation

    return WarpSimulation(task, options)


def widest_warp_batch(task: MujocoTask, device_bytes: int, deterministic: str) -> int:
    """Return the most rows of the task that should fit a GPU with this much memory."""
    _require("warp")
    from .warp.simulation import widest_batch

    return widest_batch(task, device_bytes, deterministic)


MUJOCO = TaskKind(
    task_class=MujocoTask,
    open=_open,
    bounds_from_env=False,
    env_per_row=False,
    rows_run_alone=True,
    measures_hardware=True,
    cures=Cures(
        seed="Draw every random number from sim.rng, which has a row for each episode.",
        forget="Keep state on self and set it in reset(), never in a module or a class.",
        separate="Look for a mean, a max or an any() over the batch's axis, or an index such as [0] on it.",
    ),
)
