"""Episode metrics, against reference values, MuJoCo's own contact forces and cases worked by hand."""

import json

import gymnasium
import mujoco
import numpy as np
import pytest
from toys import Counter, Slider

from pytest_policyeval import GateFailed, GymTask, MujocoTask, PolicyEvalError, evaluate, placements
from pytest_policyeval.metrics.builtin import before_verdict
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.stats.paired.sign_flip import sign_flip_test

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_motion_metrics_match_the_reference(reference_data):
    def s(u):
        u = np.clip(u, 0, 1)
        return 10 * u**3 - 15 * u**4 + 6 * u**5

    for case in json.loads((reference_data / "motion-metrics.json").read_text())["trajectories"]:
        t = np.arange(round(case["duration_s"] / case["dt"]) + 1) * case["dt"]
        positions = np.zeros((len(t), 3))
        for axis, _, formula in (part.partition("=") for part in case["formula"].split(", ")):
            positions[:, "xyz".index(axis)] = eval(formula, {"t": t, "s": s, "sin": np.sin, "cos": np.cos, "pi": np.pi})
        expected = {name: value for name, value in case["sampled"].items() if value is not None}
        assert before_verdict(Trajectory(positions), case["dt"]) == pytest.approx(expected, abs=2e-6), case["name"]


DROP = """
<mujoco><worldbody>
  <geom type="plane" size="5 5 1"/>
  <body name="robot" pos="0 0 0.3">
    <freejoint/><geom type="box" size="0.1 0.1 0.1"/>
    <body pos="0.2 0 0"><joint name="wrist"/><geom size="0.06"/><site name="hand"/></body>
  </body>
  <body name="anvil" pos="2 0 0.8"><freejoint/><geom size="0.2" mass="500"/></body>
</worldbody><actuator><motor joint="wrist"/></actuator><sensor><jointpos joint="wrist"/></sensor></mujoco>
"""


@pytest.mark.parametrize(("stepwise", "integrator"), [(False, "Euler"), (True, "implicitfast"), (False, "RK4")])
def test_peak_force_and_path_match_plain_mujoco_at_every_substep(stepwise, integrator):
    xml = DROP.replace("<mujoco>", f'<mujoco><option integrator="{integrator}"/>')

    class Drop(MujocoTask):
        model = mujoco.MjSpec.from_string(xml)
        substeps, time_limit, robot, tracked = 20, 0.6, "robot", "hand"

        def reset(self, sim):
            sim.qvel[:, :6] = sim.rng.uniform(-2, 2, 6)

        def observe(self, sim):
            assert sim.sensordata.shape == (sim.batch, 1)
            return sim.qpos

        if stepwise:

            def substep(self, sim):
                pass

    model, force = mujoco.MjModel.from_xml_string(xml), np.zeros(6)
    for row in evaluate("noop", Drop(), episodes=6, batch=8).episodes:
        data, peak, places = mujoco.MjData(model), 0, []
        data.qvel[:6] = np.random.default_rng(row.seed).uniform(-2, 2, 6)
        for substep in range(301):
            mujoco.mj_forward(model, data)
            places += [data.site("hand").xpos.copy()] if substep % 20 == 0 else []
            for index in range(data.ncon if substep < 300 else 0):
                if model.body("robot").id in model.body_rootid[model.geom_bodyid[data.contact[index].geom]]:
                    mujoco.mj_contactForce(model, data, index, force)
                    peak = max(peak, force[0])
            mujoco.mj_step(model, data)
        assert row.metrics["max_contact_force_n"] == pytest.approx(peak, rel=1e-9)
        assert row.metrics["path_length_m"] == pytest.approx(np.linalg.norm(np.diff(places, axis=0), axis=1).sum())
        assert peak > 10


