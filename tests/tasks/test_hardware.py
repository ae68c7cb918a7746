"""The metrics of hardware=True and sim.peak, against physics worked out by hand and a plain MuJoCo loop."""

import copy

import mujoco
import numpy as np
import pytest
from toys import SLIDER, Slider
from warp_toys import variant

from pytest_policyeval import GateFailed, GymTask, MujocoTask, PolicyEvalError, evaluate

NAMES = ("max_body_force_n", "max_torque_ratio", "torque_saturation", "energy_j", "cost_of_transport", "action_rate")

pytestmark = pytest.mark.filterwarnings("ignore:.*(simulation problem|distinct episode|clipped)")


@pytest.fixture(params=["cpu", pytest.param("warp", marks=[pytest.mark.warp, pytest.mark.slow])])
def engine(request):
    """Keywords for `evaluate`."""
    if request.param == "warp":
        pytest.importorskip("warp")
    return {"engine": request.param, "device": "cpu"}


def measure(task, policy, **options):
    """Return each episode's metrics."""
    options = {"episodes": 2, "batch": 3, "spot_check": False, **options}
    return [row.metrics for row in evaluate(policy, task, hardware=True, **options).episodes]


def always(*action):
    return lambda observation: np.tile(np.array(action, float), (len(observation), 1))


def slider(actuators='<motor joint="rail" ctrlrange="-1 1"/>', joint="", extra="", **members):
    """One kilogram on a rail, for ten steps of 0.1 s, with two in each action."""
    xml = SLIDER.replace('<motor joint="rail" ctrlrange="-1 1"/>', actuators)
    xml = xml.replace('type="slide"', f'type="slide" {joint}').replace("</mujoco>", f"{extra}</mujoco>")
    return variant(Slider, **{"model": mujoco.MjSpec.from_string(xml), "robot": "block", "substeps": 2, **members})


def unclipped(self, sim, action):
    sim.ctrl[:] = action


def test_a_pushed_block_by_hand(engine):
    # Half a newton gives 0.05 m/s more in each step, so the block travels 0.005 * (1 + ... + 10) m.
    distance = 0.275
    expected = {
        "max_body_force_n": 0,
        "max_torque_ratio": 0.5,
        "torque_saturation": 0,
        "energy_j": 0.5 * distance,
        "cost_of_transport": 0.5 / 9.81,
        "action_rate": 0,
    }
    for metrics in measure(slider(), always(0.5), **engine):
        assert {name: metrics[name] for name in NAMES} == pytest.approx(expected, rel=1e-5)


def test_each_row_has_its_own_limits_mass_and_gravity(engine):
    def reset(self, sim):
        factor = sim.asarray(sim.numbers + 1.0)
        sim.actuator_forcerange[:, 0, 1] = 0.2 * factor
        sim.body("block").mass = factor
        sim.opt.gravity[:, 2] = -factor

    task = slider('<motor joint="rail" forcerange="-1 1"/>', reset=reset)
    found = measure(task, always(0.5), episodes=3, **engine)
    assert [each["max_torque_ratio"] for each in found] == pytest.approx([2.5, 1.25, 0.5 / 0.6])
    assert [each["torque_saturation"] for each in found] == [1, 1, 0]
    # Under a steady force, the cost of transport is that force over the weight.
    assert [each["cost_of_transport"] for each in found] == pytest.approx([0.2 / 1, 0.4 / 4, 0.5 / 9], rel=1e-5)


def test_a_spike_in_one_substep_counts_against_the_limit_of_that_substep(engine):
    def reset(self, sim):
        self.count = 0

    def substep(self, sim):
        self.count += 1
        sim.ctrl[:] = 3.0 * (self.count == 3)
        sim.actuator_forcerange[:, 0, 1] = 2.0 if self.count == 3 else 10.0

    task = slider('<motor joint="rail" forcerange="-10 10"/>', reset=reset, substep=substep)
    for metrics in measure(task, "noop", **engine):
        # The block gets 2 N for 0.1 s, in which it moves 0.02 m.
        found = [metrics[name] for name in ("max_torque_ratio", "torque_saturation", "energy_j")]
        assert found == pytest.approx([1.5, 0.1, 0.04])


