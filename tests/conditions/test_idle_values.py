"""A value of a condition that did nothing, or less than it says, is never reported in silence."""

import mujoco
import numpy as np
import pytest
from toys import Slider, survives

from pytest_policyeval import MujocoTask, PolicyEvalError, evaluate, vary

BLOCK = """
<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="9 9 1"/>
    <body name="block" pos="0 0 0.1"><freejoint/><geom type="box" size="0.1 0.1 0.1" mass="1"/></body>
  </worldbody>
</mujoco>
"""
CART = """
<mujoco>
  <worldbody><body name="cart"><joint name="x" type="slide" axis="3 4 0"/><geom size="0.1" mass="2"/></body></worldbody>
  <actuator><motor joint="x"/></actuator>
</mujoco>
"""
LIFT = """
<mujoco>
  <worldbody>
    <body name="lift" gravcomp="1"><joint name="up" type="slide" actuatorgravcomp="true"/><geom size="0.1"/></body>
  </worldbody>
  <actuator><motor joint="up" forcerange="-20 20"/></actuator>
</mujoco>
"""


class Block(MujocoTask):
    model = mujoco.MjSpec.from_string(BLOCK)
    substeps, time_limit, action_size = 10, 0.3, 1

    def reset(self, sim):
        sim.qvel[:, 0] = sim.rng.uniform(1, 2)

    def act(self, sim, action):
        pass

    def observe(self, sim):
        return sim.qpos


class OnIce(Block):
    """Sets only the floor's friction. Below 1, the block's own is the larger, and counts."""

    def reset(self, sim):
        super().reset(sim)
        sim.geom("floor").friction[:, 0] = sim.conditions["mu"]


def notices(task, conditions, **options):
    with pytest.warns(UserWarning, match=".") as caught:
        evaluate("noop", task, conditions=conditions, episodes=4, batch=4, rules=survives, **options)
    return " ".join(str(each.message) for each in caught)


def test_one_end_of_a_range_that_changes_nothing():
    found = notices(OnIce(), {"mu": vary.Real(0.01, 1.5, nominal=1)})
    assert "With mu at 0.01, the first batch went exactly as at 1." in found


def test_swept_values_that_change_nothing():
    gates = [lambda evaluation: evaluation.sweep("mu", [0.01, 0.5, 1, 1.5]).require_success(0.9)]
    found = notices(OnIce(), {"mu": vary.Real(1, 1.5, nominal=1)}, gates=gates)
    assert "0.5 ended exactly as at the value nearest to nominal" in found
    assert "did not change the physics" in found


def test_a_choice_that_the_task_misspells():
    class Misspells(Slider):
        def reset(self, sim):
            super().reset(sim)
            sim.qvel[:, 0] = (sim.conditions["floor"] == "wet") + 2 * (sim.conditions["floor"] == "icy")

    assert "With floor at ice, the" in notices(Misspells(), {"floor": vary.Choice(["dry", "wet", "ice"])})


def test_a_task_that_does_not_repeat_cannot_show_an_effect():
    class Unseeded(Slider):
        def observe(self, sim):
            return np.random.default_rng().uniform(size=(sim.batch, 1))

    assert "could not be checked that mu changes" in notices(Unseeded(), {"mu": vary.Friction(0, 1)})
    with pytest.raises(PolicyEvalError, match="never reads"):
        evaluate("noop", Unseeded(), conditions={"mu": vary.Real(0, 1)}, episodes=4)


def test_a_push_that_only_random_actions_would_meet_is_refused():
    class Arrives(Block):
        def act(self, sim, action):
            self.arrived = action[:, 0] == 0

        def endings(self, sim):
            return {"arrived": self.arrived}

        action_bounds = (-1, 1)

    with pytest.raises(PolicyEvalError, match=r"changes nothing.*between="):
        evaluate("noop", Arrives(), conditions={"push": vary.Push("block", 5, 10, seconds=0.02)}, episodes=4)


def test_a_planar_robot_takes_the_whole_of_a_push():
    class Cart(Slider):
        model = mujoco.MjSpec.from_string(CART)

    def speed(episode):
        episode.metric("speed", episode.final["v"])

    result = evaluate("noop", Cart(), conditions={"push": vary.Push("cart", 6, 6)}, episodes=16, rules=speed)
    assert set(result.metrics["speed"].values.round(6)) == {-0.6, 0.6}


def test_a_write_that_would_apply_a_condition_twice_is_refused():
    class Burns(Block):
        def reward(self, sim):
            sim.body("block").mass -= 0.001
            return 0

    with pytest.raises(PolicyEvalError, match="wrote body_mass outside reset"):
        evaluate("noop", Burns(), conditions={"load": vary.Payload("block", 0, 1)}, episodes=4)


@pytest.mark.parametrize("options", [{"conditions": {"weak": vary.MotorStrength(0, 1)}}, {"hardware": True}])
def test_a_force_that_no_actuator_shows_is_refused(options):
    class Lift(Slider):
        model, robot = mujoco.MjSpec.from_string(LIFT), "lift"

    with pytest.raises(PolicyEvalError, match="actuatorgravcomp"):
        evaluate("noop", Lift(), episodes=2, **options)
