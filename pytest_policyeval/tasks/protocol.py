"""The interface between the rollout loop and every kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Array, Mask, Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.episode_result import BUILT_IN_ENDINGS
from pytest_policyeval.schema.setup import Notice, TaskSetup

from .conditions.batch import BatchConditions

if TYPE_CHECKING:
    import torch


class BatchRows(NamedTuple):
    """The episodes that a batch starts, with a value for each row. Rows that are only padding have one too."""

    seeds: Sequence[int]
    # Each episode's number in its evaluation.
    numbers: Sequence[int]
    conditions: BatchConditions


class Step(NamedTuple):
    """The result of one step of a batch.

    The loop reads only live rows, and copies what it keeps.
    """

    observation: Tree
    reward: Array
    # For each row that this step ended, the endings that held. The first one is reported.
    endings: Mapping[int, tuple[str, ...]]
    # For each row that has a simulation problem, its description.
    problems: Mapping[int, str]
    # The rows whose controls the simulator itself had to clamp.
    clamped: Mask | None = None


@dataclass(frozen=True)
class Evidence:
    """The record of an ended episode that rules read. It is valid until the next reset."""

    # The names of the endings that the task has, whether or not they happened.
    ending_names: Collection[str]
    signals: Callable[[], Collection[str]]
    trace: Callable[[str], Array]
    # The signals that the last step had.
    at_end: Callable[[], Collection[str]]
    info: Mapping[str, Any] | None
    mj_data: Callable[[], Any] | None
    trajectory: Trajectory
    # Rules run inside this context. See `Simulation.running`.
    running: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass(frozen=True)
class TaskDefinition:
    """The code, parameters and model that decide how a task's episodes go."""

    # Classes and functions. For an environment, its wrappers are among them.
    code: Sequence[Any]
    parameters: Mapping[str, Any]
    model: Any
    # Dicts and objects of settings, which stamps leave out.
    configuration: Mapping[str, Any] = field(default_factory=dict)
    # Builds the task once more. It is given where the parameters are an environment's attributes, which may be state.
    build_again: "Callable[[], TaskDefinition] | None" = None


@dataclass(frozen=True)
class SimulationOptions:
    """The settings with which a task is simulated. `width` is the number of rows in a batch."""

    width: int = 1
    threads: int = 1
    split: str | None = None
    engine: str = "cpu"
    # "on", "off" or "auto".
    warp_deterministic: str = "auto"
    # The torch device, for a simulation that runs on one. None means CUDA if it is available.
    device: str | None = None
    # The user's own object, where the task is a renamed copy of it.
    original_task: "Task | None" = None
    # False for the spot check's new environments, which show what a GymTask's episodes would be without `reuse`.
    may_reuse_envs: bool = True
    # Whether the metrics for hardware are measured.
    hardware: bool = False
    # Those that its batches will have. A simulation refuses, as it is built, any that it cannot apply.
    conditions: Mapping[str, Condition] = field(default_factory=dict)


class Simulation(Protocol):
    """Runs batches of a fixed width.

    It is a `DeviceSimulation` if it has a `device`, or else a `HostSimulation`.
    """

    setup: TaskSetup
    actions: ActionSpace
    # What an adversary may do. None where the task takes no disturbance.
    disturbances: ActionSpace | None
    parts: TaskDefinition
    device: str | None

    def running(self) -> AbstractContextManager[None]:
        """Return the context for the user's code, in which the task that it holds shows the batch's state."""

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        """Return the named quantities that each row starts with. Call it right after a reset."""

    def model_hashes(self) -> Mapping[int, str]:
        """Return, by row, a hash of the model that it starts with, where that may vary. Call it right after a reset."""

    def note_newest_action(self, action: Tree) -> None:
        """Receive the policy's action before a step that is given an older one."""

    def scene(self, row: int) -> tuple[Any, Any] | None:
        """Return a live row's `MjModel` and `MjData`, to be read at once, or None without MuJoCo."""

    def notices(self) -> Sequence[Notice]:
        """Return warnings about the task, once every row has ended.

        Their text is the same in every batch.
        """

    def close(self) -> None:
        """Release the environments, renderers and memory."""


class HostSimulation(Simulation, Protocol):
    """A simulation whose arrays are numpy arrays."""

    def reset(self, rows: BatchRows, live: Mask) -> Step:
        """Start a batch that is independent of the previous one."""

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        """Advance the live rows."""

    def state(self, row: int) -> bytes:
        """Return the row's current state, for hashing."""

    def end(self, row: int) -> None:
        """Freeze the row's result. The row is not stepped again."""

    def evidence(self, row: int) -> Evidence:
        """Return the row's record. Call it only when every row has ended."""


