"""The warp engine, against MuJoCo's own C engine and against numbers worked out by hand."""

import copy
import shutil
import sys

import mujoco
import numpy as np
import pytest
import torch
from foxglove_schemas_protobuf.FrameTransforms_pb2 import FrameTransforms
from harness import ROOT
from mcap.reader import make_reader
from warp_toys import (
    LINKAGE,
    QUICK_COMPILING,
    Busy,
    Measured,
    Yard,
    cartpole,
    linear,
    push,
    read,
    traces,
    variant,
    yard,
)

from pytest_policyeval import PolicyEvalError, evaluate, placements
from pytest_policyeval.tasks.mujoco.warp.arrays import DeviceArrays

pytest.importorskip("warp")

CARTPOLE = ROOT / "examples/cartpole"

pytestmark = pytest.mark.filterwarnings("ignore:.*(simulation problem|distinct episode|task has changed)")


def test_cartpole_starts_alike_and_stays_within_a_thousandth_for_100_steps(warp):
    class Watched(cartpole()):
        start_range, start_speed, time_limit = np.array([0.5, 0.1]), 0.2, 2.0

        def reset(self, sim):
            super().reset(sim)
            self.start = sim.xp.asarray(self.observe(sim), copy=True)

        def signals(self, sim):
            return {"start": self.start, "state": self.observe(sim)}

    # Gains that hold the pole up.
    policy, sizes = linear(0.3, 4.5, 0.5, 1.0), {"episodes": 32, "batch": 32}
    expected, found = traces(Watched(), policy, **sizes), traces(Watched(), policy.to(warp["device"]), **sizes, **warp)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours["start"][0], theirs["start"][0].astype(np.float32))
        assert len(ours["state"]) == 100
        np.testing.assert_allclose(ours["state"], theirs["state"], atol=1e-3, rtol=0)


def test_cartpole_success_rates_agree(warp):
    def rate(**options):
        def lasts(episode):
            episode.check("lasted", episode.survived)

        task = variant(cartpole(), time_limit=1.0)
        return evaluate(CARTPOLE / "old.pt", task, rules=[lasts], episodes=128, batch=128, **options).success

    ours, theirs = rate(**warp), rate()
    assert 0.1 < theirs.rate < 0.99
    assert theirs.low < ours.rate < theirs.high


def test_a_pytest_run_with_an_adversary_is_quiet_and_records(project, warp):
    shutil.copy(ROOT / "tests/support/warp_toys.py", project.path)
    project.write("conftest.py", f"import warp\nvars(warp.config).update({QUICK_COMPILING})")
    project.write(
        "test_it.py",
        """
        import pytest
        from warp_toys import Yard, push

        class Gusty(Yard):
            def reset(self, sim):
                super().reset(sim)
                sim.qpos[:, 3] = 5

            def disturb(self, sim, action):
                sim.body("ball").xfrc_applied[:, :1] = action

        pytestmark = pytest.mark.policyeval(task=Gusty(), policy="noop", adversary=push, episodes=2, batch=4)

        @pytest.mark.success_rule
        def test_blown(episode):
            assert episode.final["qvel"][1] == pytest.approx(0.5 / 2 * 0.1, rel=1e-5)
        """,
    )
    flags = ("--policy-engine=warp", f"--policy-device={warp['device']}", "--policy-record=1")
    outcome = project.run(*flags, "--require-success=1", "-s")
    assert outcome.code == 0
    assert outcome.says(f"mujoco_warp ({warp['device']})")
    assert not any(word in outcome.output for word in ("Warp", "Module", "Kernel cache"))
    assert [each["kind"] for each in project.evaluation()["notices"]] == ["not repeatable"] * (warp["device"] != "cpu")
    # A recording is kept only if its replay had the digest of the judged episode.
    (row,) = [row for row in project.rows() if row["recording"].endswith(".mcap")]
    with open(project.results / row["recording"], "rb") as file:
        poses = [m for schema, _, m in make_reader(file).iter_messages() if schema.name == "foxglove.FrameTransforms"]
    heights = [
        next(
            each.translation.z
            for each in FrameTransforms.FromString(pose.data).transforms
            if "ball" in each.child_frame_id
        )
        for pose in poses
    ]
    # Euler steps of 5 ms in free fall.
    assert heights == pytest.approx([5 - 9.81 * 0.005**2 * n * (n + 1) / 2 for n in range(0, 21, 2)], abs=1e-5)


