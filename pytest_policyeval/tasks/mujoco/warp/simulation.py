"""Simulates a MujocoTask on MuJoCo Warp, with arrays that stay on their device."""

import torch

from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.schema.episode_result import TIME_LIMIT
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco.simulation import MujocoSimulation
from pytest_policyeval.tasks.mujoco.task import MujocoTask
from pytest_policyeval.tasks.protocol import BatchRows, DeviceStep, Evidence, SimulationOptions

from .arrays import DeviceArrays
from .engine import WarpEngine
from .runtime import building_on, open_device
from .unsupported import buffer_sizes, put_model


class WarpSimulation(MujocoSimulation[WarpEngine]):
    """A `DeviceSimulation` of a MujocoTask."""

    def __init__(self, task: MujocoTask, options: SimulationOptions) -> None:
        device = open_device(options.device)
        self._tensors = DeviceArrays(device)
        # The name leaves out the GPU's index, because workers on different GPUs must agree on it.
        super().__init__(task, options, self._tensors, f"mujoco_warp ({device.type})")
        self.device = str(device)
        with building_on(device):
            # This refuses a model that Warp does not support, before any checkpoint is loaded.
            put_model(self._model)
            self._sizes = buffer_sizes(self._model)

    def reset(self, rows: BatchRows, live: torch.Tensor) -> DeviceStep:
        self._new_batch(rows)
        self._engine.select(live)
        with self._tensors.running_task():
            observation = self._start()
        self._engine.park_at_start()
        return DeviceStep(observation, torch.zeros_like(live, dtype=torch.float64), {}, {})

    def step(self, action: Tree, live: torch.Tensor, disturbance: Tree | None) -> DeviceStep:
        self._engine.select(live)
        # Some operations refuse to combine a policy's float64 with float32 fields.
        action = map_leaves(self._tensors.constant, action)
        if disturbance is not None:
            disturbance = map_leaves(self._tensors.constant, disturbance)
        with self._tensors.running_task():
            clamped = self._advance(action, disturbance)
            # An ending may be an array that a later method writes to, so each one is copied.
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
        return WarpEngine(self._model, self._width, self._tensors, self._keyframe, self._added_sensors, self._sizes)
