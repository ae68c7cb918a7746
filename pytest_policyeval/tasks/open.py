"""Turns what a user gives as a task into a simulation of it."""

from collections.abc import Mapping
from dataclasses import replace

from pytest_policyeval.base.errors import PolicyEvalError, choices, error_context

from .gymnasium.kind import GYMNASIUM
from .gymnasium.task import GymTask
from .mujoco.kind import MUJOCO
from .mujoco_common.health import no_log_file
from .protocol import Simulation, SimulationOptions, Task, TaskKind
from .vector.kind import VECTOR

#: Every kind of task. A new kind is a folder beside these, and a line here.
KINDS: tuple[TaskKind, ...] = (
    MUJOCO,
    GYMNASIUM,
    VECTOR,
)


def kind_of(task: Task) -> TaskKind:
    """Return the entry of `KINDS` that the task belongs to."""
    for kind in KINDS:
        if isinstance(task, kind.task_class):
            return kind
    known = ", ".join(kind.task_class.__name__ for kind in KINDS)
    raise PolicyEvalError(f"{type(task).__name__} has no simulation. Derive it from one of {known}.")


def open_simulation(task: Task, options: SimulationOptions) -> Simulation:
    """Build a simulation of the task. The caller must close it."""
    # An environment that is the first to import MuJoCo would do so with the log file on.
    import mujoco  # noqa: F401

    from pytest_policyeval.arrays.seeding import seeded_globals

    kind = kind_of(task)
    if options.split is not None and options.split not in task.splits:
        raise PolicyEvalError(f"the task {task.name} has no split {options.split!r}. It has: {choices(task.splits)}.")
    if options.hardware and not kind.measures_hardware:
        raise PolicyEvalError(
            f"hardware=True reads every physics step, which only a MujocoTask shows, and {task.name} is a "
            f"{kind.task_class.__name__}. Write it as a MujocoTask with a robot, or leave out hardware=True and "
            "record what the environment reports with episode.metric."
        )
    with error_context(f"the task {task.name} could not be built"), seeded_globals(0), no_log_file():
        if not isinstance(task.labels, Mapping):
            raise PolicyEvalError(f"labels must be a dict of name to text, not {task.labels!r}.")
        simulation = kind.open(task, options)
    simulation.setup = replace(
        simulation.setup,
        labels={str(name): str(text) for name, text in task.labels.items()},
        on_gpu=simulation.device not in (None, "cpu"),
        bounds_from_env=kind.bounds_from_env,
    )
    return simulation


def as_task(value: object) -> Task:
    """Return the task that a user's `task=` argument means. A string is a Gymnasium id."""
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
