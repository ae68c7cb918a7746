"""This module defines a running batch, and the observers that watch it.

Once a row has ended, nothing changes its totals.
"""

import base64
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_policyeval.arrays.trees import Array, Mask, Tree, row_bytes, to_host
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.episode import Outcome
from pytest_policyeval.schema.conditions.built_in import ActionDelay, ObservationNoise
from pytest_policyeval.tasks.protocol import BatchRows, Evidence, Simulation

from .delay import DelayedActions
from .noise import NoisyObservations


class Observer:
    """An observer watches a batch as it runs, and changes nothing."""

    def started(self, batch: "Batch") -> None:
        """Receive the batch after its reset, before the first step."""

    def asked(self, action: Tree, disturbance: Tree | None) -> None:
        """Receive the players' actions, before they are clipped."""

    def stepped(self, batch: "Batch", action: Tree, disturbance: Tree | None, reward: Array) -> None:
        """Receive a finished step. The values are tensors if the simulation runs on a device."""


class RangeHandling(NamedTuple):
    """This says what the loop does with values that are out of range."""

    # Asked at each step, since a policy that is made for each episode is not known before the first.
    clips_actions: Callable[[], bool]
    allow_infinite: bool


class EndedRow(NamedTuple):
    """These are the totals and the final state of a row whose episode has ended."""

    steps: int
    # The names of the endings that held on the last step.
    held: tuple[str, ...]
    problem: str | None
    state: bytes
    total_reward: float
    clipped_steps: int
    evidence: Evidence


class Batch(ABC):
    """A batch steps a simulation, and keeps each row's totals until its episode ends.

    Args:
        simulation: The simulation to step.
        episodes: What each row starts from.
        rows: The rows whose episodes count.
        observers: The observers to call after each step.
        handling: What to do with values that are out of range.
    """

    #: The number of rows that have not ended. On a device, it is as of the last synchronization.
    running: int
    # Row -> the hash of its starting state and first observation.
    _starts: dict[int, str]
    # Row -> the hash of its model, where episodes may have different ones.
    _models: Mapping[int, str]

    def __init__(
        self,
        simulation: Simulation,
        episodes: BatchRows,
        rows: list[int],
        observers: Sequence[Observer],
        handling: RangeHandling,
    ) -> None:
        self.conditions = episodes.conditions
        self._delays = [DelayedActions(delay) for delay in self.conditions.applied(ActionDelay)]
        self._noises = [NoisyObservations(noise, rows) for noise in self.conditions.applied(ObservationNoise)]
        self._handling = handling
        self.simulation = simulation
        self.rows = rows
        self._observers = observers
        self.running = len(rows)
        self.step = 0

    @property
    @abstractmethod
    def observation(self) -> Tree:
        """The observation, as arrays. A row that is not running keeps its last finite one."""

    @property
    @abstractmethod
    def live(self) -> Mask:
        """The mask of the rows that are still running."""

    @property
    @abstractmethod
    def current(self) -> tuple[Tree, Any]:
        """What the players are given: the observation and the rows to act in. Reading them does not synchronize."""

    @property
    def seen(self) -> Tree:
        """The observation that the players are given, with any noise, as arrays."""
        observation, _ = self.current
        return to_host(observation)

    def _with_noise(self, observation: Tree) -> Tree:
        """Return what the players are given. Call it once for each step."""
        for noise in self._noises:
            observation = noise(observation)
        return observation

    def _delayed(self, action: Tree) -> Tree:
        """Return the action that acts now. Call it once for each step."""
        if self._delays:
            self.simulation.note_newest_action(action)
        for delay in self._delays:
            action = delay(action)
        return action

    def _start_hash(self, state: bytes, observation: Tree, row: int) -> str:
        return hashed(state, row_bytes(observation, row), self.conditions.start_bytes(row))

    def start_of(self, row: int) -> str:
        """Return the hash of a row's starting state and first observation, joined to that of its model."""
        return self._starts[row] + self._models.get(row, "")

    @abstractmethod
    def ask(self, driver: Driver) -> Tree:
        """Return a player's checked actions, in the form that `advance` takes."""

    @abstractmethod
    def advance(self, action: Tree, clipped_already: Mask | None, disturbance: Tree | None) -> None:
        """Take one step, and end the rows that finish or fail in it.

        Args:
            action: The policy's actions.
            clipped_already: The rows whose actions the policy's driver has clipped, if any.
            disturbance: The adversary's actions, if there is an adversary.
        """

    @abstractmethod
    def cut_short(self) -> None:
        """End every row that is still running."""

    @abstractmethod
    def steps_of(self, row: int) -> int:
        """Return the number of steps that a row has taken."""

    @abstractmethod
    def _ended_row(self, row: int) -> EndedRow: ...

    def done(self) -> float:
        """Estimate the share of the batch that is done, from 0 to 1."""
        share_running = self.running / len(self.rows)
        steps_left = 1.0
        if limit := self.simulation.setup.max_steps:
            steps_left = 1 - self.step / limit
        return 1 - share_running * steps_left

    def outcome(self, row: int, number: int, seed: int, value: float | None) -> Outcome:
        """Return how a row's episode went. Call this only after every row has ended."""
        ended = self._ended_row(row)
        start = self._starts[row]
        setup = self.simulation.setup
        duration = None
        if setup.dt is not None:
            duration = round(ended.steps * setup.dt, 12)
        totals = f"{ended.steps} {ended.total_reward!r}"
        return Outcome(
            number=number,
            seed=seed,
            steps=ended.steps,
            dt=setup.dt,
            duration=duration,
            total_reward=ended.total_reward,
            held=ended.held,
            problem=ended.problem,
            start=start,
            digest=hashed(start.encode(), ended.state, totals.encode()),
            end=hashed(ended.state, totals.encode()),
            clipped_steps=ended.clipped_steps,
            evidence=ended.evidence,
            has_margins=setup.has_margins,
            value=value,
            model=self._models.get(row, ""),
            conditions=self.conditions.of_row(row),
        )


def hashed(*parts: bytes) -> str:
    """Return a short hash in base 32. A spreadsheet sometimes takes hexadecimal for a number."""
    digest = hashlib.blake2b(b"".join(parts), digest_size=10).digest()
    return base64.b32encode(digest).decode().lower()