FIELDS = [
    *("xpos", "xmat", "ximat", "site_xmat", "geom_xmat", "cam_xmat", "sensordata", "cvel", "qfrc_bias", "ncon", "qacc"),
    *("actuator_force", "qfrc_constraint", "cfrc_ext", "cacc", "subtree_linvel", "energy", "time"),
]


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_is_the_rows_own_and_current_from_its_first_read(field, warp):
    model = yard().compile()
    shape = np.shape(getattr(mujoco.MjData(model), field))

    class Reads(Yard):
        time_limit = 0.04

        def signals(self, sim):
            return {"value": getattr(sim, field) if sim.step >= 3 else sim.xp.zeros((sim.batch, *shape))}

    for seed, trace in enumerate(traces(Reads(), **warp)):
        data = mujoco.MjData(model)
        data.qpos[0], data.ctrl = np.random.default_rng(seed).uniform(-1, 1), 0.5
        mujoco.mj_step(model, data, 4)
        for step in (2, 3):
            mujoco.mj_step(model, data, 2)
            now = copy.copy(data)
            for name in ("forward", "rnePostConstraint", "subtreeVel", "energyPos", "energyVel"):
                getattr(mujoco, f"mj_{name}")(model, now)
            expected = getattr(now, field)
            assert np.any(expected)
            np.testing.assert_allclose(trace["value"][step], expected, atol=1e-4 * np.abs(expected).max())


def test_reads_follow_writes_within_reset(warp):
    seen = {}

    def reset(self, sim):
        seen["keyframe"] = sim.site("tip").xpos[0].tolist()
        sim.qpos[:, 0] = 0
        seen["written"] = sim.site("tip").xpos[0].tolist()
        sim.body("ball").mass = np.arange(sim.batch) + 7.0
        seen["constant"] = sim.body("world").subtreemass[:, 0].tolist()
        sim.body("arm").pos[:, 2] = 2
        seen["moved"] = sim.sensor("tip").data[0].tolist()
        sim.geom("floor").pos[:, 2] = -sim.xp.arange(sim.batch)
        seen["static"] = sim.geom("floor").xpos[:, 2].tolist()
        sim.mocap_pos[:, 0, 1] = 3
        seen["mocap"] = sim.body("goal").xpos[0].tolist()

    evaluate("noop", variant(reset=reset, keyframe="raised"), episodes=1, batch=4, **warp)
    assert seen == {
        "keyframe": pytest.approx([0.4 * np.cos(1), 0, 1 + 0.4 * np.sin(1)]),
        "written": pytest.approx([0.4, 0, 1]),
        "constant": [8, 9, 10, 11],
        "moved": pytest.approx([0.4, 0, 2]),
        "static": [0, -1, -2, -3],
        "mocap": [2, 3, 0],
    }


def test_draws_are_those_of_the_cpu_engine(warp):
    class Draws(Yard):
        def signals(self, sim):
            return {
                "uniform": sim.rng.uniform(sim.asarray([0, 1]), 4),
                "normal": sim.rng.normal(size=3),
                "integers": sim.rng.integers(100),
                "placed": sim.asarray(placements(sim.seeds, "extrapolation")),
            }

    for ours, theirs in zip(traces(Draws(), **warp), traces(Draws()), strict=True):
        for name, values in theirs.items():
            np.testing.assert_array_equal(ours[name], values.astype(np.float32))


