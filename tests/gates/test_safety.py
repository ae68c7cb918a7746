"""Margins, certificates and adversaries."""

import json
import math
from importlib.resources import files
from xml.etree import ElementTree

import jsonschema
import mujoco
import numpy as np
import pytest
import torch
from toys import SLIDER, Counter, Slider

from pytest_policyeval import GateFailed, GymTask, MujocoTask, PerEpisode, PolicyEvalError, TensorTask, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*(simulation problem|distinct episode)")

# For the episode of each seed: g, then l, after each of three steps.
SCRIPTS = {
    "stays safe and reaches": ([1, 1, 1], [-1, 1, -1]),
    "touches both boundaries": ([0, 0, 0], [-1, -1, 0]),
    "never reaches": ([1, 1, 1], [-1, -1, -1]),
    "reaches, then violates": ([1, 1, -1], [1, -1, -1]),
    "does both on one step": ([1, -1e-9, 1], [-1, 1, -1]),
    "violates, then reaches": ([-1, 1, 1], [-1, -1, 1]),
    "has a NaN margin": ([1, math.nan, 1], [1, 1, 1]),
    "has a NaN target": ([1, 1, 1], [1, 1, math.nan]),
}
G, L = np.array(list(SCRIPTS.values()), float).transpose(1, 2, 0)


class ScriptedSlider(Slider):
    time_limit = 0.3

    def __init__(self, margins):
        self.given = margins

    def margins(self, sim):
        return self.given(G[sim.step - 1], L[sim.step - 1])


class ScriptedTensors:
    action_space = Counter.action_space

    def __init__(self, margins):
        self.given, self.t = margins, 0

    def reset(self):
        return torch.arange(8.0)[:, None]

    def step_tensor(self, action):
        g, target = torch.tensor(G[self.t % 3]), torch.tensor(L[self.t % 3])
        self.t += 1
        over = torch.full((8,), self.t % 3 == 0)
        return self.reset(), g, over, over, target if isinstance(self.given(g, target), tuple) else torch.zeros(8)


def scripted(kind, margins=lambda g, target: (g, target)):
    if kind == "mujoco":
        return ScriptedSlider(margins)
    if kind == "tensor":
        return TensorTask(lambda num_envs, seed, device: ScriptedTensors(margins))
    return GymTask(
        Counter, max_steps=3, margins=lambda env, info: margins(*(x[env.t - 1, env.episode_seed] for x in (G, L)))
    )


def run(task, policy="noop", **options):
    return evaluate(policy, task, **{"episodes": 8, "batch": 8, **options})


KINDS = pytest.mark.parametrize("kind", ["mujoco", "gym", "tensor"])


@KINDS
def test_with_no_rule_success_is_reaching_while_safe_throughout(kind):
    evaluation = run(scripted(kind))
    assert [row.safe for row in evaluation.episodes] == [True] * 3 + [False] * 5
    assert [row.success for row in evaluation.episodes] == [True] * 2 + [False] * 6
    assert [row.problem for row in evaluation.episodes] == [None] * 6 + ["a margin was not finite"] * 2
    assert (evaluation.safe.count, evaluation.safe.n, evaluation.metrics["reach_avoid"].mean) == (3, 8, 0.25)
    evaluation.require_safe(3 / 8)
    with pytest.raises(GateFailed, match=r"stayed safe in 3 of 8.*Look at episodes"):
        evaluation.require_safe(0.4)


@KINDS
def test_with_no_target_success_is_safety_and_reached_is_an_error(kind):
    task = scripted(kind, lambda g, target: g)
    evaluation = run(task)
    assert [row.number for row in evaluation.episodes if row.success] == [0, 1, 2, 7]
    assert "reach_avoid" not in evaluation.metrics
    with pytest.raises(PolicyEvalError, match="no target to reach"):
        run(task, rules=lambda episode: episode.check("reached", episode.reached) and None)


