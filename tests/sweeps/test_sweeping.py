"""What a sweep runs, through `evaluate()`."""

import csv
import itertools
import json

import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint
from sweep_toys import ALL_THREE, LIFT, LOAD, Lift, configure, lifted, strong, weak

from pytest_policyeval import GateFailed, GymTask, PolicyEvalError, evaluate, vary
from pytest_policyeval.schema.conditions.sweep import AskedSweep, plan_sweep


def run(gate=(), task=LIFT, **options):
    defaults = {"rules": lifted, "conditions": LOAD, "episodes": 20, "batch": 20, "record": 0, "spot_check": False}
    return evaluate(weak, task, gates=gate, **(defaults | options))


def swept(*arguments, options=None, **keywords):
    """Return a sweep that ran in a gate, as the finished evaluation gives it."""

    def gate(evaluation):
        evaluation.sweep(*arguments, **keywords)

    return run(gate, **(options or {})).sweep(*arguments, **keywords)


def counts(sweep):
    return {value: rate.count for value, rate in sweep.success.items()}


def test_each_value_runs_the_same_seeds_on_both_sides():
    sweep = swept("load", [30, 0, 10, 25], episodes=100, options={"compare": strong})
    assert sweep.values == (0, 10, 25, 30)
    assert (counts(sweep), counts(sweep.baseline)) == (
        {0: 100, 10: 90, 25: 75, 30: 70},
        {0: 100, 10: 100, 25: 95, 30: 90},
    )
    assert (sweep.success[25].low, sweep.success[25].high) == pytest.approx(
        proportion_confint(75, 100, method="wilson")
    )
    assert sweep.metrics["total_reward"][25].values.tolist() == [seed - 25 for seed in range(100)]
    assert (sweep.envelope(0.9), sweep.baseline.envelope(0.9), sweep.baseline.baseline) == ((0, 10), (0, 30), None)
    assert 7 not in sweep.success
    with pytest.raises(PolicyEvalError, match=r"no success rate at 7\. It has: 0\.0, 10\.0"):
        sweep.success[7]


def test_the_other_conditions_are_nominal_or_drawn_unless_the_run_fixes_them():
    options = {"conditions": ALL_THREE}
    assert counts(swept("load", [0, 5], options=options)) == {0: 20, 5: 15}
    fixed = options | {"set": {"ground": "sand", "load": 3}}
    assert counts(swept("load", [0, 5], options=fixed)) == {0: 10, 5: 5}
    drawn = [row.conditions for row in run(**options).episodes]
    rewards = [seed - 5 - each["extra"] - 10 * (each["ground"] == "sand") for seed, each in enumerate(drawn)]
    sampled = swept("load", [0, 5], others="sampled", options=options)
    assert sampled.metrics["total_reward"][5].values.tolist() == rewards


@pytest.mark.parametrize(
    ("condition", "span", "values"),
    [
        (vary.Real(0.5, 1.2, nominal=1), None, (0.5, 0.57, 0.64, 0.71, 0.78, 0.85, 0.92, 0.99, 1.06, 1.13, 1.2)),
        (vary.Real(0, 1), "-0.3:0.7:11", (-0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)),
        (vary.Real(1, 10, nominal=1, log=True), "0.01:100:5", (0.01, 0.1, 1, 10, 100)),
        (vary.ActionDelay(0, 3), None, (0, 1, 2, 3)),
        (vary.Choice([3, 1, 2]), None, (1, 2, 3)),
        (vary.Choice(["stone", "sand"]), None, ("stone", "sand")),
    ],
)
def test_the_values_of_a_range(condition, span, values):
    assert AskedSweep("x", span).plan({"x": condition}, 10, "sweep").values == values


def test_a_value_is_the_number_that_was_meant_whatever_its_last_bit():
    plan = plan_sweep(LOAD, "load", [*np.arange(-0.3, 0.35, 0.1), 1 / 3], 10)
    assert plan.values == (-0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3, 1 / 3)
    assert plan.find(0.1 * 3) == 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.sweep("lode"), "no condition 'lode' to sweep.*'load'"),
        (lambda it: it.sweep("load", []), "has no values"),
        (lambda it: it.sweep("load", 5), "takes a list of values"),
        (lambda it: it.sweep("load", [0, np.nan]), "a swept value of load must be a finite number"),
        (lambda it: it.sweep("extra", [0, 0.5]), "must be a whole number"),
        (lambda it: it.sweep("ground", ["ice"]), "must be one of 'stone', 'sand'"),
        (lambda it: it.sweep("load", itertools.count()), "over 1,000 values"),
        (lambda it: it.sweep("load", episodes=0), "the episodes at each value of load must be"),
        (lambda it: it.sweep("load", others="drawn"), '"nominal" or "sampled"'),
        (lambda it: it.sweep("load", [0, 5]).require_success(90), "must be a rate"),
        (lambda it: it.sweep("load", [0, 5]).require_success(0.5, within=(0, 8)), "ends at 8, where load was not"),
        (lambda it: it.sweep("load", [0, 5]).require_success(0.5, within=(5, 0)), "holds no value"),
        (lambda it: it.sweep("load", [0, 5]).require_success(0.5, within=5), "two swept values"),
        (lambda it: it.sweep("load", [0, 5]).require_not_worse(), "no baseline"),
        (lambda it: it.sweep("ground").envelope(0.5), "strings, which have no order"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(PolicyEvalError, match=message):
        run(call, conditions=ALL_THREE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lode", "sweep names 'lode', which is no condition"),
        ("load=0:10", "NAME or NAME=LOW:HIGH:COUNT"),
        ("load=5:0:3", "LOW of load in sweep must be below HIGH"),
        ("load=0:x:3", "must be a finite number, not 'x'"),
        ("load=0:5:1", "COUNT of load in sweep must be a whole number from 2"),
        ("ground=0:1:2", "is a choice"),
    ],
)
def test_a_bad_request_is_refused(text, message):
    with pytest.raises(PolicyEvalError, match=message):
        run(sweep=[text], conditions=ALL_THREE)


