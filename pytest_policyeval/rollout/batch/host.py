"""A batch's accounts in numpy arrays."""

from collections.abc import Mapping, Sequence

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
from pytest_policyeval.tasks.protocol import HostSimulation, Step

from .base import Batch, Ended, Observer, RangeHandling, hashed


class HostBatch(Batch):
    simulation: HostSimulation

    def __init__(
        self,
        simulation: HostSimulation,
        seeds: list[int],
        rows: list[int],
        observers: Sequence[Observer],
        handling: RangeHandling,
    ) -> None:
        super().__init__(simulation, rows, observers, handling)
        self._live: Mask = np.isin(np.arange(len(seeds)), rows)
        self._rewards = np.zeros(len(seeds))
        self._clipped = np.zeros(len(seeds), int)
        # Row -> (steps, conditions, problem, final state)
        self._endings: dict[int, tuple[int, tuple[str, ...], str | None, bytes]] = {}
        first = simulation.reset(seeds, self._live)
        self._starts = {row: hashed(simulation.state(row), row_bytes(first.observation, row)) for row in rows}
        self._observation: Tree = map_leaves(_finite, first.observation)
        self._settle(first)

    @property
    def observation(self) -> Tree:
        return self._observation

    @property
    def live(self) -> Mask:
        return self._live

    @property
    def current(self) -> tuple[Tree, Mask]:
        return self._observation, self._live

    def ask(self, driver: Driver) -> Tree:
        return driver.act(self._observation, self._live)

    def advance(self, action: Tree, clipped_already: Mask | None, disturbance: Tree | None) -> None:
        simulation = self.simulation
        action, clipped = self._made_finite(action, BROKEN_ACTION), None
        if self._handling.clips_actions():
            action, clipped = simulation.actions.clip(action)
        else:
            action = map_leaves(np.ndarray.copy, action)
        if disturbance is not None and simulation.disturbances is not None:
            disturbance, _ = simulation.disturbances.clip(self._made_finite(disturbance, BROKEN_DISTURBANCE))
        if not self.running:
            return
        step = simulation.step(action, self._live, disturbance)
        for elsewhere in (clipped_already, step.clamped):
            if elsewhere is not None:
                clipped = elsewhere if clipped is None else clipped | elsewhere
        if clipped is not None:
            self._clipped += clipped & self._live
        self.step += 1
        self._settle(step)
        for observer in self._observers:
            observer.stepped(self, action, disturbance, step.reward)

    def cut_short(self) -> None:
        for row in np.flatnonzero(self._live).tolist():
            self._end(row, (CUT_SHORT,), None)

    def steps_of(self, row: int) -> int:
        return self._endings[row][0] if row in self._endings else self.step

    def _made_finite(self, action: Tree, problem: str) -> Tree:
        """MuJoCo would clamp an infinite control and zero a NaN one, both without raising."""
        broken = non_finite_rows(action)
        if broken is None:
            return action
        self._fail(self._live_rows(broken, problem))
        return map_leaves(_finite, action)

    def _settle(self, step: Step) -> None:
        problems = step.problems
        find_broken = nan_rows if self._handling.allow_infinite else non_finite_rows
        found = {BROKEN_OBSERVATION: find_broken(step.observation), BROKEN_REWARD: non_finite_rows(step.reward)}
        for problem, broken in found.items():
            if broken is not None:
                problems = {**self._live_rows(broken, problem), **problems}
        if problems:
            self._fail(problems)
        if self.running == len(self._live):
            self._rewards += step.reward
            self._observation = map_leaves(np.ndarray.copy, step.observation)
        else:
            np.add(self._rewards, step.reward, out=self._rewards, where=self._live)
            self._observation = map_leaves(self._kept, step.observation, self._observation)
        for row, held in step.endings.items():
            if self._live[row]:
                self._end(row, held, None)

    def _kept(self, new: Array, old: Array) -> Array:
        return np.where(self._live.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    def _live_rows(self, rows: Mask, problem: str) -> dict[int, str]:
        return dict.fromkeys(np.flatnonzero(rows & self._live).tolist(), problem)

    def _fail(self, problems: Mapping[int, str]) -> None:
        for row, problem in problems.items():
            self._end(row, (SIMULATION_PROBLEM,), problem)

    def _end(self, row: int, held: tuple[str, ...], problem: str | None) -> None:
        state = self.simulation.state(row) + row_bytes(self._observation, row)
        self._endings[row] = (self.step, held, problem, state)
        self._live[row] = False
        self.running -= 1
        self.simulation.end(row)

    def _ended(self, row: int) -> Ended:
        reward, clipped = float(self._rewards[row]), int(self._clipped[row])
        return Ended(*self._endings[row], reward, clipped, self.simulation.evidence(row))


def _finite(values: Array) -> Array:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0) if values.dtype.kind == "f" else values.copy()