class Detour(MujocoTask):
    """Goes 3 m east and then north, a metre a second. The goal is 5 m away at (3, 4); odd episodes stop 2 m short."""

    model = mujoco.MjSpec.from_string(
        '<mujoco><option timestep="1"/><worldbody><body name="car" mocap="true"/></worldbody></mujoco>'
    )
    time_limit, tracked, action_size = 7, "car", 1

    def act(self, sim, action):
        step, odd = sim.step + 1, np.array(sim.seeds) % 2
        sim.mocap_pos[:, 0, 0], sim.mocap_pos[:, 0, 1] = min(step, 3), np.clip(step - 3, 0, 4 - 2 * odd)
        sim.mocap_quat[:, 0] = [1, 0, 0, 0] if step <= 3 else [0.5**0.5, 0, 0, 0.5**0.5]

    def observe(self, sim):
        return sim.mocap_pos[:, 0]

    def signals(self, sim):
        return {"y": sim.mocap_pos[:, 0, 1]}

    def route(self, sim):
        return {"goal": [3, 4], "radius": 0.1, "length": 5, "turning": 0.5}

    def stages(self, sim):
        x, y, _ = sim.mocap_pos[:, 0].T
        return {"corner": x == 3, "north": y >= 2, "passed early or arrived": (x == 1) | (y == 4)}

    def safety_events(self, sim):
        return {"kerb": (np.array(sim.seeds) >= 2) & (sim.step in (2, 5)), "never": np.zeros(sim.batch, bool)}

    def vetoed(self, sim):
        return np.array(sim.seeds) == 4

    def colliding(self, sim):
        return np.full(sim.batch, sim.step in (1, 2, 5))


def arrives(episode):
    episode.check("arrived", episode.metrics["arrived"])
    episode.metric("north", episode.final["y"], better="higher")


def test_navigation_and_stages_worked_by_hand():
    rows = evaluate("noop", Detour(), rules=[arrives], episodes=4).episodes
    solved, short = (
        {k: v for k, v in row.metrics.items() if k not in ("avg_jerk", "smoothness_sparc")} for row in rows[:2]
    )
    turned = np.pi / 2 - 0.5
    assert solved == pytest.approx(
        {"progress": 1, "path_length_m": 7, "arrived": 1, "time_to_target_s": 7, "spl": 5 / 7, "soft_spl": 5 / 7}
        | {"path_ratio": 7 / 5, "excess_turning_rad_per_m": turned / 7, "collisions": 2, "safety_events": 0}
        | {"execution_time_s": 7, "execution_speed": 3 * 60 / 7, "excellent": 1, "north": 4}
    )
    assert short == pytest.approx(
        {"progress": 2 / 3, "path_length_m": 5, "arrived": 0, "spl": 0, "soft_spl": 1 - 1.9 / 5, "path_ratio": 1}
        | {"excess_turning_rad_per_m": turned / 5, "collisions": 2, "safety_events": 0, "safe_failure": 1, "north": 2}
    )
    assert (rows[2].metrics["safety_events"], rows[2].metrics["excellent"], rows[3].metrics["safe_failure"]) == (
        1,
        0,
        0,
    )


def test_a_vetoed_motion_is_not_excellent():
    class OnlyVetoes(Detour):
        safety_events = MujocoTask.safety_events

    values = evaluate("noop", OnlyVetoes(), rules=[arrives], episodes=5).metrics["excellent"].values
    np.testing.assert_equal(values, [1, np.nan, 1, np.nan, 0])


def test_an_episode_that_blew_up_scores_0_and_fails_a_gate_on_what_it_lacks():
    result = evaluate(
        lambda o: np.where(np.arange(len(o)) == 0, np.nan, 0)[:, None], Detour(), rules=[arrives], episodes=4
    )
    assert result.metrics["spl"].mean == pytest.approx(5 / 7 / 4)
    with pytest.raises(GateFailed, match="missing in episode 0"):
        result.require_metric("path_length_m", at_most=100)
    result.require_metric("path_length_m", at_most=100, allow_missing=True)
    result.require_metric("execution_time_s", at_most=7)
    with pytest.raises(
        GateFailed, match=r"mean north .* is 2\.667 .* the gate is at least 3\. Look at episodes 1, 3, 2"
    ):
        result.require_metric("north", at_least=3, allow_missing=True)