TENDON = '<tendon><fixed name="cable" actuatorfrcrange="-2 2"><joint joint="rail" coef="1"/></fixed></tendon>'


@pytest.mark.parametrize(
    ("task", "action", "ratio", "force"),
    [
        (slider('<motor joint="rail" ctrlrange="-1 2"/>', act=unclipped), [-3], 3, 1),
        (slider('<motor joint="rail" ctrlrange="-1 2" gear="4"/>', act=unclipped), [3], 1.5, 8),
        (slider('<motor joint="rail" gear="4"/>', 'actuatorfrcrange="-2 2"'), [3], 6, 2),
        (slider('<motor joint="rail"/><motor joint="rail" gear="-2"/>', 'actuatorfrcrange="-4 1"'), [1, 3], 1.25, 4),
        (slider('<motor tendon="cable"/><motor tendon="cable"/>', extra=TENDON), [2, 3], 2.5, 2),
        # The action is clipped before the motor sees it.
        (slider('<motor joint="rail" ctrlrange="-0.7 0.7"/>'), [5], 1, 0.7),
    ],
    ids=["controls", "geared controls", "joint", "two on a joint", "two on a tendon", "clipped action"],
)
def test_every_kind_of_limit(task, action, ratio, force):
    metrics, _ = measure(task, always(*action))
    assert (metrics["max_torque_ratio"], metrics["torque_saturation"]) == pytest.approx((ratio, 1))
    assert metrics["energy_j"] == pytest.approx(0.55 * force**2)


def test_the_action_rate_is_of_the_policys_actions_whatever_act_does_to_them(engine):
    def act(self, sim, action):
        action *= 0
        sim.ctrl[:] = action[:, :1]

    class Alternates:
        def reset(self, seeds):
            self.sign = 1

        def __call__(self, observation):
            self.sign *= -1
            return self.sign * always(1.5, 2)(observation)

    # Each change is (3, 4), and comes after 0.2 s.
    for metrics in measure(slider(act=act, action_size=2), Alternates(), **engine):
        assert metrics["action_rate"] == pytest.approx(25)
        assert "cost_of_transport" not in metrics


# A box on the floor that carries an arm, and a heavier box that is no part of the robot.
CRANE = """
<mujoco>
  <compiler fusestatic="{fuse}"/>
  <option timestep="0.005"/>
  <worldbody>
    <geom type="plane" size="5 5 1"/>
    <body pos="2 0 0.1"><freejoint/><geom type="box" size="0.1 0.1 0.1" mass="500"/></body>
    <body name="base" pos="0 0 0.1">
      <freejoint name="base"/><geom type="box" size="0.3 0.3 0.1" mass="8"/>
      <body pos="0 0 0.4">
        <joint name="upper" axis="0 1 0" damping="0.3" actuatorfrcrange="-9 7"/>
        <geom type="capsule" fromto="0 0 0 0.4 0 0" size="0.04" mass="1"/>
        <body pos="0.4 0 0">
          <joint name="lower" axis="0 1 0" damping="0.3"/>
          <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.04" mass="0.5"/>
          <body pos="0.3 0 0"><geom size="0.06" mass="0.5"/></body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>{actuators}</actuator>
  <sensor><jointpos joint="upper"/></sensor>
</mujoco>
"""
SERVOS = """
<position joint="upper" kp="8" kv="0.2" gear="1.5" ctrlrange="-0.5 1"/>
<position joint="lower" kp="6" timeconst="0.05" forcerange="-2 3"/>
"""
OTHER_LAWS = """
<general joint="upper" gaintype="affine" gainprm="4 1 -0.2" dyntype="filter" dynprm="0.02" actearly="true"/>
<intvelocity joint="lower" kp="20" actrange="-1 1" forcerange="-2 3"/>
"""


