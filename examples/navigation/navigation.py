"""Drive a two-wheeled rover around three pillars to a goal."""

from pathlib import Path

import numpy as np
from shortest_path import shortest_path

from pytest_policyeval import MujocoTask

PILLARS = ("pillar 1", "pillar 2", "pillar 3")
TOUCHING = 0.35  # m between the centres of the rover and a pillar


class Navigation(MujocoTask):
    """An action is the speed of the left and the right wheel, in rad/s."""

    model = Path(__file__).with_name("navigation.xml")
    substeps = 5  # 20 actions a second
    time_limit = 10.0
    labels = {"category": "navigation"}  # noqa: RUF012
    tracked = "rover"  # its x axis is the heading
    goal_radius = 0.15  # m

    def reset(self, sim):
        rover = sim.joint("rover").qpos
        rover[:, 1] = sim.rng.uniform(-0.6, 0.6)
        heading = sim.rng.uniform(-1, 1)
        rover[:, 3], rover[:, 6] = sim.xp.cos(heading / 2), sim.xp.sin(heading / 2)
        # The goal and the pillars move only sideways, which keeps them as far apart in x as shortest_path needs.
        sim.mocap_pos[:, :, 1] = sim.rng.uniform(-0.6, 0.6, 4)

    def route(self, sim):
        goal = xy(sim, "goal")
        pillars = sim.xp.stack([xy(sim, name) for name in PILLARS], axis=1)
        rows = zip(*(values.tolist() for values in (xy(sim, "rover"), yaw(sim), goal, pillars)), strict=True)
        length, turning = np.transpose([shortest_path(*row, TOUCHING) for row in rows])
        # An episode ends at the goal's edge, so the path does too.
        return {"goal": goal, "radius": self.goal_radius, "length": length - self.goal_radius, "turning": turning}

    def observe(self, sim):
        """The range (m) and bearing (rad) of the goal, then of each pillar."""
        away = sim.xp.stack([xy(sim, name) - xy(sim, "rover") for name in ("goal", *PILLARS)], axis=1)
        bearing = sim.xp.atan2(away[..., 1], away[..., 0]) - yaw(sim)[:, None]
        return {"range": sim.xp.linalg.vector_norm(away, axis=2), "bearing": wrap(bearing)}

    def colliding(self, sim):
        return sim.sensor("bumper").data[:, 0] > 0

    def endings(self, sim):
        return {"arrived": self.remaining(sim) < self.goal_radius}

    def reward(self, sim):
        return -self.remaining(sim) * sim.dt

    def signals(self, sim):
        return {"distance to goal": self.remaining(sim), "bumper": self.colliding(sim)}

    def remaining(self, sim):
        return sim.xp.linalg.vector_norm(xy(sim, "goal") - xy(sim, "rover"), axis=1)


def xy(sim, body):
    return sim.body(body).xpos[:, :2]


def yaw(sim):
    rotation = sim.body("rover").xmat
    return sim.xp.atan2(rotation[:, 3], rotation[:, 0])


def wrap(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def skirt_pillars(observation):
    """Head for the goal, or for the edge of the nearest pillar in the way. It does not plan for the one after."""
    ranges, bearings = observation["range"], observation["bearing"]
    aim = bearings[:, 0]
    rows = np.arange(len(aim))
    # The nearest pillar comes last, so it has the last word.
    for pillar in 1 + np.argsort(-ranges[:, 1:], axis=1).T:
        distance, bearing = ranges[rows, pillar], bearings[rows, pillar]
        half_width = np.arcsin(np.minimum(1, (TOUCHING + 0.08) / distance))
        off_centre = wrap(aim - bearing)
        in_the_way = (abs(off_centre) < half_width) & (distance < ranges[:, 0])
        aim = np.where(in_the_way, wrap(bearing + np.copysign(half_width, off_centre)), aim)
    forward, turn = 14 * np.maximum(0, np.cos(aim)) ** 2, np.clip(10 * aim, -6, 6)
    return np.stack([forward - turn, forward + turn], axis=1)
