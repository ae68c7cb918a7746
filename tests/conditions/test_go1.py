"""A real policy for the Unitree Go1 under each condition, against a plain MuJoCo loop that applies it by hand."""

import runpy

import mujoco
import numpy as np
import onnxruntime
import pytest
from harness import ROOT, slow

from pytest_policyeval import evaluate, vary
from pytest_policyeval.arrays.random_streams import Stream

GO1 = runpy.run_path(str(ROOT / "benchmarks" / "go1.py"))
STEPS = 300


def plain_loop(folder, start, noise_generator, push=0, friction=1, payload=0, strength=1, latency=0, noise=0):
    """Return the steps that the robot stayed up for, and how far it got."""
    session = onnxruntime.InferenceSession(folder / "go1_policy.onnx")
    model = mujoco.MjModel.from_xml_path(str(folder / "go1.xml"))
    data = mujoco.MjData(model)
    model.geom_friction[:, 0] *= friction
    model.body("trunk").mass += payload
    for field in (model.actuator_gainprm, model.actuator_biasprm, model.actuator_forcerange):
        field *= strength
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    home = data.qpos[7:].copy()
    data.qpos = start
    mujoco.mj_forward(model, data)
    actions = [np.zeros(12)]
    while len(actions) <= STEPS and data.site("imu").xmat[8] >= 0.5:
        sensors = [data.sensor("local_linvel").data, data.sensor("gyro").data, -data.site("imu").xmat[6:]]
        observation = np.concatenate([*sensors, data.qpos[7:] - home, data.qvel[6:], actions[-1], (1, 0, 0)])
        observation += noise * noise_generator.standard_normal(48)
        # From 2 s to 2.2 s.
        data.body("trunk").xfrc_applied[1] = push * (100 < len(actions) <= 110)
        actions.append(session.run(None, {"obs": observation[None].astype(np.float32)})[0][0])
        data.ctrl = home + 0.5 * actions[max(1, len(actions) - 1 - latency)]
        mujoco.mj_step(model, data, 5)
        mujoco.mj_forward(model, data)
    return len(actions) - 1, np.hypot(*data.qpos[:2])


class Remembers(GO1["Go1"]):
    def reset(self, sim):
        super().reset(sim)
        self.start = sim.qpos.copy()

    def signals(self, sim):
        return {"start": self.start, **super().signals(sim)}


# Each range has values that the policy takes, and values that it does not.
@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("push", vary.Push("trunk", 0, 500, between=(2, 2), direction=(0, 1, 0))),
        slow("friction", vary.Friction(0.001, 0.2)),
        slow("payload", vary.Payload("trunk", 0, 60)),
        ("strength", vary.MotorStrength(0.1, 1)),
        slow("latency", vary.ActionDelay(0, 3)),
        slow("noise", vary.ObservationNoise(0, 0.8)),
    ],
)
def test_it_goes_as_in_a_plain_loop(reference_data, name, condition):
    folder = reference_data / "go1"
    traces = {}

    def keep(episode):
        traces[episode.number] = episode.final["start"], episode.final["metres"]

    options = {"rules": [GO1["walks"], keep], "conditions": {name: condition}, "spot_check": False}
    rows = evaluate(folder / "go1_policy.onnx", Remembers(folder), episodes=6, batch=6, **options).episodes
    for row in rows:
        start, metres = traces[row.number]
        generator = Stream.CONDITION_DETAILS.generator(row.seed, name)
        steps, expected_metres = plain_loop(folder, start, generator, **row.conditions)
        assert (row.steps, row.success) == (steps, steps == STEPS and expected_metres >= 4)
        assert metres == pytest.approx(expected_metres, abs=1e-9)
    assert {row.success for row in rows} == {True, False}
