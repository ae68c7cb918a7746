"""Declaring conditions, drawing them, and where their values go."""

import gymnasium
import numpy as np
import pytest
import scipy.stats
from toys import Counter, Slider, survives

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate, vary


class Thrown(Slider):
    """Starts at the speed that is the sum of its conditions."""

    def reset(self, sim):
        super().reset(sim)
        sim.qvel[:, 0] = sum(values for values in sim.conditions.values() if values.dtype.kind != "U")
        if "side" in sim.conditions:
            sim.qvel[:, 0] *= np.where(sim.conditions["side"] == "left", -1, 1)


SPEED = {"speed": vary.Real(0, 2, unit="m/s")}


def column(result, name):
    return [row.conditions[name] for row in result.episodes]


def test_draws_are_uniform_independent_and_within_their_ranges():
    conditions = {
        "a": vary.Real(-1, 3),
        "b": vary.Real(0.01, 100, nominal=1, log=True),
        "c": vary.Integer(-1, 2),
        "side": vary.Choice(["right", "left"]),
    }
    result = evaluate("noop", Thrown(), conditions=conditions, episodes=2000, batch=1000)
    a, b, c, side = (np.array(column(result, name)) for name in conditions)
    assert scipy.stats.kstest(a, scipy.stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(b, scipy.stats.loguniform(0.01, 100).cdf).pvalue > 0.01
    for values, levels in ((c, [-1, 0, 1, 2]), (side, ["left", "right"])):
        found, counts = np.unique(values, return_counts=True)
        assert (found.tolist(), scipy.stats.chisquare(counts).pvalue > 0.01) == (levels, True)
    own_draw = [np.random.default_rng(row.seed).uniform() for row in result.episodes]
    assert min(scipy.stats.spearmanr(a, other).pvalue for other in (b, c, own_draw)) > 0.01


def test_adding_a_condition_or_changing_the_width_moves_no_draw():
    def first_place(episode):
        episode.metric("x", episode.trace["x"][0] - 0.1 * episode.final["v"])

    one = evaluate("noop", Thrown(), conditions=SPEED, episodes=9, rules=first_place, compare="random")
    two = evaluate(
        "noop", Thrown(), conditions={"more": vary.Real(0, 1), **SPEED}, episodes=9, batch=2, rules=first_place
    )
    assert column(one, "speed") == column(two, "speed") == column(one.baseline, "speed")
    own_draws = [np.random.default_rng(seed).uniform() for seed in range(9)]
    assert np.allclose([one.metrics["x"].values, two.metrics["x"].values], own_draws)


def test_the_task_and_the_rules_read_the_episodes_own_value():
    def keeps_its_speed(episode):
        assert episode.final["v"] == episode.conditions["speed"]

    assert evaluate("noop", Thrown(), conditions=SPEED, episodes=7, batch=3, rules=keeps_its_speed).success.count == 7


class Pays(Counter):
    pay = 0

    def outcome(self, action):
        return self.pay, *super().outcome(action)[1:]


def set_pay(env, conditions):
    env.pay = conditions["speed"]


def set_pays(env, conditions):
    env.set_attr("pay", list(conditions["speed"]))


def paying(num_envs, seed, device):
    return gymnasium.vector.SyncVectorEnv([Pays] * num_envs)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(("kind", "env", "configure"), [(GymTask, Pays, set_pay), (TensorTask, paying, set_pays)])
def test_configure_gives_an_environment_its_values(kind, env, configure, reuse):
    result = evaluate("noop", kind(env, configure=configure, reuse=reuse), conditions=SPEED, episodes=5, batch=2)
    assert [row.total_reward for row in result.episodes] == pytest.approx(
        [5 * each for each in column(result, "speed")]
    )
    with pytest.raises(PolicyEvalError, match=f"Give {kind.__name__} a configure"):
        evaluate("noop", kind(env), conditions=SPEED)


def test_each_task_of_a_suite_may_have_its_own():
    tasks = {"thrown": Thrown(), "plain": Slider()}
    suite = evaluate("noop", tasks, conditions={"thrown": SPEED, "plain": {}}, set={"speed": 5}, episodes=2)
    assert [row.conditions for row in suite.episodes] == [{"speed": 5}] * 2 + [{}] * 2
    with pytest.raises(PolicyEvalError, match="but the tasks are 'thrown', 'plain'"):
        evaluate("noop", tasks, conditions={"thrown": SPEED})


def test_the_start_covers_only_values_that_are_not_nominal():
    class Late(Slider):
        def act(self, sim, action):
            sim.qvel[:, 0] = sim.conditions.get("speed", 0)

    def start(**options):
        return evaluate("noop", Late(), episodes=1, **options).episodes[0].start

    assert start() == start(conditions=SPEED, set={"speed": 0}) != start(conditions=SPEED, set={"speed": 1})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vary.Real(2, 1), "empty range"),
        (lambda: vary.Real(1, 2), "without 0.*nominal=1"),
        (lambda: vary.Real(0, np.inf), "finite number"),
        (lambda: vary.Real("0", 1), "finite number"),
        (lambda: vary.Real(0, 1, log=True), "above 0"),
        (lambda: vary.Integer(0, 1.5), "whole number"),
        (lambda: vary.Choice([]), "empty range"),
        (lambda: vary.Choice("ice"), "a list of values"),
        (lambda: vary.Choice({"ice", "sand"}), "a list of values"),
        (lambda: vary.Choice([1, "ice"]), "all be numbers"),
        (lambda: vary.Choice([1, 1.0]), "twice"),
        (lambda: vary.Choice([1, 2], nominal=3), "one of 1, 2"),
        (lambda: vary.Friction(-1, 1), "0 or more"),
        (lambda: vary.ActionDelay(0, 0.5), "whole number from 0 to 1,000"),
        (lambda: vary.ActionDelay(0, 1, initial="zero"), "initial must be"),
        (lambda: vary.ObservationNoise(0, 1, scale=[np.nan]), "scale must be"),
        (lambda: vary.Push(0, 10, 20), "name of a body"),
        (lambda: vary.Push("b", 0, 1, between=(2, 1)), "earliest and its latest"),
        (lambda: vary.Push("b", 0, 1, direction=(0, 0, 0)), "not zero"),
        (lambda: evaluate("noop", Thrown(), conditions=[vary.Real(0, 1)]), "a dict by name"),
        (lambda: evaluate("noop", Thrown(), conditions={"speed": (0, 1)}), "Make it with vary"),
        (lambda: evaluate("noop", Thrown(), conditions={"a=b": vary.Real(0, 1)}), "with no ="),
        (lambda: evaluate("noop", Thrown(), conditions=SPEED, set={"sped": 1}), "no condition. The run has: 'speed'"),
        (lambda: evaluate("noop", Thrown(), conditions=SPEED, set={"speed": "fast"}), "finite number"),
        (lambda: evaluate("noop", Thrown(), conditions={"speed": vary.Real(0, 0)}), "only value is the nominal"),
        (lambda: evaluate("noop", Slider(), conditions=SPEED), "never reads the condition 'speed'"),
        (lambda: evaluate("noop", TensorTask(paying), conditions={"f": vary.Friction(0, 1)}), "cannot reach"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(PolicyEvalError, match=message):
        make()


def test_a_condition_that_only_a_signal_echoes_changes_nothing():
    class Echoes(Slider):
        def signals(self, sim):
            return {"speed": sim.conditions["speed"]}

    with pytest.raises(PolicyEvalError, match=r"'speed' changes nothing in Echoes: at 0 to 2 m/s"):
        evaluate("noop", Echoes(), conditions=SPEED)


def test_a_condition_that_the_reset_overwrites_changes_nothing():
    class Forgets(Pays):
        def reset(self, **keywords):
            self.pay = 0
            return super().reset(**keywords)

    with pytest.raises(PolicyEvalError, match="nothing overwrites"):
        evaluate("noop", GymTask(Forgets, configure=set_pay), conditions=SPEED, episodes=4)


def test_a_condition_that_acts_only_with_another_is_accepted():
    result = evaluate("noop", Thrown(), conditions={**SPEED, "side": vary.Choice(["right", "left"])}, rules=survives)
    assert result.success.count == 100


TEST = """
import numpy as np, pytest
from toys import Slider
from pytest_policyeval import vary

class Thrown(Slider):
    def reset(self, sim):
        super().reset(sim)
        sim.qvel[:, 0] = sim.conditions["speed"] + (sim.conditions["<floor>"] == "=ice") / 100

conditions = {"speed": vary.Real(0, TOP, unit="m/s"), "<floor>": vary.Choice(["sand", "=ice"])}
pytestmark = pytest.mark.policyeval(task=Thrown(), policy="noop", conditions=conditions, batch=32)

@pytest.mark.success_rule
def test_is_slow(episode):
    episode.check("slow", episode.final["v"] < 1.5)
"""


def test_under_pytest_they_reach_the_files_the_cache_the_advice_and_replays(project):
    project.write("test_a.py", TEST.replace("TOP", "2"))
    run = project.run("--policy-cache=cache", "--policy-record=1")
    assert (run.code, run.says("speed 0 to 2 m/s, <floor> sand or =ice", "Failures go with speed above 1.")) == (
        0,
        True,
    )
    assert ["test_a.py", "--policy-sweep=speed"] in run.commands()
    rows, first = project.rows(), project.csv_bytes()
    assert {row["condition:<floor>"] for row in rows} == {"sand", "'=ice"}
    assert [row["success"] == "true" for row in rows] == [
        float(row["condition:speed"]) + 0.01 * ("ice" in row["condition:<floor>"]) < 1.5 for row in rows
    ]
    described = {"kind": "Real", "low": 0, "high": 2, "nominal": 0, "unit": "m/s", "log": False, "fixed": None}
    assert project.evaluation()["conditions"]["speed"] == described
    (recording,) = project.results.rglob("*.mcap")
    assert b"condition:speed" in recording.read_bytes()
    page = (project.results / "report.html").read_text()
    assert page.count('<path class="missed"') == sum(row["success"] == "false" for row in rows)
    assert "<floor>" not in page
    assert project.run("-n2", "--policy-record=1").code == 0
    assert project.csv_bytes() == first

    run = project.run("--policy-cache=cache", "--policy-set", "speed=3", "--policy-set=<floor>==ice")
    assert {(row["condition:speed"], row["success"]) for row in project.rows()} == {("3.0", "false")}
    replay = project.run(*run.commands()[0])
    assert (replay.code, replay.says("with speed = 3.0, <floor> = =ice")) == (1, True)
    assert project.run("--policy-set=sped=3").says("names 'sped', which is no condition")

    project.write("test_a.py", TEST.replace("TOP", "1"))
    assert project.run("--policy-cache=cache").code == 0
    assert {row["success"] for row in project.rows()} == {"true"}
