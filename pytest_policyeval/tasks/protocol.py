"""What the rollout loop needs from any kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Array, Mask, Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.schema.diagnostics import Quantity
from pytest_policyeval.schema.episode_result import BUILT_IN_ENDINGS
from pytest_policyeval.schema.setup import Notice, TaskSetup

if TYPE_CHECKING:
    import torch


class Step(NamedTuple):
    """One step of a batch. The loop reads only the rows that were live, and copies what it keeps."""

    observation: Tree
    reward: Array
    # Row -> the conditions that held, for each row that this step ended. The first one names the ending.
    endings: Mapping[int, tuple[str, ...]]
    # Row -> what the simulator complained of.
    problems: Mapping[int, str]
    # The rows whose controls the simulator itself had to clamp.
    clamped: Mask | None = None


@dataclass(frozen=True)
class Evidence:
    """What rules may read of an ended episode. It is valid until the simulation's next reset."""

    conditions: Collection[str]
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
    """What decides how a task's episodes go."""

    # Classes and functions. For an environment, its wrappers are among them.
    code: Sequence[Any]
    parameters: Mapping[str, Any]
    model: Any


@dataclass(frozen=True)
class SimulationOptions:
    """How a task is to be simulated."""

    width: int = 1
    threads: int = 1
    split: str | None = None
    engine: str = "cpu"
    # For a simulation that lives on a torch device. None: CUDA where there is one.
    device: str | None = None
    # The user's own object, where the task is a renamed copy of it.
    original_task: "Task | None" = None


class Simulation(Protocol):
    """A batch of fixed width. It is a `HostSimulation`, or with a `device`, a `DeviceSimulation`."""

    setup: TaskSetup
    actions: ActionSpace
    # What an adversary may do. None where the task takes no disturbance.
    disturbances: ActionSpace | None
    parts: TaskDefinition
    device: str | None

    def running(self) -> AbstractContextManager[None]:
        """Return the context for the user's code, in which the task that it holds shows the batch's state."""

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        """Right after a reset: what the simulator can name of how each row starts."""

    def scene(self, row: int) -> tuple[Any, Any] | None:
        """A live row's `MjModel` and `MjData`, to be read at once. None where the simulator is not MuJoCo."""

    def notices(self) -> Sequence[Notice]:
        """Once every row has ended: what a reader must know about the task. The text is the same in every batch."""

    def close(self) -> None: ...


class HostSimulation(Simulation, Protocol):
    """Its arrays are numpy's."""

    def reset(self, seeds: Sequence[int], live: Mask) -> Step:
        """Start a batch that owes nothing to the one before."""

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        """Advance the live rows."""

    def state(self, row: int) -> bytes:
        """The row's state as it is now, for hashing."""

    def end(self, row: int) -> None:
        """Fix the row's result. It is not stepped again."""

    def evidence(self, row: int) -> Evidence:
        """Call only when every row has ended."""


class DeviceStep(NamedTuple):
    """One step of a batch, as tensors. The loop reads only the rows that were live, and copies what it keeps."""

    observation: Tree
    reward: "torch.Tensor"
    # Condition -> the rows in which it holds. The first one that holds names the ending.
    endings: Mapping[str, "torch.Tensor"]
    # Complaint -> the rows that it is about. The first one that holds is reported.
    problems: Mapping[str, "torch.Tensor"]
    # The rows whose controls the simulator itself had to clamp.
    clamped: "torch.Tensor | None" = None


class DeviceSimulation(Simulation, Protocol):
    """Its arrays are torch tensors on `device`, and `step` and `end` never wait for that device."""

    def reset(self, seeds: Sequence[int], live: "torch.Tensor") -> DeviceStep:
        """Start a batch that owes nothing to the one before."""

    def step(self, action: Tree, live: "torch.Tensor", disturbance: Tree | None) -> DeviceStep:
        """Advance the batch. It may be called a few times after the last row has ended, but not past `max_steps`."""

    def end(self, rows: "torch.Tensor") -> None:
        """Fix the results of these rows, which are mostly none. They may be stepped again."""

    def states(self) -> list[bytes]:
        """For hashing: each row's state right after the reset, or once all have ended, as it ended."""

    def evidence(self, row: int, steps: int) -> Evidence:
        """Call only when every row has ended."""


class Task(ABC):
    """A description of episodes. It is cheap to make; `_simulation` does the work."""

    #: Names the evaluation.
    name: str
    #: The names of the task's variants, such as held-out placements.
    splits: Collection[str] = ()
    #: Such as {"category": "pushing", "difficulty": "hard"}. Reports carry them, and can be grouped by them.
    labels: Mapping[str, object] = MappingProxyType({})

    @property
    @abstractmethod
    def _may_have_margins(self) -> bool:
        """False only where that is certain without building the task."""

    @abstractmethod
    def _simulation(self, build: SimulationOptions) -> Simulation: ...


def named_values(values: object, method: str) -> Mapping[str, Any]:
    """What a task's `endings` or `signals` returned, if it is a dict."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise PolicyEvalError(f"{method}() must return a dict of name to value, not a {type(values).__name__}.")
    return values


def check_ending_name(name: object) -> None:
    if not isinstance(name, str) or not name or name in BUILT_IN_ENDINGS:
        raise PolicyEvalError(f"endings() cannot call a condition {name!r}. Give it a name of its own.")


def check_callbacks(kind: str, **callbacks: object) -> None:
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise PolicyEvalError(f"{kind}'s {name} must be a function, not a {type(callback).__name__}.")


def factory_name(factory: object) -> str:
    return str(getattr(getattr(factory, "func", factory), "__name__", "env")).replace("<lambda>", "env")


def refuse_engine(build: SimulationOptions, kind: str) -> None:
    if build.engine != "cpu":
        raise PolicyEvalError(
            f"the {build.engine} engine runs only a MujocoTask, and a {kind} brings its own simulator. "
            "Leave out --policy-engine, or select only the tests of MujocoTasks."
        )
