"""Opens a `MujocoTask` on the chosen engine. No other module imports `cpu` or `warp`."""

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.tasks.protocol import Cures, Simulation, SimulationOptions, TaskKind

from .task import MujocoTask


def _open(task: MujocoTask, options: SimulationOptions) -> Simulation:
    import mujoco

    # Both engines need mujoco.batch, so this import comes first for either.
    try:
        from .cpu.simulation import CpuSimulation
    except ModuleNotFoundError as error:
        if error.name != "mujoco.batch":
            raise
        raise PolicyEvalError(
            f"MujocoTask runs on mujoco.batch, which MuJoCo {mujoco.__version__} lacks. "
            "Upgrade to MuJoCo 3.17 or later, or use GymTask."
        ) from None
    if options.engine == "cpu":
        return CpuSimulation(task, options)
    import_extra("mujoco_warp", "warp")
    from .warp.simulation import WarpSimulation

    return WarpSimulation(task, options)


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
