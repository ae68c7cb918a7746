from pathlib import Path

from pytest_policyeval import MujocoTask


class Puck(MujocoTask):
    """A sliding puck must get round a pillar to a target, and stay on the table, in an adversary's wind."""

    model = Path(__file__).with_name("puck.xml")
    time_limit = 4.0
    # x, y and their speeds. Some starts are too fast to be saved.
    lowest_start, highest_start = (-1.5, -0.6, 0.0, -1.0), (-0.6, 0.6, 1.8, 1.0)
    wind_newtons = 0.7
    disturbance_size, disturbance_bounds = 2, (-1, 1)

    def reset(self, sim):
        start = sim.rng.uniform(self.lowest_start, self.highest_start)
        sim.qpos[:], sim.qvel[:] = start[:, :2], start[:, 2:]

    def observe(self, sim):
        return sim.xp.concat([sim.qpos, sim.qvel], axis=1)

    def disturb(self, sim, action):
        sim.qfrc_applied[:] = self.wind_newtons * action

    def margins(self, sim):
        xp, x, y = sim.xp, sim.qpos[:, 0], sim.qpos[:, 1]
        to_the_edge = xp.minimum(2.2 - xp.abs(x), 1.0 - xp.abs(y))
        return xp.minimum(xp.hypot(x, y) - 0.35, to_the_edge), 0.25 - xp.hypot(x - 1.3, y)

    def endings(self, sim):
        return {"crashed": self.margins(sim)[0] < 0}
