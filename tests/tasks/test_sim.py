"""What `sim` guarantees, against MuJoCo's own functions on a plain MjData."""

import copy
import gc
import weakref

import mujoco
import numpy as np
import pytest
from toys import SLIDER, Slider

from pytest_policyeval import MujocoTask, PolicyEvalError, evaluate
from pytest_policyeval.tasks.mujoco.cpu.engine import CpuEngine

ARM = """
<mujoco>
  <worldbody>
    <geom type="plane" size="3 3 1"/>
    <body name="upper" pos="0 0 1">
      <joint name="shoulder" axis="0 1 0"/>
      <geom name="upper" type="capsule" fromto="0 0 0 0.4 0 0" size="0.04"/>
      <site name="tip" pos="0.4 0 0"/>
    </body>
    <body name="box" pos="1 0 0.099"><freejoint/><geom name="box" type="box" size="0.1 0.1 0.1"/></body>
  </worldbody>
  <actuator><motor name="motor" joint="shoulder"/></actuator>
  <sensor><framepos name="tip" objtype="site" objname="tip"/>{sensors}</sensor>
  <keyframe><key name="raised" qpos="-1 1 0 0.099 1 0 0 0"/></keyframe>
</mujoco>
"""
FIELDS = [
    *("xpos", "site_xpos", "geom_xmat", "sensordata", "cvel", "qfrc_bias", "ncon", "qacc", "actuator_force"),
    *("qfrc_constraint", "cfrc_ext", "cacc", "subtree_linvel", "energy", "time"),
]


def push(observation):
    return np.full((len(observation), 1), 0.5)


def computed(model, data):
    data = copy.copy(data)
    for compute in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
        compute(model, data)
    mujoco.mj_energyPos(model, data)
    mujoco.mj_energyVel(model, data)
    return data


def traces(task, policy=push, **options):
    found = []
    evaluate(policy, task, rules=[lambda episode: found.append(dict(episode.trace))], **options)
    return found


@pytest.mark.parametrize("sensors", ["", '<accelerometer site="tip"/><subtreelinvel body="upper"/>'])
@pytest.mark.parametrize("field", FIELDS)
def test_a_field_is_the_rows_own_and_current_from_its_first_read(field, sensors):
    xml = ARM.format(sensors=sensors)

    class Arm(MujocoTask):
        model = mujoco.MjSpec.from_string(xml)
        substeps = 3
        time_limit = 0.03

        def reset(self, sim):
            sim.joint("shoulder").qpos = sim.rng.uniform(-1, 1)
            sim.body("upper").mass = sim.rng.uniform(1, 3)

        def observe(self, sim):
            return sim.qpos

        def signals(self, sim):
            # Not read before the third step, so that its first read comes in mid-episode.
            return {"value": getattr(sim, field) if sim.step >= 3 else np.zeros((sim.batch, *shape))}

    shape = np.shape(getattr(mujoco.MjData(mujoco.MjModel.from_xml_string(xml)), field))
    for seed, trace in enumerate(traces(Arm(), episodes=5, batch=8, threads=2)):
        rng, model = np.random.default_rng(seed), mujoco.MjModel.from_xml_string(xml)
        data = mujoco.MjData(model)
        angle, model.body("upper").mass = rng.uniform(-1, 1), rng.uniform(1, 3)
        mujoco.mj_setConst(model, data)
        mujoco.mj_resetData(model, data)
        data.qpos[0], data.ctrl = angle, 0.5
        mujoco.mj_step(model, data, 6)
        for step in (2, 3, 4):
            mujoco.mj_step(model, data, 3)
            expected = getattr(computed(model, data), field)
            assert np.any(expected)
            np.testing.assert_allclose(trace["value"][step], expected, rtol=1e-9, atol=1e-12)