@KINDS
def test_a_rule_decides_success_and_leaves_the_safe_rate_alone(kind):
    def reaches(episode):
        assert episode.safe == (episode.number < 3), "wrong"
        assert list(episode.trace["safety margin"]) == list(G[:, episode.number]), "wrong"
        episode.check("reached", episode.reached)

    evaluation = run(scripted(kind), rules=reaches)
    assert [row.number for row in evaluation.episodes if row.success] == [0, 1, 3, 4, 5]
    assert evaluation.safe.count == 3


@pytest.mark.parametrize("kind", ["mujoco", "gym"])
@pytest.mark.parametrize(
    "margins",
    [lambda g, t: g > 0, lambda g, t: None, lambda g, t: [g, t], lambda g, t: (g, t, t), lambda g, t: g[None]],
)
def test_margins_of_another_form_are_refused(kind, margins):
    with pytest.raises(PolicyEvalError, match=r"a margin is|must return g or"):
        run(scripted(kind, margins))


def test_without_margins_nothing_is_safe_by_default():
    with pytest.raises(PolicyEvalError, match="has no margins"):
        run(Slider()).require_safe(0)
    with pytest.raises(PolicyEvalError, match="has no margins"):
        run(Slider(), rules=lambda episode: episode.check("safe", episode.safe) and None)


class Braking(MujocoTask):
    """A double integrator that starts uniformly in 0 < x < 1, 0 < v < 1, and must not pass x = 1.

    Braking at 1 m/s^2 it stops after v^2 / 2, so a share of 1 - 1/6 of the starts is safe. With the speed set half a
    step back, MuJoCo's steps land exactly on that parabola.
    """

    model = mujoco.MjSpec.from_string(SLIDER)
    timestep, time_limit = 0.02, 1.1

    def reset(self, sim):
        self.start = sim.rng.uniform(0, 1, 2)
        sim.qpos[:], sim.qvel[:] = self.start[:, :1], self.start[:, 1:] + 0.01

    def observe(self, sim):
        return sim.xp.concat([sim.qpos, sim.qvel - 0.01], axis=1)

    def margins(self, sim):
        return 1 - sim.qpos[:, 0]


class Brakes:
    def __init__(self, believed_braking):
        self.believed = believed_braking

    def __call__(self, observation):
        return -np.ones((*observation.shape[:-1], 1))

    def value(self, observation):
        return 1 - observation[..., 0] - observation[..., 1] ** 2 / (2 * self.believed)


def test_the_exact_certificate_has_precision_1():
    evaluation = run(Braking(), Brakes(1), episodes=2000, batch=500)
    certificate = evaluation.certificate
    assert (certificate.precision.rate, certificate.false_safe.count) == (1, 0)
    assert evaluation.safe.low < 5 / 6 < evaluation.safe.high
    assert [each.success.rate for each in certificate.calibration] == [0] * 4 + [1] * 4
    assert sum(each.success.n for each in certificate.calibration) == 2000
    evaluation.require_precision(0.99, proven=True)


def test_an_optimistic_certificate_has_the_precision_that_the_geometry_predicts():
    # It certifies 1 - 1/24 of the starts, among them 1/6 - 1/24 that fail.
    evaluation = run(Braking(), Brakes(4), episodes=2000, batch=500)
    precision, false_safe = evaluation.certificate.precision, evaluation.certificate.false_safe
    assert precision.low < (5 / 6) / (23 / 24) < precision.high
    assert false_safe.low < (1 / 6 - 1 / 24) / (1 / 6) < false_safe.high
    with pytest.raises(GateFailed, match="certified"):
        evaluation.require_precision(0.95)


def test_a_policy_for_one_episode_has_a_value_too():
    batched, single = (run(Braking(), policy) for policy in (Brakes(2), PerEpisode(lambda task: Brakes(2))))
    starts = [np.random.default_rng(seed).uniform(0, 1, 2) for seed in range(8)]
    for evaluation in (batched, single):
        assert [row.value for row in evaluation.episodes] == pytest.approx([1 - x - v * v / 4 for x, v in starts])


