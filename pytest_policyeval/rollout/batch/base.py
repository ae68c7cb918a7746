"""The accounts of one batch, whichever kind of array they are kept in. Once a row has ended, nothing changes them."""

import base64
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytest_policyeval.arrays.trees import Array, Mask, Tree
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.episode import Outcome
from pytest_policyeval.tasks.protocol import Evidence, Simulation


class Observer:
    """Looks on, and changes nothing. `stepped` is given tensors where the simulation lives on a device."""

    def started(self, batch: "Batch") -> None:
        pass

    def asked(self, action: Tree, disturbance: Tree | None) -> None:
        """Called with the players' answers, before they are clipped."""

    def stepped(self, batch: "Batch", action: Tree, disturbance: Tree | None, reward: Array) -> None:
        pass


class RangeHandling(NamedTuple):
    """What the loop does with values that are out of range."""

    # Asked at each step, since a policy that is made for each episode is not known before the first.
    clips_actions: Callable[[], bool]
    allow_infinite: bool


class Ended(NamedTuple):
    steps: int
    # The conditions that held on the ending step.
    held: tuple[str, ...]
    problem: str | None
    state: bytes
    total_reward: float
    clipped_steps: int
    evidence: Evidence


class Batch(ABC):
    #: Rows that have not ended, or on a device, that had not when it was last asked.
    running: int
    # Row -> the hash of its starting state and first observation.
    _starts: dict[int, str]

    def __init__(
        self, simulation: Simulation, rows: list[int], observers: Sequence[Observer], handling: RangeHandling
    ) -> None:
        self._handling = handling
        self.simulation = simulation
        self.rows = rows
        self._observers = observers
        self.running = len(rows)
        self.step = 0

    @property
    @abstractmethod
    def observation(self) -> Tree:
        """As arrays. Rows that are not running go on showing their last finite one."""

    @property
    @abstractmethod
    def live(self) -> Mask: ...

    @property
    @abstractmethod
    def current(self) -> tuple[Tree, Any]:
        """The observation and the live rows, as arrays or as tensors. Reading them waits for no device."""

    def start_of(self, row: int) -> str:
        return self._starts[row]

    @abstractmethod
    def ask(self, driver: Driver) -> Tree:
        """A policy's checked actions, of the kind that `advance` takes."""

    @abstractmethod
    def advance(self, action: Tree, clipped_already: Mask | None, disturbance: Tree | None) -> None: ...

    @abstractmethod
    def cut_short(self) -> None:
        """End every row that is still running."""

    @abstractmethod
    def steps_of(self, row: int) -> int: ...

    @abstractmethod
    def _ended(self, row: int) -> Ended: ...

    def done(self) -> float:
        limit = self.simulation.setup.max_steps
        return 1 - self.running / len(self.rows) * (1 - self.step / limit if limit else 1)

    def outcome(self, row: int, number: int, seed: int, value: float | None) -> Outcome:
        ended, start, setup = self._ended(row), self._starts[row], self.simulation.setup
        return Outcome(
            number=number,
            seed=seed,
            steps=ended.steps,
            dt=setup.dt,
            duration=None if setup.dt is None else round(ended.steps * setup.dt, 12),
            total_reward=ended.total_reward,
            held=ended.held,
            problem=ended.problem,
            start=start,
            digest=hashed(start.encode(), ended.state, f"{ended.steps} {ended.total_reward!r}".encode()),
            clipped_steps=ended.clipped_steps,
            evidence=ended.evidence,
            has_margins=setup.has_margins,
            value=value,
        )


def hashed(*parts: bytes) -> str:
    # Base 32 rather than hexadecimal, which a spreadsheet now and then takes for a number.
    return base64.b32encode(hashlib.blake2b(b"".join(parts), digest_size=10).digest()).decode().lower()
