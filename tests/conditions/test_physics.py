"""Pushes, friction, payloads and motor strength on every kind of MuJoCo task, against values worked out by hand."""

from contextlib import closing
from dataclasses import replace

import gymnasium
import mujoco
import numpy as np
import pytest
from lab import GRAVITY, HANGING, KINDS, MODEL, PUCK, SECONDS, START_SPEED, STEPS, Lab, LabEnv, nothing, ones, run

from pytest_policyeval import GymTask, PolicyEvalError, evaluate, vary
from pytest_policyeval.schema.conditions.base import Range
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.open import open_simulation
from pytest_policyeval.tasks.protocol import BatchRows, SimulationOptions

pytestmark = pytest.mark.filterwarnings("ignore:.*distinct episode", "error:.*did not change the physics")

CONDITIONS = {
    # It lasts 3.25 steps, and starts within one.
    "push": vary.Push("puck", 5, 20, seconds=0.13),
    "friction": vary.Friction(0.6, 1.4),
    "payload": vary.Payload("hanging", 0.5, 2),
    "strength": vary.MotorStrength(0.6, 1.4),
}


@pytest.fixture(scope="module", autouse=True)
def quick_compiling():
    """Optimising Warp's kernels takes longer than it would save these tests."""
    warp = pytest.importorskip("warp")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warp.config, "optimization_level", 0)
        patch.setattr(warp.config, "cpu_compiler_flags", "")
        yield


def position(data, joint):
    return data.joint(joint).qpos[0]


def speed(data, joint):
    return data.joint(joint).qvel[0]


def sliding_distance(friction):
    return pytest.approx(START_SPEED**2 / (2 * friction * GRAVITY), rel=0.03)


def sag(mass, stiffness):
    return pytest.approx(-mass * GRAVITY / stiffness, rel=1e-3)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("warp", marks=pytest.mark.warp), "gymnasium", "dm_control"])
def test_each_agrees_with_physics(kind):
    # A compensated body must feel its payload too.
    episodes = run(kind, CONDITIONS | {"second payload": vary.Payload("balanced", 0.5, 2)}, episodes=2, batch=2)
    for row, data in episodes:
        push, friction, payload, strength = (row.conditions[name] for name in CONDITIONS)
        assert 2 * np.hypot(speed(data, "x"), speed(data, "y")) == pytest.approx(push * 0.13, rel=1e-5)
        assert position(data, "block") == sliding_distance(0.5 * friction)
        assert position(data, "paired") == sliding_distance(0.8 * friction)
        assert position(data, "hanging") == sag(2 + payload, 1000)
        assert position(data, "balanced") == sag(row.conditions["second payload"], 1000)
        assert position(data, "servo") - 1 == sag(2, 2000 * strength)
        for joint, newtons in {"motor": 3, "limited": 0.25, "joint limited": 0.5}.items():
            assert 2 * speed(data, joint) == pytest.approx(newtons * strength * SECONDS, rel=1e-4)
    assert len({round(speed(data, "x") / speed(data, "y"), 3) for _, data in episodes}) == 2


@pytest.mark.parametrize("kind", ["cpu", "gymnasium"])
def test_a_push_has_its_direction_and_starts_within_its_range(kind):
    def starts(**options):
        push = vary.Push("puck", 10, 10, seconds=0.2, direction=(3, -4, 0), **options)
        episodes = run(kind, {"push": push}, episodes=24, batch=24)
        for _, data in episodes:
            assert [speed(data, "x"), speed(data, "y")] == pytest.approx([0.6, -0.8])
        # It has moved as if the whole impulse came in the middle of the push.
        return [SECONDS - position(data, "x") / 0.6 - 0.1 for _, data in episodes]

    assert starts(between=(0.5, 0.5)) == pytest.approx([0.5] * 24, abs=0.005)
    drawn = starts()
    assert 0.395 < min(drawn) < 0.5 < 0.7 < max(drawn) < 0.805