def test_a_finished_evaluation_has_only_the_sweeps_that_ran():
    evaluation = run(sweep="load=0:10:3")
    assert counts(evaluation.sweep("load", [0, 5, 10])) == {0: 20, 5: 15, 10: 10}
    with pytest.raises(PolicyEvalError, match=r"did not run in evaluate\(\).*gates="):
        evaluation.sweep("load")


def test_a_sweep_that_changes_no_episode_is_refused_even_without_a_gate():
    def with_slack(env, conditions):
        configure(env, {"load": max(0, conditions["load"] - 5)})

    task = GymTask(Lift, configure=with_slack)
    with pytest.raises(PolicyEvalError, match="all 3 values of load gave the same episodes"):
        run(lambda it: it.sweep("load", [0, 2, 4]).require_success(0.9), task)
    with pytest.raises(PolicyEvalError, match="all 3 values of load gave the same episodes"):
        run(task=task, sweep="load=0:4:3")


def test_a_simulation_that_diverges_is_a_miss_and_a_notice():
    with pytest.warns(UserWarning, match="sweep of load.*simulation problem in 20 episodes, at 1000 kg"):
        sweep = swept("load", [0, 1000])
    assert (counts(sweep), list(sweep.metrics["total_reward"])) == ({0: 20, 1000: 0}, [0])


@pytest.mark.filterwarnings("ignore:.*(distinct episode|stored start)")
def test_stored_starts_that_run_again_prove_no_more():
    def place(env, start):
        env.unwrapped.episode_seed = int(start)
        return env.unwrapped.observe()

    def prove(episodes):
        gate = lambda it: it.sweep("load", [0, 5], episodes=episodes).require_success(0.9, proven=True)  # noqa: E731
        return run(gate, GymTask(Lift, configure=configure, starts=list(range(50, 70)), set_start=place))

    # 40 distinct successes would prove 91.1%, and 20 prove 0.025 ** (1 / 20).
    with pytest.raises(GateFailed, match=r"Undecided.*bound is 83\.1%. Only 20 of the 40.*repeat the stored starts"):
        prove(40)
    with pytest.raises(PolicyEvalError, match="60 episodes of Lift with load at 0 kg were 20 distinct"):
        prove(60)


def test_a_failed_gate_names_the_keywords_that_run_a_failure_again():
    with pytest.raises(GateFailed, match="With load at 5 kg") as failure:
        run(lambda it: it.sweep("load", [0, 5, 9], episodes=30).require_success(0.9))
    assert str(failure.value).endswith("give evaluate() out= and set={'load': 5.0}, episodes=30, record=[0].")
    assert run(set={"load": 5.0}, episodes=30).episodes[0].total_reward == -5


def test_swept_episodes_are_in_none_of_the_evaluations_own_results(tmp_path):
    def decided_early(evaluation):
        evaluation.require_success(0.2)

    def sweeps(evaluation):
        evaluation.sweep("load", [0, 50]).envelope(0.9)

    found = {}
    for name, gates in (("plain", [decided_early]), ("swept", [sweeps, decided_early])):
        run(gates, episodes=100, early_stop=True, out=tmp_path / name)
        (report,) = json.loads((tmp_path / name / "report.json").read_text())["evaluations"]
        del report["result"]["cost"]
        found[name] = (report["result"], report["stopped_early"], (tmp_path / name / "episodes.csv").read_bytes())
    assert found["plain"] == found["swept"]
    assert report["stopped_early"]
    with open(tmp_path / "swept" / "explored.csv", newline="") as file:
        rows = [(row["source"], row["condition:load"], row["seed"], row["success"]) for row in csv.DictReader(file)]
    expected = itertools.product((0.0, 50.0), range(100))
    assert rows == [("sweep:load", str(load), str(seed), str(seed >= load).lower()) for load, seed in expected]


def test_explored_episodes_do_not_outlive_their_run(tmp_path):
    run(sweep="load=0:5:2", out=tmp_path)
    assert (tmp_path / "explored.csv").exists()
    with pytest.raises(PolicyEvalError):
        run(lambda it: it.sweep("lode"), out=tmp_path)
    assert [path.name for path in tmp_path.glob("explored*")] == ["explored.csv.stale"]
    run(out=tmp_path)
    assert list(tmp_path.glob("explored*")) == []


@pytest.mark.filterwarnings("ignore:.*distinct episode")
def test_a_loss_that_rests_on_copies_still_fails_and_is_called_approximate():
    class OneStart(Lift):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=0)

    task = GymTask(OneStart, configure=configure)
    with pytest.raises(GateFailed, match=r"worse than .* at 5 kg.*approximate: it rests on episodes that are copies"):
        run(lambda it: it.sweep("load", [0, 5]).require_not_worse(), task, compare=strong)