def test_declaring_metrics_changes_no_episode():
    class Measured(Slider):
        tracked = robot = "block"

    plain, measured = (evaluate("random", task, episodes=5).episodes for task in (Slider(), Measured()))
    assert [row.digest for row in plain] == [row.digest for row in measured]
    assert (plain[0].metrics, measured[0].metrics["max_contact_force_n"]) == ({}, 0)


def test_a_gymnasium_task_is_tracked_by_name_or_by_function():
    env = gymnasium.make("Hopper-v5", max_episode_steps=30)
    places, done = [(env.reset(seed=0), env.unwrapped.data.qpos[:2].copy())[1]], False
    while not done:
        done = any(env.step(np.zeros(3, np.float32))[2:4])
        places.append(env.unwrapped.data.qpos[:2].copy())
    for tracked in ("torso", lambda env, info: env.data.qpos[:2]):
        stages = lambda env, info: {"began": True, "flew": env.data.qpos[1] > 9}  # noqa: E731
        (row,) = evaluate(
            "noop", GymTask("Hopper-v5", max_steps=30, tracked=tracked, stages=stages), episodes=1
        ).episodes
        assert row.metrics["path_length_m"] == pytest.approx(np.linalg.norm(np.diff(places, axis=0), axis=1).sum())
        assert row.metrics["progress"] == 0.5


def constant(value):
    return lambda observation: np.full((len(observation), 1), value)


def test_a_metric_is_compared_in_its_own_direction():
    def rule(episode):
        episode.metric("effort", episode.total_reward, better="lower")
        episode.metric("aimless", 1)

    result = evaluate(constant(0.5), GymTask(Counter), rules=[rule], compare=constant(0.25), episodes=8)
    more, less = result.compare(metric="total_reward"), result.compare(metric="effort")
    assert (more.verdict, more.improved, less.verdict, less.regressed) == (
        "better",
        tuple(range(8)),
        "worse",
        tuple(range(8)),
    )
    assert (less.difference, less.low, less.high, less.p_value) == (1.25, 1.25, 1.25, 2 / 2**8)
    result.require_better(metric="total_reward")
    with pytest.raises(GateFailed, match=r"worse than .* effort 2\.5 against 1\.25 in 8 episodes"):
        result.require_not_worse(metric="effort")
    for name in ("aimless", "steps"):
        with pytest.raises(PolicyEvalError, match="is not known whether more"):
            result.require_not_worse(metric=name)


def test_metrics_of_solved_episodes_are_compared_where_both_solved():
    result = evaluate("noop", Detour(), rules=[arrives], compare="random", episodes=10)
    assert result.compare(metric="execution_time_s").pairs == 5
    with pytest.raises(PolicyEvalError, match="5 episodes in which both sides have execution_time_s"):
        result.require_not_worse(metric="execution_time_s")


def test_the_sign_flip_test_matches_the_reference(reference_data):
    for case in json.loads((reference_data / "statistics.json").read_text())["sign_flip"]["cases"]:
        test = sign_flip_test(np.array(case["differences"], float))
        expected = (case["low"], case["high"], min(1, 2 * min(case["p_greater"], case["p_less"])))
        assert (test.low, test.high, test.p_value) == pytest.approx(expected, abs=1e-9), case


def test_the_sign_flip_interval_is_near_the_t_interval_for_many_normal_differences():
    differences = np.random.default_rng(0).normal(0.1, 1, 400)
    test, half = sign_flip_test(differences), 1.966 * differences.std(ddof=1) / 20
    assert (test.low, test.high) == pytest.approx((differences.mean() - half, differences.mean() + half), abs=0.005)


