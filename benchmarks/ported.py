"""Three of Gymnasium's MuJoCo tasks as MujocoTasks, on Gymnasium's own models. They also show how to port one."""

from pathlib import Path

import gymnasium
import mujoco

from pytest_policyeval import MujocoTask

ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


class InvertedPendulum(MujocoTask):
    model = ASSETS / "inverted_pendulum.xml"
    substeps = 2
    time_limit = 40.0

    def reset(self, sim):
        sim.qpos += sim.rng.uniform(-0.01, 0.01, 2)
        sim.qvel += sim.rng.uniform(-0.01, 0.01, 2)

    def observe(self, sim):
        return sim.xp.concat([sim.qpos, sim.qvel], axis=1)

    def endings(self, sim):
        return {"fell": abs(sim.qpos[:, 1]) > 0.2}

    def reward(self, sim):
        return abs(sim.qpos[:, 1]) <= 0.2


class Runner(MujocoTask):
    """Paid for its speed along x, less a cost for its controls."""

    substeps = 5
    time_limit = 50.0
    control_cost = 0.1

    def reset(self, sim):
        sim.qpos += sim.rng.uniform(-0.1, 0.1, sim.qpos.shape[1])
        sim.qvel += sim.rng.normal(0, 0.1, sim.qvel.shape[1])
        self.x = sim.xp.asarray(sim.qpos[:, 0], copy=True)

    def reward(self, sim):
        before, self.x = self.x, sim.xp.asarray(sim.qpos[:, 0], copy=True)
        return (self.x - before) / sim.dt - self.control_cost * sim.xp.vecdot(sim.ctrl, sim.ctrl)


class HalfCheetah(Runner):
    model = ASSETS / "half_cheetah.xml"

    def observe(self, sim):
        return sim.xp.concat([sim.qpos[:, 1:], sim.qvel], axis=1)


def _ant():
    spec = mujoco.MjSpec.from_file(str(ASSETS / "ant.xml"))
    # With an accelerometer in the model, MuJoCo computes cfrc_ext on its physics threads.
    site = spec.body("torso").add_site(name="imu", rgba=[0, 0, 0, 0])
    spec.add_sensor(type=mujoco.mjtSensor.mjSENS_ACCELEROMETER, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=site.name)
    return spec


class Ant(Runner):
    """Moves as Ant-v5 does. Its contact forces and speed are current, where Gymnasium's lag a substep."""

    model = _ant()
    control_cost = 0.5

    def forces(self, sim):
        return sim.xp.reshape(sim.xp.clip(sim.cfrc_ext[:, 1:], -1, 1), (sim.batch, -1))

    def unhealthy(self, sim):
        return (sim.qpos[:, 2] < 0.2) | (sim.qpos[:, 2] > 1)

    def observe(self, sim):
        return sim.xp.concat([sim.qpos[:, 2:], sim.qvel, self.forces(sim)], axis=1)

    def endings(self, sim):
        return {"unhealthy": self.unhealthy(sim)}

    def reward(self, sim):
        forces = self.forces(sim)
        return super().reward(sim) + ~self.unhealthy(sim) - 5e-4 * sim.xp.vecdot(forces, forces)