def crane(actuators=SERVOS, fuse="false", **members):
    return variant(Crane, model=mujoco.MjSpec.from_string(CRANE.format(actuators=actuators, fuse=fuse)), **members)


class Crane(MujocoTask):
    robot = "base"
    substeps = 4
    time_limit = 0.6
    act = unclipped

    def reset(self, sim):
        sim.joint("base").qpos[:, 2] += sim.asarray(0.05 * sim.numbers)
        sim.joint("base").qvel[:, 0] = 1.5

    def observe(self, sim):
        return sim.xp.concat([sim.sensordata, sim.time.reshape(-1, 1)], axis=1)

    def endings(self, sim):
        return {"done": sim.asarray(sim.step >= 20 + 4 * sim.numbers)}


def waves(observation):
    time = np.asarray(observation)[:, 1]
    return np.stack([1.5 * np.cos(5 * time), 2 * np.sin(12 * time)], axis=1)


def plain_loop(spec, number):
    """Measure one episode of the crane. What the actuators ask for is what a model without limits gives."""
    model = spec.copy().compile()
    unlimited = copy.copy(model)
    unlimited.actuator_forcelimited = unlimited.jnt_actfrclimited = 0
    data, asked = mujoco.MjData(model), mujoco.MjData(unlimited)
    data.joint("base").qpos[2] += 0.05 * number
    data.joint("base").qvel[0] = 1.5
    forces, ratios, actions, path, energy = [], [], [], [data.joint("base").qpos[:2].copy()], 0
    for _ in range(20 + 4 * number):
        actions.append(waves([[0, data.time]])[0])
        data.ctrl = actions[-1]
        for _ in range(4):
            asked.qpos, asked.qvel, asked.act, asked.ctrl = data.qpos, data.qvel, data.act, data.ctrl
            mujoco.mj_forward(unlimited, asked)
            upper, lower = asked.joint("upper").qfrc_actuator[0], asked.actuator_force[1]
            ratios.append(max(upper / -9, upper / 7, lower / -2, lower / 3))
            angles = data.qpos[-2:].copy()
            mujoco.mj_step(model, data)
            energy += np.abs(data.qfrc_actuator[-2:] * (data.qpos[-2:] - angles)).sum()
            forces.append(np.linalg.norm(net_contact_forces(model, data)[2:], axis=1).max())
        path.append(data.joint("base").qpos[:2].copy())
    return {
        "max_body_force_n": max(forces),
        "max_torque_ratio": max(ratios),
        "torque_saturation": np.mean(np.array(ratios) >= 1),
        "energy_j": energy,
        "cost_of_transport": energy / (10 * 9.81 * np.linalg.norm(np.diff(path, axis=0), axis=1).sum()),
        "action_rate": np.linalg.norm(np.diff(actions, axis=0), axis=1).mean() / 0.02,
    }


def net_contact_forces(model, data):
    net, wrench = np.zeros((model.nbody, 3)), np.zeros(6)
    for index, contact in enumerate(data.contact):
        mujoco.mj_contactForce(model, data, index, wrench)
        force = wrench[:3] @ contact.frame.reshape(3, 3)
        net[model.geom_bodyid[contact.geom1]] -= force
        net[model.geom_bodyid[contact.geom2]] += force
    return net


@pytest.mark.parametrize(("actuators", "fuse"), [(SERVOS, "false"), (OTHER_LAWS, "true")], ids=["servos", "others"])
@pytest.mark.parametrize("batch", [4, 100], ids=["summed up once", "summed up as it goes"])
def test_a_crane_that_lands_and_slides_agrees_with_a_plain_loop(actuators, fuse, batch, engine):
    task = crane(actuators, fuse)
    tolerance = {"cpu": 1e-6, "warp": 0.01}[engine["engine"]]
    for number, metrics in enumerate(measure(task, waves, episodes=3, batch=batch, **engine)):
        expected = plain_loop(task.model, number)
        assert 0 < expected["torque_saturation"] < 1
        assert {name: metrics[name] for name in NAMES} == pytest.approx(expected, rel=tolerance)


