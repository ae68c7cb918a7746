"""A MujocoTask on MuJoCo Warp, whose arrays stay on their device."""

from collections.abc import Sequence

import torch

from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.schema.episode_result import TIME_LIMIT
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco.simulation import MujocoSimulation
from pytest_policyeval.tasks.mujoco.task import MujocoTask
from pytest_policyeval.tasks.protocol import DeviceStep, Evidence, SimulationOptions

from .arrays import DeviceArrays
from .engine import WarpEngine
from .runtime import building_on, open_device
from .unsupported import buffer_sizes, put_model


class WarpSimulation(MujocoSimulation[WarpEngine]):
    def __init__(self, task: MujocoTask, build: SimulationOptions) -> None:
        device = open_device(build.device)
        self._tensors = DeviceArrays(device)
        # Workers may each have another GPU, and must agree on the name.
        super().__init__(task, build, self._tensors, f"mujoco_warp ({device.type})")
        self.device = str(device)
        with building_on(device):
            # So that a model that Warp lacks something for is refused before any checkpoint is loaded.
            put_model(self._model)
            self._sizes = buffer_sizes(self._model)

    def reset(self, seeds: Sequence[int], live: torch.Tensor) -> DeviceStep:
        self._new_batch(seeds)
        self._engine.select(live)
        with self._tensors.running_task():
            observation = self._start()
        self._engine.park_at_start()
        return DeviceStep(observation, torch.zeros_like(live, dtype=torch.float64), {}, {})

    def step(self, action: Tree, live: torch.Tensor, disturbance: Tree | None) -> DeviceStep:
        self._engine.select(live)
        # A policy's float64 would not go into every operation with float32 fields.
        action = map_leaves(self._tensors.constant, action)
        disturbance = None if disturbance is None else map_leaves(self._tensors.constant, disturbance)
        with self._tensors.running_task():
            clamped = self._advance(action, disturbance)
            # Copies, because a condition may be an array that a later method writes to.
            endings = {name: held.clone() for name, held in self._endings().items()}
            reward, margins = self._measure()
            observation = self._observe()
        if self._sim.step == self._max_steps:
            endings[TIME_LIMIT] = live
        problems = self._engine.problems()
        if margins:
            problems[NOT_FINITE] = ~torch.stack(margins).isfinite().all(dim=0)
        return DeviceStep(observation, reward, endings, problems, clamped)

    def end(self, rows: torch.Tensor) -> None:
        self._engine.end(rows)

    def states(self) -> list[bytes]:
        self._check_model()
        return self._engine.checked_states()

    def evidence(self, row: int, steps: int) -> Evidence:
        return self._evidence(row, steps)

    def _new_engine(self) -> WarpEngine:
        robot = self._task.robot is not None
        return WarpEngine(self._model, self._width, self._tensors, self._keyframe, robot, self._sizes)