def test_reads_follow_writes_within_reset():
    seen = {}

    class Reads(MujocoTask):
        model = mujoco.MjModel.from_xml_string(ARM.format(sensors=""))
        keyframe = "raised"
        time_limit = 0.002

        def reset(self, sim):
            seen["keyframe"] = sim.site("tip").xpos[0].copy()
            sim.qpos[:, 0] = 0
            seen["written"] = sim.sensor("tip").data[0].copy()
            sim.body("box").mass[:] = 7
            seen["constant"] = sim.body("box").subtreemass[0, 0]
            sim.body("upper").pos[:, 2] = 2
            seen["moved"] = sim.site("tip").xpos[0].copy()
            seen["facts"] = sim.batch, sim.dt, sim.step, sim.split, sim.body("box").id, sim.model.nq

        def observe(self, sim):
            return sim.qpos

    evaluate("noop", Reads(), episodes=1, batch=3)
    assert seen["keyframe"] == pytest.approx([0.4 * np.cos(1), 0, 1 + 0.4 * np.sin(1)])
    assert seen["written"] == pytest.approx([0.4, 0, 1])
    assert seen["constant"] == 7
    assert seen["moved"] == pytest.approx([0.4, 0, 2])
    assert seen["facts"] == (3, 0.002, 0, None, 2, 8)
    assert Reads.model.body("box").mass[0] == pytest.approx(8)


def test_each_episode_has_its_own_mass_and_gravity():
    class Loaded(Slider):
        def reset(self, sim):
            sim.body("block").mass = np.arange(sim.batch) + 1.0
            sim.opt.gravity[:, 0] = np.arange(sim.batch)

    speeds = [trace["v"][-1] for trace in traces(Loaded(), episodes=3)]
    assert speeds == pytest.approx([0.5 / 1, 0.5 / 2 + 1, 0.5 / 3 + 2])


def test_substep_runs_before_every_physics_step():
    class Servo(Slider):
        substeps, timestep, time_limit = 5, 0.01, 0.5

        def act(self, sim, action):
            self.target = action

        def substep(self, sim):
            sim.ctrl = 2 * (self.target - sim.body("block").xpos[:, :1]) - sim.qvel

    model = mujoco.MjModel.from_xml_string(SLIDER)
    model.opt.timestep = 0.01
    data = mujoco.MjData(model)
    data.qpos = np.random.default_rng(0).uniform()
    for _ in range(50):
        data.ctrl = 2 * (0.5 - data.qpos) - data.qvel
        mujoco.mj_step(model, data)
    assert traces(Servo(), episodes=1)[0]["x"][-1] == data.qpos[0]


def test_an_ended_rows_result_is_fixed_whatever_the_task_goes_on_writing():
    class Teleports(Slider):
        def act(self, sim, action):
            sim.qpos[:] = sim.step + 1
            sim.body("block").pos[:, 1] = sim.step + 1

        def endings(self, sim):
            return {"done": np.arange(sim.batch) + 2 == sim.step}

    def rule(episode):
        last = episode.number + 2
        assert episode.trace["x"].tolist() == list(range(1, last + 1))
        assert episode.mj_data.body("block").xpos.tolist() == [last, last, 0]

    assert evaluate("noop", Teleports(), rules=[rule], episodes=4).success.count == 4


def test_one_rule_cannot_change_what_the_next_reads():
    def spoils(episode):
        episode.trace["x"][:] = -1

    def reads(episode):
        assert episode.final["x"] > 0

    assert evaluate("noop", Slider(), rules=[spoils, reads], episodes=2).success.count == 2