def test_a_certificate_cannot_pass_by_saying_nothing():
    class Says(Brakes):
        def value(self, observation):
            return self.believed

    with pytest.raises(GateFailed, match="certified no episode"):
        run(Braking(), Says(-np.ones(8))).require_precision(0)
    with pytest.raises(GateFailed, match="not finite in episode 2"):
        run(Braking(), Says(np.array([1, 1, np.nan, 1, 1, 1, 1, 1]))).require_precision(0)
    with pytest.raises(PolicyEvalError, match="one number for each episode"):
        run(Braking(), Says(np.ones(8, bool)))
    with pytest.raises(PolicyEvalError, match="no value function"):
        run(Braking()).require_precision(0.5)


def test_reading_the_value_changes_no_episode():
    class Recurrent(torch.nn.Module):
        def reset(self):
            self.calls = 0

        def forward(self, observation):
            self.calls += 1
            return torch.rand(8, 1) / self.calls

    class Valued(Recurrent):
        def value(self, observation):
            return self(observation)

    plain, valued = (run(Braking(), policy()).episodes for policy in (Recurrent, Valued))
    assert [row.digest for row in plain] == [row.digest for row in valued]


@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3", "DQN", "TQC", "QRDQN", "RecurrentPPO"])
def test_stable_baselines_critics_are_the_value(name):
    import gymnasium
    import sb3_contrib
    import stable_baselines3

    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    env = "CartPole-v1" if "DQN" in name else "Pendulum-v1"
    small = {} if "PPO" in name else {"buffer_size": 10}
    model = algorithm("MlpLstmPolicy" if "Recurrent" in name else "MlpPolicy", env, seed=0, device="cpu", **small)
    model.save("agent.zip")
    start = gymnasium.make(env).reset(seed=1)[0][None]
    seen, action = torch.tensor(start), model.predict(start, deterministic=True)[0]
    network, memory = model.policy, torch.zeros(1, 1, 256)

    def critics():
        # The pendulum's actions run from -2 to 2, and critics take them scaled to 1.
        answers = network.critic(seen, torch.tensor(action) / 2)
        return answers if isinstance(answers, tuple) else answers[0]

    expected = {
        "PPO": lambda: network(seen)[1],
        "RecurrentPPO": lambda: network.predict_values(seen, (memory, memory), torch.ones(1)),
        "DQN": lambda: network.q_net(seen)[0, action[0]],
        "QRDQN": lambda: network.quantile_net(seen)[0, :, action[0]].mean(),
    }.get(name, lambda: min(q.mean() for q in critics()))
    with torch.no_grad():
        value = float(expected())
    for policy in (model, "agent.zip"):
        assert run(GymTask(env, max_steps=2), policy, episodes=2, batch=2).episodes[1].value == pytest.approx(
            value, 1e-4
        )


class Windy(Slider):
    """The adversary pushes with up to 2 N. An episode is unsafe once the block moves backwards."""

    disturbance_bounds = (-2, 2)

    def disturb(self, sim, action):
        sim.qfrc_applied[:] = action

    def margins(self, sim):
        return sim.qvel[:, 0]


def pushes(newtons):
    return lambda observation: np.full((len(observation), 1), newtons)


def final_speeds(task, policy, adversary):
    speeds = []
    run(task, policy, adversary=adversary, rules=lambda episode: speeds.append(episode.final["v"]))
    return np.array(speeds)


def test_the_adversary_is_applied_within_its_own_bounds():
    assert final_speeds(Windy(), pushes(1.0), pushes(-0.25)) == pytest.approx(0.75)
    assert final_speeds(Windy(), pushes(1.0), pushes(-5.0)) == pytest.approx(-1)
    assert final_speeds(Windy(), pushes(1.0), None) == pytest.approx(1)
    assert run(Windy(), adversary=pushes(np.nan)).episodes[0].problem == "the adversary's action was not finite"