def test_each_episode_has_its_own_mass_and_gravity_and_each_batch_a_pristine_model(warp):
    class Thrown(Yard):
        def reset(self, sim):
            sim.qpos[:, 3] = 5
            sim.body("ball").mass *= sim.asarray(sim.seeds)[:, None] + 1
            sim.opt.gravity[:, 0] += sim.asarray(sim.seeds)
            sim.qfrc_applied[:, 1] += 6

    speeds = [trace["qvel"][-1, 1] for trace in traces(Thrown(), episodes=7, **warp)]
    assert speeds == pytest.approx([0.1 * (6 / (2 * (seed + 1)) + seed) for seed in range(7)], rel=1e-5)


def test_substep_runs_before_every_physics_step_with_float64_actions(warp):
    class Servo(Yard):
        substeps = 5

        def act(self, sim, action):
            self.target = action @ sim.asarray([[1.0]])

        def substep(self, sim):
            sim.ctrl = self.target - sim.site("tip").xpos[:, :1] - 0.1 * sim.qvel[:, :1]

    for ours, theirs in zip(traces(Servo(), **warp), traces(Servo()), strict=True):
        np.testing.assert_allclose(ours["qvel"][:, 0], theirs["qvel"][:, 0], atol=1e-5)


@pytest.mark.parametrize(("control", "clipped"), [(0.8, 0), (0.81, 10)])
def test_a_control_at_its_bound_is_not_clipped_for_being_rounded_up(control, clipped, warp):
    task = variant(act=lambda self, sim, action: setattr(sim, "ctrl", control))
    assert read(task, lambda episode: episode._outcome.clipped_steps, **warp) == [clipped] * 3


def test_time_does_not_drift(warp):
    # At 1000 s, float32 rounds each step of 5 ms by a thousandth of itself.
    task = variant(keyframe="raised", time_limit=2.0, signals=lambda self, sim: {"time": sim.time})
    assert traces(task, episodes=1, **warp)[0]["time"][-1] == 1002


def test_an_ended_rows_result_is_fixed_whatever_the_task_goes_on_writing(warp):
    class Teleports(Yard):
        def act(self, sim, action):
            sim.mocap_pos[:, 0, 0] = sim.step + 1
            sim.body("arm").pos[:, 1] = sim.step + 1

        def endings(self, sim):
            return {"done": sim.xp.arange(sim.batch) + 2 == sim.step}

        def reward(self, sim):
            return 1

        def signals(self, sim):
            return {"x": sim.mocap_pos[:, 0, 0], "qpos": sim.qpos}

    def rule(episode):
        last = episode.number + 2
        assert (episode.trace["x"].tolist(), episode.total_reward) == (list(range(1, last + 1)), last)
        assert episode.mj_data.body("arm").xpos.tolist() == [0, last, 1]
        assert episode.mj_data.body("goal").xpos[0] == last
        assert episode.mj_data.qpos.tolist() == episode.final["qpos"].tolist()
        assert episode.mj_data.time == pytest.approx(0.01 * last)

    assert evaluate("noop", Teleports(), rules=[rule], episodes=4, batch=4, **warp).success.count == 4


VARIED = [
    *("actuator_biasprm", "actuator_gainprm", "actuator_gear"),
    *("body_gravcomp", "body_inertia", "body_mass", "dof_armature", "dof_damping", "dof_frictionloss"),
    *("geom_friction", "geom_margin", "geom_pos", "geom_size", "geom_solimp", "geom_solref"),
    *("jnt_margin", "jnt_pos", "jnt_range", "jnt_solref", "jnt_stiffness"),
    *("tendon_armature", "tendon_damping", "tendon_frictionloss", "tendon_stiffness"),
]


