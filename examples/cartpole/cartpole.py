"""Catch a leaning pole and bring the cart back to the middle. A few starts are too hard for any policy."""

from pathlib import Path

import numpy as np

from pytest_policyeval import MujocoTask


class CartPole(MujocoTask):
    model = Path(__file__).with_name("cartpole.xml")
    substeps = 2
    time_limit = 5.0
    start_range = np.array([1.6, 0.4])  # cart position (m) and pole angle (rad), either way
    start_speed = 0.6

    def reset(self, sim):
        sim.qpos[:] = sim.rng.uniform(-self.start_range, self.start_range)
        sim.qvel[:] = sim.rng.uniform(-self.start_speed, self.start_speed, 2)

    def observe(self, sim):
        return sim.xp.concat([sim.qpos, sim.qvel], axis=1)

    def endings(self, sim):
        return {"pole fell": abs(sim.qpos[:, 1]) > 0.9, "off the track": abs(sim.qpos[:, 0]) > 2.4}

    def reward(self, sim):
        return sim.xp.cos(sim.qpos[:, 1]) - 0.1 * sim.qpos[:, 0] ** 2

    def signals(self, sim):
        return {"cart position": sim.joint("slide").qpos[:, 0], "pole angle": sim.joint("hinge").qpos[:, 0]}