def test_both_sides_meet_the_same_random_adversary_which_does_not_mirror_a_random_policy():
    wind = final_speeds(Windy(), "noop", "random")
    assert len(set(wind)) == 8
    assert final_speeds(Windy(), pushes(0.5), "random") == pytest.approx(wind + 0.5)
    assert final_speeds(Windy(), "random", "noop") != pytest.approx(wind / 2)


def test_an_adversary_in_a_gymnasium_environment():
    class Pushed(Counter):
        def outcome(self, action):
            return float(action[0] + self.wind), False, self.t == 5, {}

    task = GymTask(Pushed, disturb=lambda env, action: setattr(env, "wind", action.sum()), disturbance_size=3)
    evaluation = run(task, pushes(1.0), adversary=lambda observation: observation[:, [0, 0, 0]])
    assert [row.total_reward for row in evaluation.episodes] == [5 * (1 + 3 * seed) for seed in range(8)]


@KINDS
def test_an_adversary_that_the_task_does_not_take_is_an_error(kind):
    with pytest.raises(PolicyEvalError, match="takes no disturbance"):
        run(scripted(kind), adversary="random")


def test_a_disturbance_that_is_overwritten_is_an_error():
    class Lost(Slider):
        def disturb(self, sim, action):
            sim.ctrl += action

        def substep(self, sim):
            sim.ctrl[:] = 0.5

    class OnTheWorld(Slider):
        def disturb(self, sim, action):
            sim.xfrc_applied[:, 0, :1] = action

    def into_ctrl(env, action):
        env.data.ctrl[:] = action

    for task in (
        Lost(),
        OnTheWorld(),
        GymTask("InvertedPendulum-v5", disturb=into_ctrl, max_steps=5),
        TensorTask(lambda num_envs, seed, device: ScriptedTensors(lambda g, _: g), disturb=lambda env, action: None),
    ):
        with pytest.raises(PolicyEvalError, match="takes no notice of its adversary"):
            run(task, adversary="random")


def test_a_disturbance_that_begins_late_is_accepted():
    class Late(Slider):
        def disturb(self, sim, action):
            sim.qfrc_applied[:] = action * (sim.step >= 4)

    evaluation = run(Late(), adversary=pushes(1.0), rules=lambda episode: episode.metric("v", episode.final["v"]))
    assert evaluation.metrics["v"].mean == pytest.approx(Late.time_limit - 0.4)


def test_a_disturbance_that_the_policy_cannot_see_is_accepted():
    class Blind(Slider):
        def observe(self, sim):
            return 0 * sim.qpos**2

        def reward(self, sim):
            return 0

        def disturb(self, sim, action):
            sim.qfrc_applied[:] = action

    assert final_speeds(Blind(), "noop", pushes(1.0)) == pytest.approx(1)


def test_a_side_that_ends_before_the_disturbance_begins_is_no_sign_that_it_is_idle():
    class Late(Windy):
        def disturb(self, sim, action):
            sim.qfrc_applied[:] = action if sim.step >= 4 else 0

        def endings(self, sim):
            return {"backwards": sim.qvel[:, 0] < 0}

    evaluation = run(Late(), pushes(1.0), compare=pushes(-1.0), adversary="noop")
    assert (evaluation.safe.rate, evaluation.baseline.safe.rate) == (1, 0)


MATCH = """
import numpy as np
import pytest
from toys import *

class Windy(Slider):
    def disturb(self, sim, action):
        sim.qfrc_applied[:] = 2 * action

    def margins(self, sim):
        return sim.qvel[:, 0], sim.qvel[:, 0] - 0.5

class Sure(Solves):
    def value(self, observation):
        return np.where(self.seeds < 19, self.seeds + 1.0, -1.0)

def gale(observation):
    return -np.ones((len(observation), 1))

pytestmark = pytest.mark.policyeval(task={"a": Windy()}, episodes=20, policy=Sure(17), compare=solves_100)

def test_safe(evaluation):
    evaluation.require_safe(0.8)
"""