@pytest.mark.slow
@pytest.mark.parametrize("field", VARIED)
def test_a_model_field_acts_on_its_own_row_as_on_the_cpu_engine(field, warp):
    class Varied(Yard):
        model, time_limit = mujoco.MjSpec.from_string(LINKAGE), 0.3
        varies = True

        def reset(self, sim):
            sim.qvel[:] = sim.asarray([0.5, 1, 1, 0.3, 0, 1, 0, 2])
            if self.varies:
                getattr(sim, field)[1] = 1.2 * getattr(sim, field)[1] + 0.02

    def speeds(task, **options):
        found = traces(task, lambda seen: np.full((len(seen), 2), 0.5), episodes=2, batch=2, **options)
        return np.array([trace["qvel"] for trace in found])

    expected = speeds(Varied())
    assert abs(expected - speeds(variant(Varied, varies=False))).max() > 0.02
    np.testing.assert_allclose(speeds(Varied(), **warp), expected, atol=1e-3, rtol=0)


def test_metrics_and_margins_are_those_of_the_cpu_engine(warp):
    def measured(episode):
        return {**episode.metrics, "safe": episode.safe, "reached": episode.reached}

    ours, theirs = read(Measured(), measured, episodes=4, **warp), read(Measured(), measured, episodes=4)
    assert {"max_contact_force_n", "path_length_m", "progress", "safety_events", "collisions"} <= theirs[0].keys()
    assert {episode["safe"] for episode in theirs} == {True, False}
    assert ours == [pytest.approx(episode, rel=5e-3, abs=1e-4) for episode in theirs]


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("qvel", 1e12, "velocity"),
        ("qpos", np.nan, "position"),
        ("ctrl", np.nan, "control"),
        ("qfrc_applied", 1e15, "acceleration"),
    ],
)
def test_divergence_ends_its_own_episode_and_leaves_the_others(field, value, problem, warp):
    class Diverges(Yard):
        def act(self, sim, action):
            sim.ctrl[:] = action
            if sim.step == 3:
                getattr(sim, field)[1] = value

    healthy, rows = (evaluate(push, task, episodes=3, batch=4, **warp).episodes for task in (Yard(), Diverges()))
    assert (rows[1].ending, rows[1].steps) == ("simulation problem", 4)
    assert rows[1].problem == f"MuJoCo met a huge or non-finite {problem}"
    assert [rows[0].digest, rows[2].digest] == [healthy[0].digest, healthy[2].digest]


def test_a_margin_that_is_not_finite_is_a_problem(warp):
    task = variant(margins=lambda self, sim: 1 / (sim.xp.arange(sim.batch) - 1.0))
    rows = evaluate(push, task, episodes=3, batch=4, **warp).episodes
    assert [row.problem for row in rows] == [None, "a margin was not finite", None]


class Lands(Yard):
    """One contact, with four constraints, from the fifth step on."""

    def reset(self, sim):
        sim.qpos[:, 3] = 0.11


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ('nconmax="1"', '1 contacts .*<size nconmax="16"/>'),
        # With no room at all, Warp itself lets the ball fall through the floor and reports nothing.
        ('nconmax="0"', '1 contacts .*<size nconmax="16"/>'),
        ('njmax="3"', '3 constraints .*<size njmax="16"/>'),
    ],
)
def test_an_overflow_is_an_error_that_says_how_to_make_room(size, message, warp):
    model = yard(f'<size {size}/><worldbody><geom type="plane" size="3 3 1"/></worldbody>')
    with pytest.raises(PolicyEvalError, match=f"the task Variant .* no result counts.*{message}"):
        evaluate(push, variant(Lands, model=model), episodes=3, batch=4, **warp)


def test_only_the_rows_that_count_can_overflow(warp):
    task = variant(Lands, model=yard('<size njmax="3"/>'), endings=lambda self, sim: {"soon": sim.time > 0.015})
    assert [row.steps for row in evaluate(push, task, episodes=3, batch=4, **warp).episodes] == [2] * 3


