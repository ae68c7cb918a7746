"""What the rollout loop needs from any kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from ..metrics.trajectory import Trajectory
from ..records.errors import PolicyEvalError
from ..records.rows import BUILT_IN_ENDINGS
from ..records.setup import TaskSetup
from ..records.survey import Quantity
from .actions import ActionSpace
from .trees import Array, Mask, Tree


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


@dataclass(frozen=True)
class Parts:
    """What decides how a task's episodes go."""

    # Classes and functions. For an environment, its wrappers are among them.
    code: Sequence[Any]
    parameters: Mapping[str, Any]
    model: Any


class Simulation(Protocol):
    """A batch of fixed width."""

    setup: TaskSetup
    actions: ActionSpace
    parts: Parts

    def reset(self, seeds: Sequence[int], live: Mask) -> Step:
        """Start a batch that owes nothing to the one before."""

    def step(self, action: Tree, live: Mask) -> Step:
        """Advance the live rows."""

    def state(self, row: int) -> bytes:
        """The row's state as it is now, for hashing."""

    def starting_conditions(self) -> Mapping[Quantity, Array]:
        """Right after a reset: what the simulator can name of how each row starts."""

    def scene(self, row: int) -> tuple[Any, Any] | None:
        """A live row's `MjModel` and `MjData`, to be read at once. None where the simulator is not MuJoCo."""

    def end(self, row: int) -> None:
        """Fix the row's result. It is not stepped again."""

    def evidence(self, row: int) -> Evidence:
        """Call only when every row has ended."""

    def close(self) -> None: ...


class Task(ABC):
    """A description of episodes. It is cheap to make; `_simulation` does the work."""

    #: Names the evaluation.
    name: str
    #: The names of the task's variants, such as held-out placements.
    splits: Collection[str] = ()
    #: Such as {"category": "pushing", "difficulty": "hard"}. Reports carry them, and can be grouped by them.
    labels: Mapping[str, object] = MappingProxyType({})

    @abstractmethod
    def _simulation(self, width: int, threads: int, split: str | None) -> Simulation: ...


def named_values(values: object, method: str) -> Mapping[str, Any]:
    """What a task's `endings` or `signals` returned, if it is a dict."""
    if not isinstance(values, Mapping):
        raise PolicyEvalError(f"{method}() must return a dict of name to value, not a {type(values).__name__}.")
    return values


def check_ending_name(name: object) -> None:
    if not isinstance(name, str) or not name or name in BUILT_IN_ENDINGS:
        raise PolicyEvalError(f"endings() cannot call a condition {name!r}. Give it a name of its own.")
