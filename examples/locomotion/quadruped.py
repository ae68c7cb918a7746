"""A 10 kg robot with four legs trots straight ahead for four seconds."""

import math
from pathlib import Path

from pytest_policyeval import MujocoTask

STRIDES_PER_SECOND = 2.5


class Walk(MujocoTask):
    """An action is the target angle of each joint's servo, in radians: roll, hip and knee for each leg."""

    model = Path(__file__).with_name("quadruped.xml")
    substeps = 2  # 50 actions a second
    time_limit = 4.0
    robot = "trunk"
    speed = 0.6  # m/s along x
    start_angle = 0.1  # rad either way, at each joint

    def reset(self, sim):
        sim.qpos[:, 7:] = sim.rng.uniform(-self.start_angle, self.start_angle, 12)

    def observe(self, sim):
        """Return a gait clock, the trunk's attitude and velocity, and the joints' angles and speeds: 38 numbers."""
        xp = sim.xp
        phase = 2 * math.pi * STRIDES_PER_SECOND * sim.time
        clock = xp.stack([xp.sin(phase), xp.cos(phase)], axis=1)
        to_trunk = trunk_axes(sim)
        ahead, up = to_trunk[:, :, 0], to_trunk[:, :, 2]
        velocity = xp.sum(to_trunk * sim.qvel[:, None, :3], axis=2)
        spin, angles, speeds = sim.qvel[:, 3:6], sim.qpos[:, 7:], sim.qvel[:, 6:]
        # The factors bring the numbers to similar sizes.
        return xp.concat([clock, 2 * ahead, 3 * up, velocity, spin / 3, 2 * angles, speeds / 10], axis=1)

    def endings(self, sim):
        return {"fell": (sim.qpos[:, 2] < 0.15) | (upright(sim) < 0.5)}

    def reward(self, sim):
        speed_error = (sim.qvel[:, 0] - self.speed) ** 2 + sim.qvel[:, 1] ** 2
        rotation = sim.xp.sum(sim.qpos[:, 4:7] ** 2, axis=1)
        height_error = (sim.qpos[:, 2] - 0.32) ** 2
        return sim.xp.exp(-5 * speed_error) + sim.xp.exp(-40 * rotation - 200 * height_error)

    def signals(self, sim):
        return {"distance": sim.qpos[:, 0], "height": sim.qpos[:, 2], "upright": upright(sim)}


def upright(sim):
    """Return the cosine of the trunk's tilt: 1 when it is level, and 0 on its side."""
    return 1 - 2 * (sim.qpos[:, 4] ** 2 + sim.qpos[:, 5] ** 2)


def trunk_axes(sim):
    """Return the trunk's three axes as the rows of a matrix, from its quaternion."""
    w, x, y, z = (sim.qpos[:, column] for column in range(3, 7))
    forward = [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
    left = [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)]
    up = [2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)]
    return sim.xp.reshape(sim.xp.stack([*forward, *left, *up], axis=1), (-1, 3, 3))
