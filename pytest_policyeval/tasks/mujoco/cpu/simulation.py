"""A MujocoTask on `mujoco.batch`."""

from collections.abc import Sequence

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, non_finite_rows
from pytest_policyeval.schema.episode_result import TIME_LIMIT
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco.simulation import MujocoSimulation
from pytest_policyeval.tasks.mujoco.task import MujocoTask
from pytest_policyeval.tasks.protocol import Evidence, SimulationOptions, Step

from .engine import CpuEngine


class CpuSimulation(MujocoSimulation[CpuEngine]):
    def __init__(self, task: MujocoTask, build: SimulationOptions) -> None:
        super().__init__(task, build, CpuEngine.arrays, "mujoco.batch")
        self._threads = build.threads

    def reset(self, seeds: Sequence[int], live: Mask) -> Step:
        self._new_batch(seeds)
        self._steps: dict[int, int] = {}
        self._counted = int(live.sum())
        self._selected = False
        return Step(self._start(), np.zeros(self._width), {}, self._engine.problems(live))

    def step(self, action: Tree, live: Mask, disturbance: Tree | None) -> Step:
        if not self._selected:
            self._engine.select(live)
            self._selected = True
        clamped = self._advance(action, disturbance)
        ended: dict[int, tuple[str, ...]] = {}
        for name, held in self._endings().items():
            for row in (held & live).nonzero()[0].tolist():
                ended[row] = (*ended.get(row, ()), name)
        if self._sim.step == self._max_steps:
            ended = {row: (*ended.get(row, ()), TIME_LIMIT) for row in np.flatnonzero(live).tolist()}
        reward, margins = self._measure()
        problems = self._engine.problems(live)
        if margins and (broken := non_finite_rows(margins)) is not None:
            problems = dict.fromkeys(np.flatnonzero(broken & live).tolist(), NOT_FINITE) | problems
        return Step(self._observe(), reward, ended, problems, clamped)

    def state(self, row: int) -> bytes:
        return self._engine.row_bytes(row)

    def end(self, row: int) -> None:
        self._engine.end(row)
        self._steps[row] = self._sim.step
        self._selected = False
        if len(self._steps) == self._counted:
            self._check_model()

    def evidence(self, row: int) -> Evidence:
        return self._evidence(row, self._steps[row])

    def _new_engine(self) -> CpuEngine:
        return CpuEngine(self._model, self._width, self._threads, self._keyframe, self._task.robot is not None)
