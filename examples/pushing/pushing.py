"""Push a block across a table to a goal, past a glass that must stay where it is."""

from pathlib import Path

import numpy as np
from numpy.linalg import norm

from pytest_policyeval import MujocoTask, placements


class Pushing(MujocoTask):
    """An action is the paddle's velocity over the table, in m/s."""

    model = Path(__file__).with_name("pushing.xml")
    substeps = 8  # 25 actions a second
    time_limit = 5.0
    action_bounds = (-0.2, 0.2)
    splits = ("nominal", "interpolation", "extrapolation")
    labels = {"category": "pushing"}  # noqa: RUF012
    tracked = "paddle"  # for path length, smoothness and jerk
    robot = "paddle"  # for contact force
    tolerance = 0.015  # m from the block's centre to the goal's
    keep_out = 0.05  # m from the paddle's centre to the glass's

    def reset(self, sim):
        block, glass = sim.joint("block").qpos[:, :2], sim.joint("glass").qpos[:, :2]
        apart = np.array((glass[0] - block[0]).tolist())
        # The block's corner and the glass's rim can touch at 4.8 cm.
        offsets = placements(sim.seeds, sim.split, objects=2, collides=lambda by: norm(apart + by[1] - by[0]) < 0.05)
        block += sim.asarray(offsets[:, 0])
        glass += sim.asarray(offsets[:, 1])
        self.starts = {"block": sim.xp.asarray(block, copy=True), "glass": sim.xp.asarray(glass, copy=True)}
        # Nominal has only five places for each object, so episodes would repeat if the paddle's start were fixed.
        sim.qpos[:, :2] = sim.rng.uniform([-0.18, -0.08], [-0.14, 0.08])

    def observe(self, sim):
        return {
            "to block": between(sim, "paddle", "block"),
            "to glass": between(sim, "paddle", "glass"),
            "block to goal": between(sim, "block", "goal"),
        }

    def act(self, sim, action):
        """Near the glass, a guard takes away the part of each motion that would bring the paddle closer."""
        gap = distance(sim, "paddle", "glass")
        towards = between(sim, "paddle", "glass") / gap[:, None]
        closing = sim.xp.sum(action * towards, axis=1)
        self.guarded = (gap < self.keep_out) & (closing > 0)
        sim.ctrl[:] = action - (self.guarded * closing)[:, None] * towards

    def vetoed(self, sim):
        return self.guarded

    def stages(self, sim):
        return {
            "reached the block": distance(sim, "paddle", "block") < 0.04,
            "moved it 5 cm": self.shift(sim, "block") > 0.05,
            "delivered it": distance(sim, "block", "goal") < self.tolerance,
        }

    def safety_events(self, sim):
        return {"bumped the glass": self.shift(sim, "glass") > 0.002}

    def endings(self, sim):
        return {"delivered": distance(sim, "block", "goal") < self.tolerance}

    def reward(self, sim):
        return -distance(sim, "block", "goal")

    def signals(self, sim):
        return {"block to goal": distance(sim, "block", "goal"), "glass shift": self.shift(sim, "glass")}

    def shift(self, sim, body):
        return sim.xp.linalg.vector_norm(xy(sim, body) - self.starts[body], axis=1)


def xy(sim, body):
    return sim.body(body).xpos[:, :2]


def between(sim, start, end):
    return xy(sim, end) - xy(sim, start)


def distance(sim, start, end):
    return sim.xp.linalg.vector_norm(between(sim, start, end), axis=1)


def push_straight(observation):
    """Get behind the block and push it straight at the goal.

    That is enough near the nominal placements. Further out, the glass can be in the way, and a block that is pushed
    at an angle slips along the blade.
    """
    to_goal = observation["block to goal"]
    forward = to_goal / norm(to_goal, axis=1, keepdims=True)
    sideways = observation["to block"] * [0, 1]
    lined_up = np.exp(-abs(sideways[:, 1:]) / 0.02)
    return np.clip(0.14 * lined_up * forward + 5 * sideways, -0.2, 0.2)