def test_a_box_at_rest_bears_its_weight_on_four_corners():
    def reset(self, sim):
        model = sim.model
        data = mujoco.MjData(model)
        mujoco.mj_step(model, data, 400)
        sim.qpos[:] = data.qpos

    box = '<body name="base" pos="0 0 0.1"><joint name="up" type="slide"/><geom type="box" size=".1 .1 .1" mass="8"/>'
    xml = f"""<mujoco><worldbody><geom type="plane" size="1 1 1"/>{box}</body></worldbody>
        <actuator><motor joint="up" ctrlrange="-1 1"/></actuator></mujoco>"""
    task = variant(Slider, model=mujoco.MjSpec.from_string(xml), robot="base", reset=reset, time_limit=0.02)
    metrics, _ = measure(task, "noop")
    assert (metrics["max_body_force_n"], metrics["max_contact_force_n"]) == pytest.approx((78.48, 19.62), rel=1e-3)


def test_it_changes_no_episode_and_no_report_of_the_task(engine, tmp_path):
    def run(hardware):
        out = tmp_path / str(hardware)
        rows = evaluate(waves, crane(), episodes=3, batch=4, hardware=hardware, out=out, record=0, **engine).episodes
        lines = (out / "report.json").read_text().splitlines()
        others = [{name: value for name, value in row.metrics.items() if name not in NAMES} for row in rows]
        return [row.digest for row in rows], others, [line for line in lines if "model_sha256" in line]

    assert run(True) == run(False)


def test_the_cache_tells_runs_with_it_from_those_without(tmp_path):
    for hardware in (False, True, False, True):
        evaluation = evaluate("random", slider(), episodes=2, batch=2, hardware=hardware, cache=tmp_path / "cache")
        assert ("energy_j" in evaluation.metrics) == hardware
    assert len(list((tmp_path / "cache").rglob("*.entry"))) == 2


def test_its_names_are_reserved_only_with_it():
    def records(episode):
        episode.metric("energy_j", -1, better="higher")

    assert evaluate("noop", slider(), rules=records, episodes=2).metrics["energy_j"].better == "higher"
    with pytest.raises(PolicyEvalError, match="with hardware=True, 'energy_j' is a built-in metric"):
        measure(slider(), "noop", rules=records)


def test_its_metrics_have_directions_and_bounds():
    evaluation = evaluate(always(1), slider(), compare=always(0.5), episodes=40, hardware=True)
    with pytest.raises(GateFailed, match="worse"):
        evaluation.require_not_worse(metric="energy_j")
    with pytest.raises(GateFailed, match=r"proven. The exact range"):
        evaluation.baseline.require_metric("torque_saturation", at_most=0.01, proven=True)


def test_standing_still_or_diverging_passes_no_gate():
    with pytest.raises(GateFailed, match="No episode of noop has cost_of_transport"):
        evaluate("noop", slider(), episodes=2, hardware=True).require_metric("cost_of_transport", at_most=1)

    def act(self, sim, action):
        sim.qvel[0] = 1e300

    diverged = evaluate("noop", slider(act=act), episodes=4, hardware=True, spot_check=False)
    with pytest.raises(GateFailed, match=r"3 of 4 are. The misses include 1 simulation problem"):
        diverged.require_metric("energy_j", quantile=0.9, at_most=1, allow_missing=True)


