"""Opens a `GymTask`. Gymnasium is optional, so it is imported only then."""

from dataclasses import replace

from pytest_policyeval.base.errors import PolicyEvalError, import_extra
from pytest_policyeval.tasks.protocol import (
    Cures,
    Simulation,
    SimulationOptions,
    TaskKind,
    refuse_engine,
    refuse_unread_conditions,
)

from .task import GymTask, gym_options


def _open(task: GymTask, options: SimulationOptions) -> Simulation:
    refuse_engine(options, "GymTask")
    import_extra("gymnasium", "gymnasium")
    from .simulation import GymSimulation

    arguments = gym_options(task)
    refuse_unread_conditions(options, "GymTask", arguments.configure)
    if not options.may_reuse_envs:
        arguments = replace(arguments, lifecycle=replace(arguments.lifecycle, reuse=False))
    simulation = GymSimulation(arguments, options.width, options.split)
    try:
        simulation.refuse_inapplicable(options.conditions)
    except PolicyEvalError:
        simulation.close()
        raise
    return simulation


GYMNASIUM = TaskKind(
    task_class=GymTask,
    open=_open,
    bounds_from_env=True,
    env_per_row=True,
    rows_run_alone=True,
    cures=Cures(
        seed="Have reset() call super().reset(seed=seed) and draw from self.np_random, "
        "or give GymTask a reset function. If its constructor draws, give GymTask a seed_argument.",
        forget="Keep state on the environment, never in a module or a class.",
        separate="Give each environment its own state, simulator and generator, not those of a module or a class.",
    ),
)