class DeviceStep(NamedTuple):
    """The same as `Step`, but as tensors, so that making it does not wait for the device."""

    observation: Tree
    reward: "torch.Tensor"
    # For each ending, the rows in which it holds. The first one that holds is reported.
    endings: Mapping[str, "torch.Tensor"]
    # For each simulation problem, the rows that have it. The first one that holds is reported.
    problems: Mapping[str, "torch.Tensor"]
    # The rows whose controls the simulator itself had to clamp.
    clamped: "torch.Tensor | None" = None
    # The current observation of every row, given only if ended rows start further episodes that draw from the
    # generator of the others. The players then go on acting in all rows, as in the simulator's own loop. Otherwise
    # an episode would depend on which of the others count, and its replay would differ.
    all_rows_observation: Tree | None = None


class DeviceSimulation(Simulation, Protocol):
    """A simulation whose arrays are torch tensors on `device`.

    `step` and `end` never wait for it.
    """

    def reset(self, rows: BatchRows, live: "torch.Tensor") -> DeviceStep:
        """Start a batch that is independent of the previous one."""

    def step(self, action: Tree, live: "torch.Tensor", disturbance: Tree | None) -> DeviceStep:
        """Advance the batch.

        It may be called a few times after the last row has ended, but not past `max_steps`.
        """

    def end(self, rows: "torch.Tensor") -> None:
        """Freeze the results of the masked rows, of which there are usually none.

        They may be stepped again.
        """

    def states(self) -> list[bytes]:
        """Return each row's state for hashing: its first after a reset, or its last once all have ended."""

    def evidence(self, row: int, steps: int) -> Evidence:
        """Return the record of the row's first `steps` steps.

        Call it only when every row has ended.
        """


class Task(ABC):
    """A description of episodes. It is cheap to make, because `open_simulation` does the work."""

    #: Names the evaluation.
    name: str
    #: The names of the task's variants, such as held-out placements.
    splits: Collection[str] = ()
    #: Such as {"category": "pushing", "difficulty": "hard"}. Reports carry them, and can be grouped
    #: by them.
    labels: Mapping[str, object] = MappingProxyType({})

    @property
    @abstractmethod
    def _may_have_margins(self) -> bool:
        """This is False only if it is certain, without building the task, that it has no margins."""


class Cures(NamedTuple):
    """The advice for each way in which a task's state can leak."""

    # The same seed gave different episodes.
    seed: str
    # An episode depended on an earlier batch.
    forget: str
    # An episode depended on the other rows of its batch.
    separate: str = ""


@dataclass(frozen=True)
class TaskKind:
    """Connects a class of task to its simulation. `open.KINDS` lists them all."""

    task_class: type[Task]
    # Builds a simulation of an instance of that class.
    open: Callable[[Any, SimulationOptions], Simulation]
    # Whether the action bounds come from an environment's action space.
    bounds_from_env: bool
    # Whether each row is an environment of its own. A step then costs by the row, and the environments, not the
    # task, hold the settings.
    env_per_row: bool
    # Whether each row has its own seed, and can be stepped while the others rest.
    rows_run_alone: bool
    cures: Cures
    # Whether it can read forces and torques at every substep, as hardware=True needs.
    measures_hardware: bool = False


def named_values(values: object, method: str) -> Mapping[str, Any]:
    """Return what a task's `method` returned, after checking that it is a dict."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise PolicyEvalError(f"{method}() must return a dict of name to value, not a {type(values).__name__}.")
    return values


def check_ending_name(name: object) -> None:
    """Raise unless `name` is text that no built-in ending uses."""
    if not isinstance(name, str) or not name or name in BUILT_IN_ENDINGS:
        raise PolicyEvalError(f"endings() cannot have an ending called {name!r}. Give it a name of its own.")


def check_callbacks(kind: str, **callbacks: object) -> None:
    """Raise unless each callback is a function or None. `kind` names the task's class."""
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise PolicyEvalError(f"{kind}'s {name} must be a function, not a {type(callback).__name__}.")


def factory_name(factory: object) -> str:
    """Return the default name of a task whose environment `factory` makes."""
    function = getattr(factory, "func", factory)  # A functools.partial has no name of its own.
    name = str(getattr(function, "__name__", "env"))
    return name.replace("<lambda>", "env")


def refuse_unread_conditions(options: SimulationOptions, kind: str, configure: object) -> None:
    """Raise if an environment has conditions that it must apply itself, and no function that does so."""
    for name, condition in options.conditions.items():
        if condition.is_applied_by_task and configure is None:
            raise PolicyEvalError(
                f"nothing applies the condition {name!r}. Give {kind} a configure(env, conditions) that sets "
                f"conditions[{name!r}] on the environment."
            )


def refuse_engine(options: SimulationOptions, kind: str) -> None:
    """Raise if an engine was chosen for a kind of task that has its own simulator."""
    if options.engine != "cpu":
        raise PolicyEvalError(
            f"the {options.engine} engine runs only a MujocoTask, and a {kind} brings its own simulator. "
            "Leave out --policy-engine, or select only the tests of MujocoTasks."
        )
