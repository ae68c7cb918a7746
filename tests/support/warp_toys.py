"""What the tests of the warp engine share. Each new kind of model costs many seconds of compiling, so there are few."""

import runpy
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

from pytest_policyeval import MujocoTask, evaluate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Optimising the kernels takes longer than it would save these tests.
QUICK_COMPILING = {"optimization_level": 0, "cpu_compiler_flags": ""}

# An arm that touches nothing, and a ball of 2 kg that rests on the floor.
YARD = """
<mujoco>
  <option timestep="0.005"/>{extra}
  <worldbody>
    <camera name="above" pos="1 0 3"/>
    <geom name="floor" type="plane" size="3 3 1"/>
    <body name="goal" mocap="true" pos="2 0 0"/>
    <body name="arm" pos="0 0 1">
      <joint name="shoulder" axis="0 1 0" damping="0.5"/>
      <geom name="arm" type="capsule" fromto="0 0 0 0.4 0 0" size="0.04" mass="1" contype="0" conaffinity="0"/>
      <site name="tip" pos="0.4 0 0" euler="10 20 30"/>
    </body>
    <body name="ball" pos="1 0 0.0999"><freejoint name="ball"/><geom name="ball" size="0.1" mass="2"/></body>
  </worldbody>
  <actuator><motor joint="shoulder" ctrlrange="-0.8 0.8"/></actuator>
  <sensor><framepos name="tip" objtype="site" objname="tip"/></sensor>
  <keyframe><key name="raised" qpos="-1 1 0 0.0999 1 0 0 0" time="1000"/></keyframe>
</mujoco>
"""

# Whatever may be zero is, because Warp leaves out the code for some of what a model does not use.
LINKAGE = """
<mujoco>
  <option timestep="0.005"/>
  <default>
    <default class="link"><geom type="capsule" size="0.04" mass="1" contype="0" conaffinity="0"/></default>
  </default>
  <worldbody>
    <geom type="plane" size="3 3 1"/>
    <body pos="0 0 1" childclass="link">
      <joint name="upper" axis="0 1 0" range="-60 8"/><geom fromto="0 0 0 0.4 0 0"/>
      <body pos="0.4 0 0"><joint name="lower" axis="0 1 0"/><geom fromto="0 0 0 0.4 0 0"/></body>
    </body>
    <body pos="1 0 0.12"><freejoint/><geom size="0.1" mass="2"/></body>
  </worldbody>
  <tendon><fixed><joint joint="upper" coef="1"/><joint joint="lower" coef="2"/></fixed></tendon>
  <actuator><motor joint="upper" ctrlrange="-0.8 0.45"/><position joint="lower" kp="2"/></actuator>
</mujoco>
"""


def yard(extra=""):
    return mujoco.MjSpec.from_string(YARD.format(extra=extra))


class Yard(MujocoTask):
    model = yard()
    substeps = 2
    time_limit = 0.1

    def reset(self, sim):
        sim.joint("shoulder").qpos = sim.rng.uniform(-1, 1)

    def observe(self, sim):
        return sim.xp.concat([sim.qpos[:, :1], sim.qvel[:, :1]], axis=1)

    def signals(self, sim):
        return {"qpos": sim.qpos, "qvel": sim.qvel}


class Measured(Yard):
    """The ball is dropped, and every instrument is on."""

    time_limit = 0.4
    tracked, robot = "ball", "ball"

    def reset(self, sim):
        super().reset(sim)
        sim.qpos[:, 3] = sim.rng.uniform(0.15, 0.3)
        sim.qvel[:, 1] = 2
        sim.body("ball").mass = sim.rng.uniform(1, 3)

    def act(self, sim, action):
        sim.ctrl[:] = action
        sim.geom("floor").friction[:, 0] = 1 + sim.rng.uniform(0, 0.1)

    def height(self, sim):
        return sim.body("ball").xpos[:, 2]

    def endings(self, sim):
        return {"swung": sim.qpos[:, 0] > 1.3}

    def margins(self, sim):
        return 1.2 - sim.qpos[:, 0], 0.11 - self.height(sim)

    def stages(self, sim):
        return {"landed": sim.ncon > 0, "sank": self.height(sim) < 0}

    def safety_events(self, sim):
        return {"fast": sim.qvel[:, 3] < -1.5}

    def colliding(self, sim):
        return sim.xp.linalg.vector_norm(sim.body("ball").cfrc_ext, axis=1) > 0

    def route(self, sim):
        return {"goal": sim.body("goal").xpos[:, :2], "radius": 0.5, "length": 0.5, "turning": 0}


class Busy(Measured):
    def disturb(self, sim, action):
        sim.qfrc_applied[:, :1] = action

    def reward(self, sim):
        xp, x = sim.xp, sim.qpos[:, 0]
        return xp.maximum(x, 0) + xp.clip(x, -abs(x), max=0.5) * xp.asarray([2.0]) + xp.hypot(1, x) * sim.asarray(3)


def cartpole():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/cartpole/cartpole.py"))["CartPole"]


def variant(base=Yard, **members):
    return type("Variant", (base,), members)()


def push(observation):
    return np.full((len(observation), 1), 0.5)


def linear(*weights):
    policy = torch.nn.Linear(len(weights), 1, bias=False).requires_grad_(False)
    policy.weight[:] = torch.tensor(weights)
    return policy


def read(task, what, policy=push, *, episodes=3, batch=4, **options):
    """What a rule reads of each episode."""
    found = []
    evaluate(policy, task, rules=[lambda e: found.append(what(e))], episodes=episodes, batch=batch, **options)
    assert len(found) == episodes
    return found


def traces(task, policy=push, **options):
    return read(task, lambda episode: dict(episode.trace), policy, **options)
