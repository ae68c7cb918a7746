"""What made the files beside this one. Like them, it never changes."""

import mujoco
import numpy as np

from pytest_policyeval import MujocoTask


class Block(MujocoTask):
    model = mujoco.MjSpec.from_string("""
        <mujoco>
          <option timestep="0.1"/>
          <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body></worldbody>
          <actuator><motor joint="rail" ctrlrange="-1 1"/></actuator>
        </mujoco>
    """)
    time_limit = 0.3

    def reset(self, sim):
        sim.qpos[:] = sim.rng.uniform(0, 1, 1)

    def observe(self, sim):
        return sim.qpos

    def margins(self, sim):
        return sim.qvel[:, 0], sim.qvel[:, 0] - 0.2


class Solves:
    """Succeeds in the episodes whose seed is below the number in its file."""

    def __init__(self, file):
        self.count = int(file.path.read_text())

    def reset(self, seeds):
        self.seeds = seeds

    def __call__(self, observation):
        return np.where(self.seeds < self.count, 1.0, -1.0)[:, None]

    def value(self, observation):
        return 6.5 - self.seeds
