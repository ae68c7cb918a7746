"""Simulates a MujocoTask on `mujoco.batch`."""

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, non_finite_rows
from pytest_policyeval.schema.episode_result import TIME_LIMIT
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco.simulation import MujocoSimulation
from pytest_policyeval.tasks.mujoco.task import MujocoTask
from pytest_policyeval.tasks.protocol import BatchRows, Evidence, SimulationOptions, Step

from .engine import CpuEngine


class CpuSimulation(MujocoSimulation[CpuEngine]):
    """A `HostSimulation` of a MujocoTask."""

    def __init__(self, task: MujocoTask, options: SimulationOptions) -> None:
        super().__init__(task, options, CpuEngine.arrays, "mujoco.batch")
        self._threads = options.threads

    def reset(self, rows: BatchRows, live: Mask) -> Step:
        self._new_batch(rows)
        # The length of each episode that has ended, by row.
        self._steps: dict[int, int] = {}
        self._episode_count = int(live.sum())
        self._selection_is_current = False
        observation = self._start()
        return Step(observation, np.zeros(self._width), {}, self._engine.problems(live))

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        if not self._selection_is_current:
            self._engine.select(live)
            self._selection_is_current = True
        clamped = self._advance(action, disturbance)
        endings = self._endings_by_row(live)
        reward, margins = self._measure()
        problems = self._engine.problems(live)
        if margins and (broken := non_finite_rows(margins)) is not None:
            problems = dict.fromkeys(np.flatnonzero(broken & live).tolist(), NOT_FINITE) | problems
        return Step(self._observe(), reward, endings, problems, clamped)

    def _endings_by_row(self, live: Mask) -> dict[int, tuple[str, ...]]:
        endings: dict[int, tuple[str, ...]] = {}
        for name, holds in self._endings().items():
            for row in (holds & live).nonzero()[0].tolist():
                endings[row] = (*endings.get(row, ()), name)
        if self._sim.step == self._max_steps:
            live_rows = np.flatnonzero(live).tolist()
            return {row: (*endings.get(row, ()), TIME_LIMIT) for row in live_rows}
        return endings

    def state(self, row: int) -> bytes:
        return self._engine.row_bytes(row)

    def end(self, row: int) -> None:
        self._engine.end(row)
        self._steps[row] = self._sim.step
        self._selection_is_current = False
        if len(self._steps) == self._episode_count:
            self._check_model()

    def evidence(self, row: int) -> Evidence:
        return self._evidence(row, self._steps[row])

    def _new_engine(self) -> CpuEngine:
        return CpuEngine(self._model, self._width, self._threads, self._keyframe, self._added_sensors)
