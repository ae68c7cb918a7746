"""One model, with a body for each thing that is worked out by hand, as every kind of MuJoCo task."""

import os

import gymnasium
import mujoco
import numpy as np
import pytest

from pytest_policyeval import GymTask, MujocoTask, evaluate

GRAVITY = 10
SUBSTEPS = 10
STEPS = 30
SECONDS = 1.2
START_SPEED = 2

XML = f"""
<mujoco>
  <option timestep="0.004" gravity="0 0 -{GRAVITY}" cone="elliptic" integrator="implicitfast"/>
  <default>
    <geom size="0.05" mass="2" contype="0" conaffinity="0"/>
    <joint type="slide" axis="0 0 1"/>
    <default class="block"><geom type="box" size="0.4 0.4 0.02" friction="0.2"/></default>
  </default>
  <worldbody>
    <light pos="0 0 9"/>
    <camera name="top" pos="0 0 9"/>
    <geom name="floor" type="plane" size="9 9 1" friction="0.5" contype="1" euler="0 0 33"/>
    <body name="puck" pos="0 0 1"><joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/><geom/></body>
    <body name="block" pos="0 1 0.0199">
      <joint name="block" axis="1 0 0"/><joint/><geom class="block" conaffinity="1"/>
    </body>
    <body name="paired" pos="0 2 0.0199">
      <joint name="paired" axis="1 0 0"/><joint/><geom name="paired" class="block"/>
    </body>
    <body name="hanging" pos="1 0 2"><joint name="hanging" stiffness="1000" damping="110"/><geom/></body>
    <body name="balanced" pos="2 0 2" gravcomp="1"><joint name="balanced" stiffness="1000" damping="110"/><geom/></body>
    <body pos="3 0 2"><joint name="servo"/><geom/></body>
    <body pos="4 0 2"><joint name="motor" axis="1 0 0"/><geom/></body>
    <body pos="4 1 2"><joint name="limited" axis="1 0 0"/><geom/></body>
    <body pos="4 2 2"><joint name="joint limited" axis="1 0 0" actuatorfrcrange="-0.5 0.5"/><geom/></body>
    <body name="post" pos="5 0 1"><geom/></body>
  </worldbody>
  <contact><pair geom1="floor" geom2="paired" friction="0.8 0.8"/></contact>
  <actuator>
    <position joint="servo" kp="2000" kv="150"/>
    <motor joint="motor" gear="3"/>
    <motor joint="limited" forcerange="-0.25 0.25"/>
    <motor joint="joint limited"/>
  </actuator>
</mujoco>
"""
MODEL = mujoco.MjModel.from_xml_string(XML)
PUCK = MODEL.body("puck").id
HANGING = MODEL.body("hanging").id
SLIDERS = [MODEL.joint("block").id, MODEL.joint("paired").id]


def ones(observation):
    return np.ones((len(observation), MODEL.nu))


def nothing(model, data):
    """A task's own writes. They index from the end, so that they work with and without an axis of rows."""


def observed(model, data, xp=np):
    # The last part shows a payload at once.
    return xp.concat([data.qpos, data.qvel, data.qfrc_bias], axis=-1)


class Lab(MujocoTask):
    model = MODEL
    substeps = SUBSTEPS
    time_limit = SECONDS

    def __init__(self, at_reset=nothing, each_step=nothing):
        self.at_reset, self.each_step = at_reset, each_step

    def reset(self, sim):
        sim.qvel[:, SLIDERS] = START_SPEED
        self.at_reset(sim, sim)

    def act(self, sim, action):
        sim.ctrl[:] = action
        self.each_step(sim, sim)

    def observe(self, sim):
        return observed(sim, sim, sim.xp)


class LabEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3 * MODEL.nq,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (MODEL.nu,), np.float64)
    dt = SECONDS / STEPS

    def __init__(self, at_reset=nothing, each_step=nothing):
        self.at_reset, self.each_step = at_reset, each_step
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qvel[SLIDERS] = START_SPEED
        self.at_reset(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)
        return self._get_obs(), {}

    def step(self, action):
        self.data.ctrl = action
        self.each_step(self.model, self.data)
        self.simulate()
        return self._get_obs(), 0.0, False, False, {}

    def simulate(self):
        mujoco.mj_step(self.model, self.data, SUBSTEPS)

    def _get_obs(self):
        return observed(self.model, self.data)


def dm_control_lab(at_reset, each_step):
    # dm_control picks its backend as it is imported, and these tests render nothing with it.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", "disable"))
        physics_module = pytest.importorskip("dm_control.mujoco")
    from dm_control.rl import control
    from dm_control.suite import base

    class Task(base.Task):
        def initialize_episode(self, physics):
            physics.data.qvel[SLIDERS] = START_SPEED
            at_reset(physics.model, physics.data)

        def before_step(self, action, physics):
            super().before_step(action, physics)
            each_step(physics.model, physics.data)

        def get_observation(self, physics):
            return observed(physics.model, physics.data)

        def get_reward(self, physics):
            return 0.0

    return control.Environment(physics_module.Physics.from_xml_string(XML), Task(), n_sub_steps=SUBSTEPS)


KINDS = ["cpu", pytest.param("warp", marks=[pytest.mark.warp, pytest.mark.slow]), "gymnasium", "dm_control"]


def run(kind, conditions, at_reset=nothing, each_step=nothing, *, policy=ones, reuse=False, **options):
    """Return each episode's row and its final MjData."""
    if kind == "gymnasium":
        task = GymTask(lambda: LabEnv(at_reset, each_step), max_steps=STEPS, reuse=reuse)
    elif kind == "dm_control":
        task = GymTask(lambda: dm_control_lab(at_reset, each_step), max_steps=STEPS, reuse=reuse)
    else:
        task = Lab(at_reset, each_step)
        options |= {"engine": kind, "device": "cpu"}
    finals = {}

    def keep(episode):
        finals[episode.number] = episode.mj_data

    options = {"episodes": 4, "batch": 4, "spot_check": False, **options}
    result = evaluate(policy, task, rules=[keep], conditions=conditions, **options)
    return [(row, finals[row.number]) for row in result.episodes]