@pytest.mark.parametrize(
    ("members", "rule", "message"),
    [
        ({"tracked": "blok"}, None, "There are: 'world', 'block'"),
        ({"robot": "blok"}, None, "The bodies: 'block'"),
        ({"route": lambda self, sim: {}}, None, "needs tracked"),
        ({"stages": lambda self, sim: {"far": sim.qpos[:, 0]}}, None, "a boolean for each episode"),
        ({}, lambda episode: episode.metric("spl", 1), "not a built-in"),
        ({}, lambda episode: episode.metric("x", episode.trace["x"]), "needs one number"),
        ({}, lambda episode: episode.metric("x", 1, better="more"), "higher"),
        ({}, lambda episode: episode.metrics["path_length_m"], "no metric 'path_length_m'"),
    ],
)
def test_a_wrong_declaration_says_what_to_write(members, rule, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate("noop", type("Wrong", (Slider,), members)(), rules=[rule] if rule else [], episodes=2)


def test_placements_lie_where_their_split_says():
    five = np.array([(0, 0), (0.02, 0.02), (0.02, -0.02), (-0.02, 0.02), (-0.02, -0.02)])
    nominal, inside, outside = (placements(range(500), s)[:, 0] for s in ("nominal", "interpolation", "extrapolation"))
    assert set(map(tuple, nominal)) == set(map(tuple, five))
    assert abs(inside).max() <= 0.02
    assert 0.005 < np.linalg.norm(inside[:, None] - five, axis=2).min() < 0.0055
    distances = np.linalg.norm(outside, axis=1)
    assert (distances.min(), distances.max()) == pytest.approx((0.03, 0.06), abs=5e-4)
    assert len({(x > 0, y > 0) for x, y in outside}) == 4
    np.testing.assert_array_equal(placements([7], "extrapolation")[0, 0], outside[7])


def test_a_placement_that_collides_is_drawn_again_or_is_an_error():
    apart = placements(range(50), "extrapolation", objects=2, collides=lambda xy: np.linalg.norm(xy[0] - xy[1]) < 0.08)
    assert np.linalg.norm(apart[:, 0] - apart[:, 1], axis=1).min() >= 0.08
    with pytest.raises(PolicyEvalError, match="in a row collided"):
        placements([0], "nominal", collides=lambda xy: True)


def test_a_motion_that_could_not_be_measured_fails_a_gate_on_jerk():
    task = GymTask(Counter, dt=0.1, tracked=lambda env, info: [np.nan if env.episode_seed == env.t == 1 else env.t, 0])
    with pytest.raises(GateFailed, match="missing in episode 1;"):
        evaluate("noop", task, episodes=3).require_metric("avg_jerk", at_most=1)


def test_a_policy_that_always_or_never_succeeds_gets_a_verdict_and_not_an_error():
    def forward(episode):
        assert episode.total_reward > 0

    task = GymTask(Counter, dt=0.1, safety_events=lambda env, info: {"bump": False})
    perfect, hopeless = (
        evaluate(constant(a), task, rules=[forward], compare=constant(-a), episodes=8) for a in (1, -1)
    )
    perfect.require_metric("safe_failure", at_least=0.9)
    perfect.require_not_worse(metric="safe_failure")
    with pytest.raises(GateFailed, match=r"No episode of .* has execution_time_s"):
        hopeless.require_not_worse(metric="execution_time_s")


def test_the_contact_force_is_one_points_and_not_the_sum_over_a_foot():
    class Stands(MujocoTask):
        model = mujoco.MjSpec.from_string(
            """<mujoco><option gravity="0 0 -10"/><worldbody><geom type="plane" size="1 1 1"/>
            <body name="foot" pos="0 0 0.0499"><freejoint/><geom type="box" size="0.1 0.1 0.05" mass="80"/></body>
            </worldbody></mujoco>"""
        )
        robot, time_limit = "foot", 0.5

        def observe(self, sim):
            return sim.qpos

    (row,) = evaluate("noop", Stands(), episodes=1).episodes
    assert row.metrics["max_contact_force_n"] == pytest.approx(80 * 10 / 4, rel=0.05)
