"""What made the files beside this one. Like them, it never changes."""

import mujoco
import numpy as np

from pytest_policyeval import MujocoTask, vary

CONDITIONS = {
    "load": vary.Real(0, 10, unit="kg"),
    "ground": vary.Choice(["dry", "wet"]),
    "gears": vary.Integer(1, 3, nominal=1),
    "delay": vary.ActionDelay(0, 1),
    "motor": vary.MotorStrength(0.5, 1),
}


class Crate(MujocoTask):
    model = mujoco.MjSpec.from_string("""
        <mujoco>
          <option timestep="0.125"/>
          <worldbody><body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body></worldbody>
          <actuator><motor joint="rail" ctrlrange="-1 1"/></actuator>
        </mujoco>
    """)
    time_limit = 0.375

    def reset(self, sim):
        sim.qpos[:] = sim.rng.uniform(0, 1, 1)

    def observe(self, sim):
        given = sim.conditions
        return np.column_stack([given["load"], given["ground"] == "wet", given["gears"], sim.qpos[:, 0], sim.qvel])

    def signals(self, sim):
        return {"speed": sim.qvel[:, 0]}


class Carries:
    """Moves forward while the load is below the number in its file."""

    def __init__(self, file):
        self.most = int(file.path.read_text())

    def __call__(self, observation):
        return np.where(np.asarray(observation[:, :1]) < self.most, 1.0, -1.0) / (
            1 + abs(np.asarray(observation[:, 4:]))
        )


def moves(episode):
    episode.check("forward", episode.final["speed"] > 0)
    episode.metric("speed", episode.final["speed"], bounds=(-1, 1))