def sets(model, data):
    model.geom_friction[..., MODEL.geom("floor").id, 0] = 0.8
    model.body_mass[..., HANGING] = 1.5
    model.actuator_gainprm[..., 1, 0] = 2
    data.xfrc_applied[..., PUCK, 0] = 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("each_step", [nothing, sets])
def test_they_come_on_top_of_what_the_task_sets(kind, each_step):
    conditions = CONDITIONS | {"push": vary.Push("puck", 5, 20, seconds=0.13, direction=(1, 0, 0))}
    for row, data in run(kind, conditions, sets, each_step, episodes=2, batch=2):
        assert 2 * speed(data, "x") == pytest.approx(SECONDS + row.conditions["push"] * 0.13, rel=1e-4)
        assert position(data, "block") == sliding_distance(0.8 * row.conditions["friction"])
        assert position(data, "hanging") == sag(1.5 + row.conditions["payload"], 1000)
        assert 2 * speed(data, "motor") == pytest.approx(6 * row.conditions["strength"] * SECONDS, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_that_changes_a_field_bit_by_bit_gets_each_condition_once(kind):
    def wears_out(model, data):
        model.actuator_gainprm[..., 1, 0] *= 0.9
        data.xfrc_applied[..., PUCK, 0] += 0.125

    conditions = {"push": vary.Push("puck", 5, 20, direction=(1, 0, 0)), "strength": CONDITIONS["strength"]}
    counts, dt = np.arange(1, STEPS + 1), SECONDS / STEPS
    for row, data in run(kind, conditions, each_step=wears_out, episodes=2, batch=2):
        assert 2 * speed(data, "x") == pytest.approx(sum(0.125 * counts * dt) + row.conditions["push"] * 0.2, rel=1e-4)
        assert 2 * speed(data, "motor") == pytest.approx(sum(3 * 0.9**counts * dt) * row.conditions["strength"], 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_observation_shows_them(kind):
    seen = []

    def policy(observation):
        seen.append(float(observation[0, 2 * MODEL.nq + MODEL.joint("hanging").id]))
        return ones(observation)

    run(kind, {"payload": CONDITIONS["payload"]}, policy=policy, set={"payload": 5}, episodes=1, batch=2)
    assert seen[-STEPS] == pytest.approx(7 * GRAVITY)


def test_a_task_reads_its_own_values_while_it_acts_and_those_in_force_otherwise():
    class Reads(Lab):
        def reset(self, sim):
            super().reset(sim)
            self.mass = sim.body("hanging").mass
            self.mass[:] = 3

        def act(self, sim, action):
            assert self.mass.tolist() == [[3]]
            sim.geom("floor").friction[:, 0] = 0.25

        def signals(self, sim):
            return {"mass": self.mass[:, 0], "friction": sim.geom_friction[:, :3, 0]}

    def rule(episode):
        assert episode.trace["mass"].tolist() == [8] * STEPS
        assert episode.trace["friction"].tolist() == [[0.5, 2, 0.4]] * STEPS

    options = {"conditions": CONDITIONS, "set": {"payload": 5, "friction": 2}, "episodes": 1, "batch": 1}
    assert evaluate(ones, Reads(), rules=[rule], **options).episodes[0].success


@pytest.fixture
def often_nominal(monkeypatch):
    """Each condition takes its nominal value in most episodes."""
    draw = Range.at
    monkeypatch.setattr(Range, "at", lambda self, share: self.nominal if share < 0.7 else draw(self, share))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("writes", [{}, {"at_reset": sets}], ids=["plain", "randomised"])
def test_nominal_rows_keep_every_bit_beside_and_after_other_rows(kind, writes, often_nominal):
    options = {"episodes": 12, "batch": 6, "reuse": True, **writes}
    plain = run(kind, None, **options)
    nominal = []
    for (row, data), (expected, expected_data) in zip(run(kind, CONDITIONS, **options), plain, strict=True):
        if all(row.conditions[name] == each.nominal for name, each in CONDITIONS.items()):
            nominal.append(row.number)
            assert replace(row, conditions={}, last_seen="") == replace(expected, conditions={}, last_seen="")
        else:
            assert row.start != expected.start
            assert data.qpos.tolist() != expected_data.qpos.tolist()
    assert min(nominal) < 6 <= max(nominal)
    assert len(nominal) < 8


@pytest.mark.parametrize("kind", ["cpu", "gymnasium", "dm_control"])
def test_an_episode_is_the_same_in_any_batch(kind):
    together = run(kind, CONDITIONS, batch=4)
    one_by_one = run(kind, CONDITIONS, batch=1, reuse=True)
    assert [row for row, _ in together] == [row for row, _ in one_by_one]


@pytest.mark.parametrize(("name", "seen"), [("Humanoid-v5", slice(45, 62)), ("Ant-v5", slice(22, 30))])
def test_gymnasiums_own_environments_give_the_episodes_of_a_plain_loop(name, seen):
    """These are reused without being asked. Humanoid observes its masses, and Ant the forces on it."""
    dt = gymnasium.make(name).unwrapped.dt
    conditions = CONDITIONS | {
        "push": vary.Push("torso", 0, 99, seconds=4 * dt, between=(2 * dt, 2 * dt), direction=(0, 1, 0)),
        "payload": vary.Payload("torso", 0, 9),
    }

    def policy(observation):
        return 0.3 * np.sin(observation[:, seen])

    task = GymTask(name, max_steps=12)
    finals = []
    rules = [lambda episode: finals.append(episode.mj_data.qpos)]
    rows = evaluate(policy, task, rules=rules, conditions=conditions, episodes=4, batch=2, spot_check=False).episodes
    for row, final in zip(rows, finals, strict=True):
        env = gymnasium.make(name).unwrapped
        env.reset(seed=row.seed)
        env.model.geom_friction[:, 0] *= row.conditions["friction"]
        env.model.actuator_gainprm[:, 0] *= row.conditions["strength"]
        env.model.body("torso").mass += row.conditions["payload"]
        mujoco.mj_setConst(env.model, mujoco.MjData(env.model))
        mujoco.mj_forward(env.model, env.data)
        observation = env._get_obs()
        for step in range(12):
            env.data.body("torso").xfrc_applied[1] = row.conditions["push"] * (2 <= step < 6)
            observation, *_ = env.step(policy(observation[None])[0])
        assert final.tolist() == env.data.qpos.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_what_only_a_camera_would_see_moves_no_bit_of_the_physics(kind):
    """If it did, it would pass for a condition that the policy has been tested against."""
    with pytest.raises(PolicyEvalError, match="changes nothing"):
        run(kind, {"shift": vary.CameraShift("top", 0, 1)}, episodes=1, batch=2)


def test_a_muscle_is_weakened_too():
    class Muscles(Lab):
        model = mujoco.MjSpec.from_string("""
            <mujoco>
              <worldbody><body><joint name="x" type="slide" range="-1 1"/><geom size="0.1"/></body></worldbody>
              <actuator>
                <muscle joint="x" lengthrange="-1 1"/><muscle joint="x" lengthrange="-1 1" force="7"/>
              </actuator>
            </mujoco>""")

        timestep = MODEL.opt.timestep

        def reset(self, sim):
            sim.qpos[:], sim.act[:] = 0.95, 1

        def observe(self, sim):
            return sim.actuator_force

    def first_forces(strength):
        seen = []
        conditions = {"strength": vary.MotorStrength(0.5, 1)}
        options = {"conditions": conditions, "set": {"strength": strength}, "spot_check": False}
        evaluate(lambda forces: seen.append(forces[0]) or 0 * forces, Muscles(), episodes=1, **options)
        return seen[-STEPS]

    assert first_forces(1).all()
    assert first_forces(0.25) == pytest.approx(first_forces(1) / 4)


def test_only_the_tasks_own_writes_are_its_own():
    def slippery_block(model, data):
        model.geom_friction[..., MODEL.body("block").geomadr[0], 0] = 0.1

    with pytest.warns(UserWarning, match="takes the larger friction of the two"):
        run("cpu", CONDITIONS, at_reset=slippery_block)

    conditions = BatchConditions(CONDITIONS, dict.fromkeys(CONDITIONS, (1.5, 2.0)), seeds=(0, 1))
    with closing(open_simulation(Lab(slippery_block), SimulationOptions(width=2))) as simulation:
        simulation.reset(BatchRows((0, 1), (0, 1), conditions), np.ones(2, bool))
        quantities = {quantity.name: values.tolist() for quantity, values in simulation.starting_conditions().items()}
    written = {name: values for name, values in quantities.items() if "joint" not in name}
    assert written == {"geom_friction[2, 0]": [0.1, 0.1]}


class Skips(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class KeepsStep(LabEnv):
    step_function = staticmethod(mujoco.mj_step)

    def simulate(self):
        self.step_function(self.model, self.data, 10)


class NoDt(LabEnv):
    dt = None


class Unpowered(Lab):
    model = mujoco.MjSpec.from_string("<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>")
    action_size = 4


class UserGain(Lab):
    model = mujoco.MjModel.from_xml_string(
        "<mujoco><worldbody><body><joint name='j'/><geom size='1'/></body></worldbody>"
        "<actuator><general name='odd' joint='j' gaintype='user'/></actuator></mujoco>"
    )


@pytest.mark.parametrize(
    ("task", "condition", "message"),
    [
        (Lab(), vary.Push("trunk", 0, 1), "names the body 'trunk', which the model lacks.*'puck', 'block'"),
        (GymTask(LabEnv, max_steps=9), vary.Payload("post", 0, 1), "'post', which no force can move"),
        (Lab(), vary.CameraShift("wrist", 0, 1), "the camera 'wrist', which the model lacks.*'top'"),
        (Lab(), vary.Push("puck", 0, 1, between=(0, 1.1)), "episodes end at 1.2 s.*between="),
        (Unpowered(), vary.MotorStrength(0, 1), "the model has none"),
        (UserGain(), vary.MotorStrength(0, 1), "cannot scale the actuator 'odd'"),
        (GymTask("Pendulum-v1"), vary.Friction(0, 1), "none was found in the environment.*configure"),
        (GymTask(LabEnv), vary.Push("puck", 0, 1), "the environment has none.*between="),
        (GymTask(NoDt, max_steps=9), vary.Push("puck", 0, 1), "Give GymTask a dt"),
        (GymTask(lambda: Skips(LabEnv()), max_steps=30), vary.Push("puck", 0, 1), "Give GymTask dt=0.08"),
        (GymTask(KeepsStep, max_steps=9), vary.Friction(0, 1), "a stored reference to mj_step"),
    ],
)
def test_what_cannot_be_applied_is_refused_with_its_cure(task, condition, message):
    step = mujoco.mj_step
    with pytest.raises(PolicyEvalError, match=message):
        evaluate(ones, task, conditions={"it": condition}, episodes=2)
    assert mujoco.mj_step is step


def test_a_success_before_the_push_has_ended_is_refused():
    class Quick(Lab):
        def endings(self, sim):
            return {"arrived": sim.time > 0.59}

    def outcomes(start, succeeds=True, **options):
        def rule(episode):
            assert succeeds

        conditions = {"push": vary.Push("puck", 1, 9, between=(start, start))}
        result = evaluate(ones, Quick(), rules=[rule], conditions=conditions, episodes=2, **options)
        return [row.success for row in result.episodes]

    with pytest.raises(PolicyEvalError, match=r"succeeded after 0.6 s, .* from 0.41 to 0.61 s.*between="):
        outcomes(0.41)
    assert outcomes(0.4) == outcomes(0.41, set={"push": 0}) == [True, True]
    assert outcomes(0.41, succeeds=False) == [False, False]
