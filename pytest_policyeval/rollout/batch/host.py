"""This module keeps track of a batch in numpy arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, map_leaves, nan_rows, non_finite_rows, row_bytes
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.schema.episode_result import (
    BROKEN_ACTION,
    BROKEN_DISTURBANCE,
    BROKEN_OBSERVATION,
    BROKEN_REWARD,
    CUT_SHORT,
    SIMULATION_PROBLEM,
)
from pytest_policyeval.tasks.protocol import BatchRows, HostSimulation, Step

from .base import Batch, EndedRow, Observer, RangeHandling


class _Ending(NamedTuple):
    steps: int
    held: tuple[str, ...]
    problem: str | None
    state: bytes


class HostBatch(Batch):
    """This is the batch of a simulation that works with numpy arrays."""

    simulation: HostSimulation

    def __init__(
        self,
        simulation: HostSimulation,
        episodes: BatchRows,
        rows: list[int],
        observers: Sequence[Observer],
        handling: RangeHandling,
    ) -> None:
        super().__init__(simulation, episodes, rows, observers, handling)
        width = len(episodes.seeds)
        self._live: Mask = np.isin(np.arange(width), rows)
        self._rewards = np.zeros(width)
        self._clipped = np.zeros(width, int)
        self._endings: dict[int, _Ending] = {}
        first = simulation.reset(episodes, self._live)
        self._models = simulation.model_hashes()
        self._starts = {row: self._start_hash(simulation.state(row), first.observation, row) for row in rows}
        self._observation: Tree = map_leaves(_finite_copy, first.observation)
        self._apply_step(first)

    @property
    def observation(self) -> Tree:
        return self._observation

    @property
    def live(self) -> Mask:
        return self._live

    @property
    def current(self) -> tuple[Tree, Mask]:
        return self._seen, self._live

    def ask(self, driver: Driver) -> Tree:
        return driver.act(self._seen, self._live)

    def advance(self, action: Tree, clipped_already: Mask | None, disturbance: Tree | None) -> None:
        simulation = self.simulation
        action = self._fail_non_finite(action, BROKEN_ACTION)
        clipped = None
        if self._handling.clips_actions():
            action, clipped = simulation.actions.clip(action)
        else:
            action = map_leaves(np.ndarray.copy, action)
        if disturbance is not None and simulation.disturbances is not None:
            disturbance = self._fail_non_finite(disturbance, BROKEN_DISTURBANCE)
            disturbance, _ = simulation.disturbances.clip(disturbance)
        if not self.running:
            return
        action = self._delayed(action)
        step = simulation.step(action, self._live, disturbance)
        for also_clipped in (clipped_already, step.clamped):
            if clipped is None:
                clipped = also_clipped
            elif also_clipped is not None:
                clipped = clipped | also_clipped
        if clipped is not None:
            self._clipped += clipped & self._live
        self.step += 1
        self._apply_step(step)
        for observer in self._observers:
            observer.stepped(self, action, disturbance, step.reward)

    def cut_short(self) -> None:
        for row in np.flatnonzero(self._live).tolist():
            self._end(row, (CUT_SHORT,), None)

    def steps_of(self, row: int) -> int:
        if row in self._endings:
            return self._endings[row].steps
        return self.step

    def _fail_non_finite(self, action: Tree, problem: str) -> Tree:
        """End the rows whose action is not finite, and return a finite action.

        MuJoCo would clamp an infinite control and zero a NaN one, both without raising.
        """
        broken = non_finite_rows(action)
        if broken is None:
            return action
        self._fail_rows(self._problem_by_row(broken, problem))
        return map_leaves(_finite_copy, action)

    def _apply_step(self, step: Step) -> None:
        """Add a step's rewards, keep its observation, and end the rows that it ended."""
        problems = step.problems
        find_broken = non_finite_rows
        if self._handling.allow_infinite:
            find_broken = nan_rows
        found = {BROKEN_OBSERVATION: find_broken(step.observation), BROKEN_REWARD: non_finite_rows(step.reward)}
        for problem, broken in found.items():
            if broken is not None:
                problems = {**self._problem_by_row(broken, problem), **problems}
        if problems:
            self._fail_rows(problems)
        if self.running == len(self._live):
            self._rewards += step.reward
            self._observation = map_leaves(np.ndarray.copy, step.observation)
        else:
            np.add(self._rewards, step.reward, out=self._rewards, where=self._live)
            self._observation = map_leaves(self._keep_ended_rows, step.observation, self._observation)
        self._seen = self._with_noise(self._observation)
        for row, held in step.endings.items():
            if self._live[row]:
                self._end(row, held, None)

    def _keep_ended_rows(self, new: Array, old: Array) -> Array:
        return np.where(self._live.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    def _problem_by_row(self, rows: Mask, problem: str) -> dict[int, str]:
        return dict.fromkeys(np.flatnonzero(rows & self._live).tolist(), problem)

    def _fail_rows(self, problems: Mapping[int, str]) -> None:
        for row, problem in problems.items():
            self._end(row, (SIMULATION_PROBLEM,), problem)

    def _end(self, row: int, held: tuple[str, ...], problem: str | None) -> None:
        state = self.simulation.state(row) + row_bytes(self._observation, row)
        self._endings[row] = _Ending(self.step, held, problem, state)
        self._live[row] = False
        self.running -= 1
        self.simulation.end(row)

    def _ended_row(self, row: int) -> EndedRow:
        return EndedRow(
            *self._endings[row],
            total_reward=float(self._rewards[row]),
            clipped_steps=int(self._clipped[row]),
            evidence=self.simulation.evidence(row),
        )


def _finite_copy(values: Array) -> Array:
    if values.dtype.kind == "f":
        return np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    return values.copy()