@pytest.mark.parametrize(
    ("task", "cure"),
    [
        (GymTask("CartPole-v1"), "is a GymTask. Write it as a MujocoTask with a robot"),
        (Slider(), "Set Slider.robot to its root body"),
        (slider("", action_size=1, act=lambda *_: None), "none drives the robot 'block'"),
        (slider('<motor joint="rail"/>'), "give actuators a forcerange"),
        (slider('<position joint="rail" ctrlrange="-1 1"/>'), "give actuators a forcerange"),
        (slider('<muscle name="biceps" joint="rail" lengthrange="0 1"/>'), "'biceps' asks for, because it has a force"),
        (slider('<motor joint="rail" ctrlrange="-1 1" delay="0.1" nsample="2"/>'), "it has a delay"),
        (slider('<motor tendon="cable"/>', 'actuatorfrcrange="-1 1"', TENDON), "through a tendon or a site"),
        (slider(joint='actuatorfrcrange="-1 1" actuatorgravcomp="true"'), "actuatorgravcomp"),
    ],
)
def test_a_task_that_cannot_give_them_is_refused(task, cure):
    with pytest.raises(PolicyEvalError, match=cure):
        measure(task, "noop")


def test_the_marker_reaches_the_reports_and_a_replay(project):
    project.write(
        "test_block.py",
        """
        import pytest
        from toys import Slider, solves_0

        class Block(Slider):
            robot = "block"

        pytestmark = pytest.mark.policyeval(task=Block(), policy=solves_0, episodes=4, hardware=True)

        @pytest.mark.success_rule
        def test_gentle(episode):
            episode.check("unsaturated", episode.metrics["torque_saturation"] < 0.5)

        def test_mostly(evaluation):
            evaluation.require_check("unsaturated", 0.5)
        """,
    )
    run = project.run()
    assert (run.code, run.says("The check 'unsaturated' of", "held in 0 of 4")) == (1, True)
    assert project.evaluation()["tested"]["hardware"] is True
    assert [float(row["metric:energy_j"]) for row in project.rows()] == pytest.approx([0.55] * 4)
    (replay, *_) = [command for command in run.commands() if "episode-" in command[0]]
    again = project.run(*replay)
    assert (again.code, again.says("unsaturated")) == (1, True)


def test_a_peak_is_the_largest_value_of_each_actions_substeps(engine):
    def substep(self, sim):
        sim.peak("speed", sim.qvel[:, 0])
        sim.peak("both ways", sim.xp.concat([sim.qvel, -sim.qvel], axis=1))

    found = []
    rules = [lambda episode: found.append(dict(episode.trace))]
    evaluate(always(-1), slider(substep=substep), rules=rules, episodes=1, batch=3, spot_check=False, **engine)
    # The substeps of the first action see 0 and -0.1 m/s, those of the second -0.2 and -0.3, and so on.
    first = -0.2 * np.arange(5)
    assert found[0]["speed"] == pytest.approx(first, abs=1e-6)
    assert found[0]["both ways"] == pytest.approx(np.stack([first, 0.1 - first], axis=1), abs=1e-6)


def test_a_peak_keeps_a_nan():
    def substep(self, sim):
        sim.peak("load", np.where(sim.qvel[:, 0] == 0, np.nan, 1))

    def light(episode):
        episode.always("light", episode.trace["load"] < 2)

    assert evaluate(always(1), slider(substep=substep), rules=light, episodes=2).success.count == 0


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self, sim: sim.peak("a", sim.time)}, "outside an action. Call it in substep"),
        ({"substep": lambda self, sim: sim.peak("a", sim.qvel.max())}, "needs a row for each episode"),
        ({"substep": lambda self, sim: sim.peak("a", "fast")}, "needs an array of numbers"),
        ({"substep": lambda self, sim: sim.peak(sim.time, "a")}, "needs a name first"),
        ({"substep": lambda self, sim: sim.peak("v", sim.time)}, "both signals.. and sim.peak give the signal 'v'"),
        ({"substep": lambda self, sim: sim.step or sim.peak("a", sim.time)}, "in every action"),
    ],
)
def test_a_misused_peak_is_refused(members, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", slider(**members), episodes=2)
