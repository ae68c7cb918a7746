"""A batch's accounts in torch tensors, on the simulation's device."""

from collections.abc import Mapping, Sequence
from functools import cached_property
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
    BUILT_IN_ENDINGS,
    CUT_SHORT,
    SIMULATION_PROBLEM,
)
from pytest_policyeval.tasks.protocol import DeviceSimulation, DeviceStep

from .base import Batch, Ended, Observer, RangeHandling, hashed
from .device_actions import DeviceActions, non_finite

# Asking whether any row still runs waits for the device, so a batch may take this many steps that count for nothing.
LOOK_EVERY = 16


class _Totals(NamedTuple):
    steps: Array
    rewards: Array
    clipped: Array
    held: dict[str, Mask]
    problems: dict[str, Mask]
    observation: Tree


class DeviceBatch(Batch):
    """With a policy that takes tensors, only the first step and every `LOOK_EVERY`th wait for the device."""

    simulation: DeviceSimulation

    def __init__(
        self,
        simulation: DeviceSimulation,
        seeds: list[int],
        rows: list[int],
        observers: Sequence[Observer],
        handling: RangeHandling,
    ) -> None:
        super().__init__(simulation, rows, observers, handling)
        assert simulation.device is not None
        width, device = len(seeds), simulation.device
        self._live = torch.tensor(np.isin(np.arange(width), rows), device=device)
        self._steps = torch.zeros(width, dtype=torch.int64, device=device)
        self._clipped = torch.zeros_like(self._steps)
        self._rewards = torch.zeros(width, dtype=torch.float64, device=device)
        # By name: the rows that it ended.
        self._held: dict[str, torch.Tensor] = {}
        self._problems: dict[str, torch.Tensor] = {}
        self._actions = DeviceActions(simulation.actions, width, device)
        self._disturbances = DeviceActions(simulation.disturbances or simulation.actions, width, device)
        self._players: dict[Driver, DeviceActions] = {}
        self._on_host = False
        first = simulation.reset(seeds, self._live)
        seen, states = to_host(first.observation), simulation.states()
        self._starts = {row: hashed(states[row], row_bytes(seen, row)) for row in rows}
        #: The observation, on the device. Each step makes new ones. Text stays in arrays.
        self.tensors: Tree = map_leaves(_finite, first.observation)
        self._settle(first)
        self._look()

    @property
    def observation(self) -> Tree:
        return to_host(self.tensors)

    @property
    def live(self) -> Mask:
        return self._live.numpy(force=True)

    @property
    def current(self) -> tuple[Tree, torch.Tensor]:
        return self.tensors, self._live

    def ask(self, driver: Driver) -> Tree:
        # The policy is asked first, and the adversary second.
        actions = self._players.setdefault(driver, self._disturbances if self._players else self._actions)
        answer = driver.act_on_device(self.tensors)
        if answer is not None:
            return actions.accept(answer)
        self._on_host = True
        return actions.from_host(driver.act(self.observation, self.live))

    def advance(self, action: Tree, clipped_already: Mask | None, disturbance: Tree | None) -> None:
        broken = {BROKEN_ACTION: non_finite(action, self._live)}
        action, clipped = self._actions.clip(action, self._live, continuous=self._handling.clips_actions())
        if disturbance is not None:
            broken[BROKEN_DISTURBANCE] = non_finite(disturbance, self._live)
            disturbance, _ = self._disturbances.clip(disturbance, self._live)
        self.simulation.end(self._fail(broken))
        step = self.simulation.step(action, self._live, disturbance)
        if clipped_already is not None:
            clipped |= torch.tensor(clipped_already, device=clipped.device)
        self._clipped += (clipped if step.clamped is None else clipped | step.clamped) & self._live
        self._steps += self._live
        self.step += 1
        self._settle(step)
        if self._on_host or self.step % LOOK_EVERY == 0 or self.step in (1, self.simulation.setup.max_steps):
            self._look()
        for observer in self._observers:
            observer.stepped(self, action, disturbance, step.reward)  # type: ignore[arg-type]

    def cut_short(self) -> None:
        self._held[CUT_SHORT] = self._live | self._held.get(CUT_SHORT, False)
        self.simulation.end(self._live)
        self._live = torch.zeros_like(self._live)
        self.running = 0

    def steps_of(self, row: int) -> int:
        return int(self._steps[row])

    def _look(self) -> None:
        self.running = int(self._live.sum())
        for actions in self._players.values():
            actions.refuse_outside()

    def _settle(self, step: DeviceStep) -> None:
        ours = {
            BROKEN_REWARD: non_finite(step.reward, self._live),
            BROKEN_OBSERVATION: non_finite(step.observation, self._live, only_nan=self._handling.allow_infinite),
        }
        failed = self._fail({**step.problems, **ours})
        self._rewards += torch.where(self._live, step.reward, 0)
        self.tensors = map_leaves(self._kept, step.observation, self.tensors)
        ended = torch.zeros_like(self._live)
        for name, holds in step.endings.items():
            rows = holds & self._live
            self._held[name] = self._held[name] | rows if name in self._held else rows
            ended |= rows
        self._live = self._live & ~ended
        self.simulation.end(failed | ended)

    def _fail(self, problems: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """End the live rows that have a problem, and return them."""
        before = self._live
        for text, holds in problems.items():
            rows = holds & self._live
            self._problems[text] = self._problems[text] | rows if text in self._problems else rows
            self._live = self._live & ~rows
        return before & ~self._live

    def _kept(self, new: Any, old: Any) -> Any:
        if not torch.is_tensor(new):
            return new.copy()
        return torch.where(self._live.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    @cached_property
    def _totals(self) -> _Totals:
        return _Totals(*to_host((self._steps, self._rewards, self._clipped, self._held, self._problems, self.tensors)))

    @cached_property
    def _final_states(self) -> list[bytes]:
        return self.simulation.states()

    def _ended(self, row: int) -> Ended:
        totals = self._totals
        steps = int(totals.steps[row])
        problem = next((text for text, rows in totals.problems.items() if rows[row]), None)
        held = (SIMULATION_PROBLEM,) if problem else tuple(name for name, rows in totals.held.items() if rows[row])
        # A condition that a task first names late would otherwise come after the time limit.
        held = tuple(sorted(held, key=BUILT_IN_ENDINGS.__contains__))
        state = self._final_states[row] + row_bytes(totals.observation, row)
        reward, clipped = float(totals.rewards[row]), int(totals.clipped[row])
        return Ended(steps, held, problem, state, reward, clipped, self.simulation.evidence(row, steps))


def _finite(values: Any) -> Any:
    return torch.nan_to_num(values, 0, 0, 0) if torch.is_tensor(values) else values.copy()