def writes(name, value):
    def reset(self, sim):
        setattr(sim.opt if name.startswith("opt.") else sim, name.removeprefix("opt."), value)

    return variant(reset=reset)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (variant(observe=lambda self, sim: np.concatenate([sim.qpos, sim.qvel], 1)), r"sim\.xp(?s:.*)np.concatenate"),
        (variant(reward=lambda self, sim: np.cos(sim.qpos[:, 0])), r"sim\.xp"),
        (variant(reward=lambda self, sim: sim.qpos[:, 0].copy()), "copy=True"),
        (variant(reward=lambda self, sim: sim.qpos[:, 0] + np.ones(4)), r"sim\.asarray"),
        (variant(reward=lambda self, sim: sim.xp.sum(sim.qpos)), "Sums need axis=1"),
        (variant(endings=lambda self, sim: {"far": sim.qpos > 1}), r"shape \(4, 8\), but must be a boolean"),
        (variant(reset=lambda self, sim: sim.model.body_mass.fill(2)), "wrote to sim.model"),
        (variant(reset=lambda self, sim: sim.qfrc_inverse), "Warp has no qfrc_inverse"),
        (writes("xpos", 0), "xpos is computed"),
        (writes("opt.timestep", 1), "timestep is computed or fixed"),
        (writes("geom_contype", 0), "one geom_contype for all episodes"),
        (writes("opt.wind", 1), "would ignore what the task wrote to opt.wind"),
        (writes("body_pos", 1), r"does not move the body 'goal'. Write sim.mocap_pos"),
        (variant(model=yard('<option solver="PGS"/>')), "Warp cannot run this model: mjSOL_PGS"),
    ],
)
def test_what_warp_cannot_do_is_refused_with_advice(task, message, warp):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", task, episodes=2, batch=4, **warp)


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "'cuda:99' is not available"), ("meta", "'meta'")])
def test_a_device_that_is_not_there_is_an_error(device, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", Yard(), engine="warp", device=device)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco_warp", None)
    with pytest.raises(PolicyEvalError, match=r"\[warp\] extra"):
        evaluate("noop", Yard(), engine="warp")


def test_new_arrays_are_made_on_the_simulations_device():
    arrays = DeviceArrays(torch.device("meta"))
    made = [arrays.xp.zeros(3), arrays.xp.arange(3), arrays.xp.asarray([1.0]), arrays.constant(np.ones(2))]
    assert {array.device.type for array in made} == {"meta"}


def test_pictures_are_those_of_the_cpu_engine(warp):
    class Looks(Yard):
        time_limit = 0.01

        def reset(self, sim):
            sim.qpos[:, 2] = sim.rng.uniform(-0.5, 0.5)
            sim.geom("ball").rgba[:, :3] = sim.rng.uniform(size=3)

        def signals(self, sim):
            return {"picture": sim.render("above", width=48, height=48)}

    ours, theirs = ([t["picture"].astype(int) for t in traces(Looks(), episodes=2, **each)] for each in (warp, {}))
    assert abs(theirs[0] - theirs[1]).max() > 20
    assert abs(np.array(ours) - theirs).max() <= 2


def test_numbers_mix_with_arrays_as_they_do_in_numpy(warp):
    def rewards(**options):
        return read(variant(Busy, time_limit=0.02), lambda episode: episode.total_reward, **options)

    assert rewards(**warp) == pytest.approx(rewards(), rel=1e-5)


def test_traces_past_the_budget_are_refused(warp):
    # 100,000 steps of 4 rows of 2,000 float32 numbers.
    task = variant(time_limit=1000, signals=lambda self, sim: {"scan": sim.xp.zeros((sim.batch, 2000))})
    with pytest.raises(PolicyEvalError, match=r"at step 1 .* 3\.0 GiB.*'scan', with 8,000 bytes.*batch to 2 or less"):
        evaluate("noop", task, episodes=4, batch=4, **warp)


def test_ignored_writes_to_the_model_are_noticed(warp):
    def reset(self, sim):
        sim.geom_friction[:, 0, 0] = 0.01
        sim.body_subtreemass[:] *= 2

    with pytest.warns(UserWarning, match="did not change the physics") as caught:
        evaluate(push, variant(Yard, reset=reset), episodes=1, batch=4, **warp)
    said = " ".join(str(each.message) for each in caught)
    assert "takes the larger friction" in said
    assert "body_subtreemass" in said