def test_every_report_has_the_rates_and_the_matrix(project):
    project.write("test_match.py", MATCH)
    run = project.run("--policy-adversary=noop", "--policy-adversary", "test_match:gale", "--require-success=0.5")
    assert run.code == 1
    report = project.report()
    jsonschema.validate(
        report, json.loads(files("pytest_policyeval.reports").joinpath("report.schema.json").read_text())
    )
    assert report["adversaries"] == [{"name": "a", "evaluations": ["a-vs-noop", "a-vs-gale"], "strongest": "a-vs-gale"}]
    assert report["suites"] == []
    calm, gale = report["evaluations"]
    assert [each["result"]["safe"]["count"] for each in (calm, gale)] == [17, 0]
    assert [each["tested"]["adversary"]["reference"] for each in (calm, gale)] == ["noop", "test_match:gale"]
    assert calm["baseline"]["violation_bound"] == pytest.approx(1 - 0.025 ** (1 / 20))
    certificate = calm["result"]["certificate"]
    assert [(certificate[key]["count"], certificate[key]["n"]) for key in ("precision", "false_safe")] == [
        (17, 19),
        (2, 3),
    ]
    phrases = ["stayed safe in 17 of 20", "violation rate is likely at most 16.9%", "precision: 17 of 19", "strongest"]
    assert run.says(*phrases)
    for name in ("summary.md", "report.html"):
        assert [phrase for phrase in phrases if phrase not in (project.results / name).read_text()] == []
    suite = ElementTree.parse(project.results / "junit.xml").find("testsuite")
    assert {each.get("name"): each.get("value") for each in suite.iter("property")}["reach_avoid"] == "17"
    rows = [row for row in project.rows() if (row["evaluation"], row["role"]) == ("a-vs-noop", "policy")]
    assert [float(row["metric:safe"]) for row in rows] == [1] * 17 + [0] * 3


def test_next_with_margins_and_no_rule(project):
    project.write("test_match.py", MATCH)
    run = project.run(
        "--policy-record=0", "--policy-early-stop", "--policy-adversary=noop", "--policy-adversary=random"
    )
    assert run.says("add a success_rule", "by rates that are only rough after an early stop")
    project.run("--policy-record=0", "--require-success=90%", "--fail-if-worse", "--policy-tolerance=5%")
    (step,) = project.evaluation()["next"]
    assert step["command"].startswith(
        "pytest test_match.py --require-success=90% --policy-tolerance=5% --fail-if-worse"
    )


def test_each_adversary_has_its_own_suite_and_replays_keep_it(project):
    several = MATCH.replace('{"a": Windy()}', '{"a": Windy(), "b": Windy()}, adversary=["noop", gale]')
    rule = "@pytest.mark.success_rule\ndef test_rule(episode):\n    assert episode.safe"
    project.write("test_match.py", several, rule, "def test_all(suite):\n    suite.require_success(0.5)")
    run = project.run()
    suites = {
        each["name"]: (each["result"]["succeeded"], each["gates"][0]["status"]) for each in project.report()["suites"]
    }
    assert suites == {"test_match suite vs noop": (34, "passed"), "test_match suite vs gale": (0, "failed")}
    command = next(words for words in run.commands() if "vs-gale-episode" in words[0] and "--pdb" not in words)
    assert project.run(*command).says("1 failed", "REPLAY a-vs-gale")


def test_unsafe_episodes_that_were_certified_are_recorded_first():
    from pytest_policyeval.recording.selection import choose

    evaluation = run(Braking(), Brakes(4), episodes=100, batch=100)
    starts = {seed: np.random.default_rng(seed).uniform(0, 1, 2) for seed in range(100)}
    believed = {seed: 1 - x - v * v / 8 for seed, (x, v) in starts.items() if x + v * v / 2 > 1 >= x + v * v / 8}
    chosen = choose({"policy": evaluation._pool.result}, len(believed) + 1)
    assert [row.number for _, row, _ in chosen[:-1]] == sorted(believed, key=believed.get, reverse=True)
    assert [reason for _, _, reason in chosen[-2:]] == ["unsafe, but certified", "failure"]
