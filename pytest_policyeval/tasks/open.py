"""From what a user gives as a task to a simulation of it."""

from collections.abc import Mapping
from dataclasses import replace

from pytest_policyeval.base.errors import PolicyEvalError, choices, error_context
from pytest_policyeval.tasks.gymnasium.task import GymTask
from pytest_policyeval.tasks.mujoco.task import MujocoTask
from pytest_policyeval.tasks.mujoco_common.health import no_log_file

from .protocol import Simulation, SimulationOptions, Task


def open_simulation(task: Task, build: SimulationOptions) -> Simulation:
    # An environment that is the first to import MuJoCo would do so with the log file on.
    import mujoco  # noqa: F401

    from pytest_policyeval.arrays.seeding import seeded_globals

    if build.split is not None and build.split not in task.splits:
        raise PolicyEvalError(f"the task {task.name} has no split {build.split!r}. It has: {choices(task.splits)}.")
    with error_context(f"the task {task.name} could not be built"), seeded_globals(0), no_log_file():
        if not isinstance(task.labels, Mapping):
            raise PolicyEvalError(f"labels must be a dict of name to text, not {task.labels!r}.")
        simulation = task._simulation(build)
    labels = {str(name): str(text) for name, text in task.labels.items()}
    simulation.setup = replace(
        simulation.setup,
        labels=labels,
        on_gpu=simulation.device not in (None, "cpu"),
        bounds_from_env=not isinstance(task, MujocoTask),
    )
    return simulation


def as_task(value: object) -> Task:
    if isinstance(value, Task):
        return value
    if isinstance(value, str) and value:
        return GymTask(value)
    if isinstance(value, type) and issubclass(value, Task):
        raise PolicyEvalError(f"task is the class {value.__name__}. Give an instance: {value.__name__}().")
    raise PolicyEvalError(
        f"task must be a MujocoTask, a GymTask, a TensorTask or a Gymnasium id, not {value!r}. "
        "For an environment of your own, write GymTask(lambda: MyEnv())."
    )
