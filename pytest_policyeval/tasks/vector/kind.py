"""Opens a `TensorTask`. Importing torch is slow, so that waits until then."""

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.conditions.built_in import Physical
from pytest_policyeval.tasks.protocol import (
    Cures,
    Simulation,
    SimulationOptions,
    TaskKind,
    refuse_engine,
    refuse_unread_conditions,
)

from .task import TensorTask, tensor_options


def _open(task: TensorTask, options: SimulationOptions) -> Simulation:
    refuse_engine(options, "TensorTask")
    arguments = tensor_options(task)
    refuse_unread_conditions(options, "TensorTask", arguments.configure)
    for name, condition in options.conditions.items():
        if isinstance(condition, Physical):
            raise PolicyEvalError(
                f"the condition {name!r} is a vary.{type(condition).__name__}, which cannot reach a TensorTask's own "
                "simulator. Declare it as a vary.Real, and apply it in TensorTask's configure."
            )
    from .simulation import TensorSimulation

    return TensorSimulation(arguments, options.width, options.device)


VECTOR = TaskKind(
    task_class=TensorTask,
    open=_open,
    bounds_from_env=True,
    env_per_row=False,
    rows_run_alone=False,
    cures=Cures(
        seed="Have the factory seed the environment with the seed that it is given.",
        forget=(
            "Have the factory make a new environment, or clear all of the old one's state. "
            "If the task has reuse=True, leave that out, or have the environment's reset clear and seed everything."
        ),
    ),
)
