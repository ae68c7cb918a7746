"""This module keeps track of a batch in torch tensors, on the simulation's device."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, row_bytes, to_host
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.schema.episode_result import (
    BROKEN_ACTION,
    BROKEN_DISTURBANCE,
    BROKEN_OBSERVATION,
    BROKEN_REWARD,
    CUT_SHORT,
)
from pytest_policyeval.tasks.protocol import BatchRows, DeviceSimulation, DeviceStep

from .base import Batch, EndedRow, Observer, RangeHandling
from .device_actions import DeviceActions, either, non_finite
from .device_endings import DeviceEndings

# Counting the running rows waits for the device, so it is done only once in this many steps.
# A batch may therefore take that many extra steps, which do not count.
SYNC_EVERY = 16


class _Totals(NamedTuple):
    """These are the totals of all rows, copied to the host once the batch has ended."""

    steps: Array
    rewards: Array
    clipped: Array
    observation: Tree


class DeviceBatch(Batch):
    """This is the batch of a simulation that works with tensors.

    If the policy takes tensors too, only the first step and one in `SYNC_EVERY` wait for the device.
    """

    simulation: DeviceSimulation

    def __init__(
        self,
        simulation: DeviceSimulation,
        episodes: BatchRows,
        rows: list[int],
        observers: Sequence[Observer],
        handling: RangeHandling,
    ) -> None:
        super().__init__(simulation, episodes, rows, observers, handling)
        assert simulation.device is not None
        width, device = len(episodes.seeds), simulation.device
        self._live = torch.tensor(np.isin(np.arange(width), rows), device=device)
        self._steps = torch.zeros(width, dtype=torch.int64, device=device)
        self._clipped = torch.zeros_like(self._steps)
        self._rewards = torch.zeros(width, dtype=torch.float64, device=device)
        self._zero = torch.zeros((), dtype=torch.float64, device=device)
        self._endings = DeviceEndings()
        self._actions = DeviceActions(simulation.actions, width, device)
        self._disturbances = DeviceActions(simulation.disturbances or simulation.actions, width, device)
        self._players: dict[Driver, DeviceActions] = {}
        self._has_host_player = False
        first = simulation.reset(episodes, self._live)
        self._models = simulation.model_hashes()
        observation = to_host(first.observation)
        states = simulation.states()
        self._starts = {row: self._start_hash(states[row], observation, row) for row in rows}
        #: The observation, on the device. Each step makes new tensors. Text stays in arrays.
        self.tensors: Tree = map_leaves(_finite_copy, first.observation)
        self._apply_step(first)
        self._synchronize()

    @property
    def observation(self) -> Tree:
        return to_host(self.tensors)

    @property
    def live(self) -> Mask:
        return self._live.numpy(force=True)

    @property
    def current(self) -> tuple[Tree, torch.Tensor]:
        if not self._plays_ended_rows:
            return self._seen, self._live
        return self._seen, torch.ones_like(self._live)

    def ask(self, driver: Driver) -> Tree:
        if not self._players:
            # The policy is asked first, and the adversary second.
            self._players[driver] = self._actions
        actions = self._players.setdefault(driver, self._disturbances)
        observation, rows = self.current
        answer = driver.act_on_device(observation)
        if answer is not None:
            return actions.accept(answer)
        self._has_host_player = True
        return actions.from_host(driver.act(to_host(observation), to_host(rows)))

    def advance(self, action: Tree, clipped_already: Mask | None, disturbance: Tree | None) -> None:
        broken = {BROKEN_ACTION: non_finite(action)}
        action, clipped = self._actions.clip(action, self._live, continuous=self._handling.clips_actions())
        if disturbance is not None:
            broken[BROKEN_DISTURBANCE] = non_finite(disturbance)
            disturbance, _ = self._disturbances.clip(disturbance, self._live)
        self._end(self._endings.note(broken, {}, self._live).ended)
        action = self._delayed(action)
        step = self.simulation.step(action, self._live, disturbance)
        if clipped_already is not None:
            clipped = either(clipped, torch.tensor(clipped_already, device=self._live.device))
        if (clipped := either(clipped, step.clamped)) is not None:
            self._clipped += clipped & self._live
        self._steps += self._live
        self.step += 1
        self._apply_step(step)
        is_first_or_last = self.step in (1, self.simulation.setup.max_steps)
        if self._has_host_player or is_first_or_last or self.step % SYNC_EVERY == 0:
            self._synchronize()
        for observer in self._observers:
            observer.stepped(self, action, disturbance, step.reward)  # type: ignore[arg-type]

    def cut_short(self) -> None:
        self._end(self._endings.note({}, {CUT_SHORT: self._live}, self._live).ended)
        self.running = 0

    def steps_of(self, row: int) -> int:
        return int(self._steps[row])

    def _synchronize(self) -> None:
        """Wait for the device, count the running rows, and refuse any invalid discrete action."""
        self.running = int(self._live.sum())
        for actions in self._players.values():
            actions.refuse_invalid_choices()

    def _apply_step(self, step: DeviceStep) -> None:
        """Add a step's rewards, keep its observation, and end the rows that it ended."""
        not_finite = {
            BROKEN_REWARD: non_finite(step.reward),
            BROKEN_OBSERVATION: non_finite(step.observation, only_nan=self._handling.allow_infinite),
        }
        failed, ended = self._endings.note({**step.problems, **not_finite}, step.endings, self._live)
        counted = self._live
        if failed is not None:
            counted = counted ^ failed
        self._rewards += step.reward.where(counted, self._zero)
        self.tensors = map_leaves(partial(_only_in, counted), step.observation, self.tensors)
        self._plays_ended_rows = step.all_rows_observation is not None
        observation = self.tensors
        if step.all_rows_observation is not None:
            observation = map_leaves(self._acceptable_copy, step.all_rows_observation)
        self._seen = self._with_noise(observation)
        self._end(ended)

    def _end(self, rows: torch.Tensor | None) -> None:
        """End these rows, which are all live."""
        if rows is not None:
            self._live = self._live ^ rows
            self.simulation.end(rows)

    def _acceptable_copy(self, values: torch.Tensor) -> Any:
        """Return a copy with zeros for the numbers that fail an episode, which a player must never be given."""
        if self._handling.allow_infinite:
            return torch.nan_to_num(values, nan=0, posinf=torch.inf, neginf=-torch.inf)
        return _finite_copy(values)

    @cached_property
    def _totals(self) -> _Totals:
        return _Totals(*to_host((self._steps, self._rewards, self._clipped, self.tensors)))

    @cached_property
    def _final_states(self) -> list[bytes]:
        return self.simulation.states()

    def _ended_row(self, row: int) -> EndedRow:
        totals = self._totals
        steps = int(totals.steps[row])
        held, problem = self._endings.of_row(row)
        return EndedRow(
            steps=steps,
            held=held,
            problem=problem,
            state=self._final_states[row] + row_bytes(totals.observation, row),
            total_reward=float(totals.rewards[row]),
            clipped_steps=int(totals.clipped[row]),
            evidence=self.simulation.evidence(row, steps),
        )


def _only_in(rows: torch.Tensor, new: Any, old: Any) -> Any:
    """Return the new values in these rows, and the old ones in the others."""
    if not torch.is_tensor(new):
        return new.copy()
    return torch.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _finite_copy(values: Any) -> Any:
    if torch.is_tensor(values):
        return torch.nan_to_num(values, nan=0, posinf=0, neginf=0)
    return values.copy()
