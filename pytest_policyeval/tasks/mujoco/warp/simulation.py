"""Simulates a MujocoTask on MuJoCo Warp, with arrays that stay on their device."""

from dataclasses import replace

import torch

from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.schema.episode_result import TIME_LIMIT
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.margins import NOT_FINITE
from pytest_policyeval.tasks.mujoco.model import compile_model
from pytest_policyeval.tasks.mujoco.simulation import MujocoSimulation, max_steps, substeps_of
from pytest_policyeval.tasks.mujoco.task import MujocoTask
from pytest_policyeval.tasks.mujoco_common.health import no_log_file
from pytest_policyeval.tasks.protocol import BatchRows, DeviceStep, Evidence, SimulationOptions

from .arrays import DeviceArrays
from .driver import unused_gpu_notice
from .engine import WarpEngine
from .memory import Footprint
from .runtime import open_device, start_warp
from .worlds import Worlds


class WarpSimulation(MujocoSimulation[WarpEngine]):
    """A `DeviceSimulation` of a MujocoTask."""

    def __init__(self, task: MujocoTask, options: SimulationOptions) -> None:
        device = open_device(options.device)
        self._tensors = DeviceArrays(device)
        # The name leaves out the GPU's index, because workers on different GPUs must agree on it.
        super().__init__(task, options, self._tensors, f"mujoco_warp ({device.type})")
        self.device = str(device)
        # This refuses a model that Warp does not support, before any checkpoint is loaded.
        self._footprint = Footprint(self._model, options.warp_deterministic)
        self.setup = replace(self.setup, warp_deterministic=self._footprint.deterministic)
        self._device_notice = unused_gpu_notice() if options.device is None else None
        # The first batch builds them. The spot check opens simulations that never run one.
        self._worlds: Worlds | None = None

    def reset(self, rows: BatchRows, live: torch.Tensor) -> DeviceStep:
        with self._footprint.explaining_lack(self._width):
            self._new_batch(rows)
            self._engine.select(live)
            with self._tensors.running_task():
                observation = self._start()
        self._engine.rows.park_at_present_pose()
        return DeviceStep(observation, torch.zeros_like(live, dtype=torch.float64), {}, {})

    def step(self, action: Tree, live: torch.Tensor, disturbance: Tree | None) -> DeviceStep:
        self._engine.select(live)
        # Some operations refuse to combine a policy's float64 with float32 fields.
        action = map_leaves(self._tensors.constant, action)
        if disturbance is not None:
            disturbance = map_leaves(self._tensors.constant, disturbance)
        with self._footprint.explaining_lack(self._width), self._tensors.running_task():
            clamped = self._advance(action, disturbance)
            # An ending may be an array that a later method writes to, so each one is copied.
            endings = {name: held.clone() for name, held in self._endings().items()}
            reward, margins = self._measure()
            observation = self._observe()
        if self._sim.step == self._max_steps:
            endings[TIME_LIMIT] = live
        problems = self._engine.rows.problems()
        if margins:
            # Only a finite number less itself is 0.
            stacked = torch.stack(margins)
            problems[NOT_FINITE] = (stacked - stacked).any(dim=0)
        return DeviceStep(observation, reward, endings, problems, clamped)

    def end(self, rows: torch.Tensor) -> None:
        self._engine.end(rows)

    def states(self) -> list[bytes]:
        self._check_model()
        return self._engine.checked_states()

    def evidence(self, row: int, steps: int) -> Evidence:
        return self._evidence(row, steps)

    def notices(self) -> list[Notice]:
        if self._device_notice is None:
            return super().notices()
        return [self._device_notice, *super().notices()]

    def close(self) -> None:
        super().close()
        self._worlds = None

    def _new_engine(self) -> WarpEngine:
        if self._worlds is None:
            footprint, device = self._footprint, self._tensors.device
            self._worlds = Worlds(
                self._model, self._width, device, footprint.sizes, deterministic=footprint.deterministic
            )
        return WarpEngine(self._model, self._worlds, self._tensors, self._keyframe, self._added_sensors)


def widest_batch(task: MujocoTask, device_bytes: int, deterministic: str) -> int:
    """Return the most rows of the task that should fit a GPU with this much memory."""
    start_warp()
    with no_log_file():
        model = compile_model(task)
        steps = max_steps(task, float(model.opt.timestep) * substeps_of(task))
        return Footprint(model, deterministic).widest_batch(device_bytes, steps)
