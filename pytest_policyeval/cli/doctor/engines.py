"""Runs one small task on both engines, and compares their episodes and their speeds."""

import time
import warnings
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.run.api.evaluate import evaluate
from pytest_policyeval.tasks.mujoco.sim import Sim
from pytest_policyeval.tasks.mujoco.task import MujocoTask

#: The most by which a position may differ, in metres or radians. Warp computes in float32.
TOLERANCE = 1e-3
_MOST_COMPARED = 64
_MOST_ON_CPU = 256
_MODEL = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom type="plane" size="3 3 1"/>
    <body pos="0 0 1">
      <joint axis="0 1 0" name="shoulder" damping="0.5"/>
      <geom type="capsule" fromto="0 0 0 0.4 0 0" size="0.04" mass="1" contype="0" conaffinity="0"/>
    </body>
    <body pos="1 0 0.0999"><freejoint/><geom size="0.1" mass="2"/></body>
  </worldbody>
  <actuator><motor joint="shoulder" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class EngineComparison(NamedTuple):
    episodes: int
    # The largest difference of a position at any step. It is infinite if an episode broke.
    largest_gap: float
    # Control steps a second, with set-up.
    cpu_speed: float
    warp_speed: float


class _ArmAndBall(MujocoTask):
    """The policy swings an arm, and a ball slides on the floor until it rolls."""

    model = mujoco.MjSpec.from_string(_MODEL)
    substeps = 2
    time_limit = 2.0

    def reset(self, sim: Sim) -> None:
        sim.qpos[:, 0] = sim.rng.uniform(-1, 1)
        sim.qvel[:, 1] = sim.rng.uniform(0.05, 0.1)

    def observe(self, sim: Sim) -> Any:
        return sim.xp.concat([sim.qpos[:, :1], sim.qvel[:, :1]], axis=1)

    def signals(self, sim: Sim) -> dict[str, Any]:
        return {"positions": sim.qpos[:, :4]}


class _Run(NamedTuple):
    positions: list[Array]
    speed: float


def compare_engines(device: str, batch: int) -> EngineComparison:
    """Run the task on the CPU engine, and on Warp in one batch of this width."""
    on_cpu = _run("cpu", "cpu", min(batch, _MOST_ON_CPU))
    # The first run compiles kernels.
    _run("warp", device, batch)
    on_warp = _run("warp", device, batch)
    compared = min(batch, _MOST_COMPARED)
    gap = np.inf
    if [each.shape for each in on_cpu.positions] == [each.shape for each in on_warp.positions]:
        gap = float(np.abs(np.subtract(on_cpu.positions, on_warp.positions)).max())
    return EngineComparison(compared, gap, on_cpu.speed, on_warp.speed)


def _run(engine: str, device: str, batch: int) -> _Run:
    policy = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
    policy.weight[:] = torch.tensor([-1.0, -0.1])
    positions = []

    def keep(episode: Episode) -> None:
        if episode.number < _MOST_COMPARED:
            positions.append(np.array(episode.trace["positions"]))

    started = time.perf_counter()
    # The notice that a GPU need not repeat itself would interrupt the table.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        evaluation = evaluate(
            policy, _ArmAndBall(), rules=keep, episodes=batch, batch=batch, engine=engine, device=device
        )
    steps = sum(row.steps for row in evaluation.episodes)
    return _Run(positions, steps / (time.perf_counter() - started))