def broken(**members):
    return type("Broken", (Slider,), members)()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (broken(reset=lambda self, sim: sim.model.body_mass.fill(2)), "wrote to sim.model"),
        (broken(reset=lambda self, sim: setattr(sim, "xpos", 0)), "xpos is computed"),
        (broken(reset=lambda self, sim: setattr(sim.opt, "timestep", 1)), "timestep is computed or fixed"),
        (broken(reset=lambda self, sim: setattr(sim, "qpso", 0)), "Did you mean qpos"),
        (broken(reset=lambda self, sim: sim.joint("hinge").qpos), "rail"),
        (broken(observe=lambda self, sim: np.concatenate([sim.qpos, sim.qvel])), r"shape \(128, 1\).*axis=1"),
        (broken(observe=MujocoTask.observe), "needs a method observe"),
        (broken(reward=lambda self, sim: np.sum(sim.qpos)), "Sums need axis=1"),
        (broken(reward=lambda self, sim: sim.qpos), r"shape \(64, 1\)"),
        (broken(endings=lambda self, sim: {"far": sim.qpos > 1}), "a boolean for each episode"),
        (broken(endings=lambda self, sim: {"far": sim.qpos[:, 0]}), "a boolean for each episode"),
        (broken(endings=lambda self, sim: {"time limit": sim.time > 0}), "a name of its own"),
        (broken(endings=lambda self, sim: sim.time > 0), "must return a dict"),
        (broken(signals=lambda self, sim: {"x": sim.qpos[0]}), "a row for each episode"),
        (broken(signals=lambda self, sim: {str(sim.step): sim.time}), "same names at every step"),
        (broken(model="missing.xml"), "does not exist"),
        (broken(model=None), "to a path, an MjSpec or an MjModel"),
        (broken(keyframe="home"), "no keyframe 'home'"),
        (broken(substeps=0), "substeps must be a whole number"),
        (broken(time_limit=1e9), "the most is 1,000,000"),
        (broken(action_size=2), "Write an act"),
        (Slider, "Give an instance"),
    ],
)
def test_a_broken_task_says_what_to_write(task, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", task, episodes=2)


def test_a_task_with_its_own_act_may_take_actions_of_another_size():
    class TwoPedals(Slider):
        action_size, action_bounds = 2, (0, 0.5)

        def act(self, sim, action):
            sim.ctrl[:, 0] = action[:, 0] - action[:, 1]

    (trace,) = traces(TwoPedals(), lambda o: np.tile([9, 0.2], (len(o), 1)), episodes=1)
    assert trace["v"][-1] == pytest.approx(0.3)


def test_a_split_reaches_the_task():
    class Shifted(Slider):
        splits = ("near", "far")

        def reset(self, sim):
            sim.qpos[:] = {"near": 1, "far": 5}[sim.split]

    result = evaluate("noop", Shifted(), split="far", episodes=1)
    assert (result.name, result.episodes[0].total_reward) == ("Shifted-far", 50)
    with pytest.raises(PolicyEvalError, match="It has: 'near', 'far'"):
        evaluate("noop", Shifted(), split="mid")


@pytest.mark.parametrize(("body", "cure"), [("goal", r"sim.mocap_pos\[:, 0\]"), ("box", "free joint's qpos")])
def test_placing_a_mocap_or_free_body_through_the_model_is_refused(body, cure):
    class Misplaces(MujocoTask):
        model = mujoco.MjSpec.from_string(
            ARM.format(sensors="").replace("<body", '<body name="goal" mocap="true"/><body', 1)
        )

        def reset(self, sim):
            sim.body(body).pos = sim.rng.uniform(1, 2, 3)

    with pytest.raises(PolicyEvalError, match=cure):
        evaluate("noop", Misplaces(), episodes=2)


def test_a_batch_is_freed_as_the_next_begins_without_a_garbage_collection():
    engines, alive = [], []

    class Watched(Slider):
        def reset(self, sim):
            super().reset(sim)
            engines.append(weakref.ref(sim._engine))

        def endings(self, sim):
            alive.append(sum(engine() is not None for engine in engines))
            return {}

    def misses(episode):
        episode.check("far", episode.final["x"] > 9)

    gc.disable()
    try:
        evaluate("noop", Watched(), rules=[misses], episodes=8, batch=2)
    finally:
        gc.enable()
    # Four batches, and the spot check's replay.
    assert (len(engines), max(alive)) == (5, 1)


def test_a_batch_is_freed_before_the_next_is_built(monkeypatch):
    made, alive, build = [], [], CpuEngine.__init__

    def watched(self, *arguments):
        alive.append(sum(engine() is not None for engine in made))
        build(self, *arguments)
        made.append(weakref.ref(self))

    monkeypatch.setattr(CpuEngine, "__init__", watched)
    evaluate("noop", broken(tracked="block"), episodes=6, batch=2)
    assert alive == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        # A million steps of 128 rows, at 8 bytes for each number.
        (
            {"signals": lambda self, sim: {"scan": np.zeros((128, 4))}},
            r"3\.8 GiB.*'scan', with 32 bytes.*to 67 or less",
        ),
        ({"signals": MujocoTask.signals, "tracked": "block"}, r"2\.9 GiB.*'positions', with 24 bytes"),
    ],
)
def test_traces_past_the_budget_are_refused_at_the_first_step(members, message):
    with pytest.raises(PolicyEvalError, match=f"at step 1 .*{message}"):
        evaluate("noop", broken(time_limit=100_000, **members), episodes=128, batch=128)
