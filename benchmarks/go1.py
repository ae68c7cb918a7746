"""The envelopes of MuJoCo Playground's joystick policy for the Unitree Go1, one condition at a time.

It takes a folder that holds the policy as go1_policy.onnx, and its flat scene as go1.xml.
"""

import argparse
import warnings
from pathlib import Path

from pytest_policyeval import MujocoTask, evaluate, vary

# Forward and sideways in m/s, and turning in rad/s.
COMMAND = (1.0, 0.0, 0.0)
LEAST_METRES = 4.0
RATE = 0.9

CONDITIONS = {
    "push": vary.Push("trunk", 0, 60),
    "friction": vary.Friction(0.5, 1.2),
    "payload": vary.Payload("trunk", 0, 3),
    "strength": vary.MotorStrength(0.8, 1.2),
    "latency": vary.ActionDelay(0, 1),
    "noise": vary.ObservationNoise(0, 0.05),
}
# Ranges in which it falls in under 1 of 1,000 episodes. Change them only on the evidence of uniform draws.
RARE_FALLS = {
    "push": vary.Push("trunk", 0, 120),
    "friction": vary.Friction(0.8, 1.4),
    "payload": vary.Payload("trunk", 0, 3),
    "strength": vary.MotorStrength(0.8, 1.0),
    "latency": vary.ActionDelay(0, 1),
    "noise": vary.ObservationNoise(0, 0.04),
}
# Each runs away from the nominal value.
SWEEPS = {
    "push": [range(40, 401, 40)],
    "friction": [[0.5, 0.3, 0.2, 0.1, 0.05, 0.02], [2, 4]],
    "payload": [range(4, 41, 4)],
    "strength": [[0.8, 0.6, 0.5, 0.4, 0.3, 0.2], [1.5, 2, 3]],
    "latency": [range(1, 8)],
    "noise": [[0.1, 0.2, 0.3, 0.4, 0.5]],
}


class Go1(MujocoTask):
    keyframe = "home"
    substeps = 5
    time_limit = 6.0

    def __init__(self, folder):
        self.model = Path(folder) / "go1.xml"

    def reset(self, sim):
        self.home = sim.xp.asarray(sim.qpos[:, 7:], copy=True)
        self.command = sim.xp.broadcast_to(sim.asarray(COMMAND), (sim.batch, 3))
        sim.qpos[:, 7:] += sim.rng.uniform(-0.1, 0.1, 12)

    def act(self, sim, action):
        sim.ctrl[:] = self.home + 0.5 * action

    def observe(self, sim):
        sensors = [sim.sensor("local_linvel").data, sim.sensor("gyro").data, -sim.site("imu").xmat[:, 6:]]
        joints = [sim.qpos[:, 7:] - self.home, sim.qvel[:, 6:]]
        return sim.xp.concat([*sensors, *joints, sim.last_action, self.command], axis=1)

    def endings(self, sim):
        return {"fell": sim.site("imu").xmat[:, 8] < 0.5}

    def signals(self, sim):
        return {"metres": sim.xp.hypot(sim.qpos[:, 0], sim.qpos[:, 1])}


def walks(episode):
    episode.check("stayed up", episode.survived)
    episode.check("kept going", episode.final["metres"] >= LEAST_METRES)


def main(folder, episodes):
    def success_rate(name, value):
        options = {"conditions": {name: CONDITIONS[name]}, "set": {name: value}, "spot_check": False}
        rows = evaluate(folder / "go1_policy.onnx", Go1(folder), rules=[walks], episodes=episodes, **options).episodes
        return sum(row.success for row in rows) / episodes

    print(f"| condition | holds {RATE:.0%} | the first value that fails |\n|---|---|---|")
    for name, condition in CONDITIONS.items():
        held, failed = [], []
        for values in [[condition.nominal], *SWEEPS[name]]:
            for value in values:
                rate = success_rate(name, value)
                if rate < RATE:
                    failed.append(f"{rate:.0%} at {condition.text(value)}")
                    break
                held.append(value)
        envelope = f"{min(held):g} to {condition.text(max(held))}"
        print(f"| {name} | {envelope} | {', '.join(failed)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=32)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    main(arguments.folder, arguments.episodes)
