"""Tolerances, proofs and the false-alarm budget."""

import re

import numpy as np
import pytest
from scipy import stats
from toys import RULE, Counter, Slider, Solves, survives

from pytest_policyeval import GateFailed, GymTask, PolicyEvalError, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*acted alike")


def forward(episode):
    episode.check("forward", episode.final["v"] > 0)
    episode.metric("speed", episode.final["v"] + episode.seed / 1000, better="higher")
    episode.metric("slip", episode.final["v"] < 0, better="lower")


def run(new, old=None, episodes=100):
    return evaluate(Solves(new), Slider(), compare=old and Solves(old), rules=forward, episodes=episodes, batch=100)


def test_a_drop_that_the_plain_gate_hides_does_not_pass_a_tolerance():
    evaluation = run(85, 90)
    evaluation.require_not_worse()
    # Five regressions and no improvement: a binomial count with one more, at the exact bound.
    drop = stats.beta.ppf(0.975, 6, 95)
    assert f"A drop of up to {int(drop * 100) + 1} points is still possible" in evaluation._verdicts[0].message
    evaluation.require_not_worse(tolerance=drop + 1e-6)
    with pytest.raises(
        GateFailed, match=r"Undecided: a loss of .* a fresh run of about \d+ episodes has an 80% chance"
    ):
        evaluation.require_not_worse(tolerance=drop - 1e-6)
    with pytest.raises(GateFailed, match="no number of episodes"):
        evaluation.require_not_worse(tolerance=0.05)


def test_a_clear_loss_that_is_shown_to_be_small_passes_its_tolerance():
    evaluation = run(80, 90)
    assert evaluation.compare().verdict == "worse"
    evaluation.require_not_worse(tolerance=0.2)
    with pytest.raises(GateFailed, match=r"^A loss of 15 points or more has not been ruled out.* is worse than"):
        evaluation.require_not_worse(tolerance=0.15)


def test_the_run_that_an_undecided_gate_asks_for_settles_it():
    with pytest.raises(GateFailed, match=r"--episodes=36 --policy-seed=\d{3}"):
        run(100, 100, 20).require_not_worse(tolerance=0.1)
    run(100, 100, 36).require_not_worse(tolerance=0.1)
    with pytest.raises(GateFailed, match=r"Undecided.*exact lower bound is 89.9%.*--episodes=36"):
        run(100, episodes=35).require_success(0.9, proven=True)
    run(100, episodes=36).require_success(0.9, proven=True)


def test_proven_uses_the_exact_bound():
    evaluation, low = run(87), stats.binomtest(87, 100).proportion_ci().low
    assert low < evaluation.success.low
    evaluation.require_success(low - 1e-9, proven=True)
    with pytest.raises(GateFailed, match="Undecided"):
        evaluation.require_success(low + 1e-9, proven=True)
    with pytest.raises(GateFailed, match=r"^(?!Undecided).*Look at episodes"):
        evaluation.require_success(0.9, proven=True)
    with pytest.raises(GateFailed, match="no number of episodes"):
        run(100).require_success(1, proven=True)


def test_a_tolerance_on_a_metric_is_in_its_units_and_its_direction():
    evaluation = run(90, 100)
    evaluation.require_not_worse(metric="speed", tolerance=0.4)
    evaluation.require_not_worse(metric="slip", tolerance=0.18)
    for metric, tolerance in (("speed", 0.25), ("slip", 0.17)):
        with pytest.raises(GateFailed, match="has not been ruled out"):
            evaluation.require_not_worse(metric=metric, tolerance=tolerance)


def test_a_few_episodes_with_no_event_prove_nothing_about_a_rare_one():
    evaluation = run(100, 100, episodes=20)
    with pytest.raises(GateFailed, match="Undecided"):
        evaluation.require_not_worse(metric="slip", tolerance=0.05)
    with pytest.raises(GateFailed, match=r"Undecided.*exact range is 0 to 0.168") as caught:
        evaluation.require_metric("slip", at_most=0.05, proven=True)
    run(1000, episodes=int(re.search(r"--episodes=(\d+)", str(caught.value))[1])).require_metric(
        "slip", at_most=0.05, proven=True
    )
    with pytest.raises(GateFailed, match="It takes 30 values"):
        evaluation.require_metric("speed", at_least=0, proven=True)


def test_a_proven_mean_needs_its_whole_range_inside():
    evaluation = run(75)
    evaluation.require_metric("speed", at_least=0.5)
    evaluation.require_metric("speed", at_least=0.3, at_most=0.8, proven=True)
    for limits in ({"at_least": 0.5}, {"at_most": 0.6}):
        with pytest.raises(GateFailed, match="Undecided"):
            evaluation.require_metric("speed", **limits, proven=True)


@pytest.mark.parametrize("tolerance", [0, 1, 5, -0.1, np.nan, True, "5%"])
def test_a_tolerance_that_means_nothing_is_refused(tolerance):
    with pytest.raises(PolicyEvalError, match="a tolerance must be"):
        run(9, 9, 10).require_not_worse(tolerance=tolerance)


@pytest.mark.filterwarnings("ignore")
def test_copies_of_one_episode_prove_nothing():
    class Same(Counter):
        def observe(self):
            return np.zeros(2)

    evaluation = evaluate("noop", GymTask(Same), compare="noop", rules=survives)
    for gate in (
        lambda: evaluation.require_success(0.5, proven=True),
        lambda: evaluation.require_metric("steps", at_least=1, proven=True),
        lambda: evaluation.require_not_worse(tolerance=0.5),
    ):
        with pytest.raises(PolicyEvalError, match="were 1 distinct episode"):
            gate()


def test_the_tolerance_flag_is_a_gate(project):
    project.write("test_eval.py", RULE)
    sides = "--policy=toys:solves_85", "--compare=toys:solves_87"
    assert project.run(*sides, "--policy-tolerance=10%").says("PASSED policy-tolerance: Any loss was shown to be less")
    run = project.run(*sides, "--policy-tolerance=0.05", "--fail-if-worse", "-k", "nothing")
    assert (run.code, [gate["status"] for gate in project.evaluation()["gates"]]) == (1, ["failed"])
    assert project.run(sides[0], "--policy-tolerance=0.05").says("--policy-tolerance needs a baseline")
    assert project.run(*sides, "--policy-tolerance=0").code == 2


def tasks(count, episodes, solved):
    return RULE.replace(
        "task=Slider(), episodes=100",
        f"task={{f't{{n}}': Shifted(n) for n in range({count})}}, episodes={episodes}, compare=solves_100, "
        f"policy={{f't{{n}}': Solves({solved}) for n in range({count})}}",
    ).replace(
        "pytestmark",
        "class Shifted(Slider):\n    def __init__(self, n):\n        self.timestep = 0.1 + n / 1000\n\npytestmark",
    )


def test_one_task_that_is_worse_alone_passes_with_a_notice_whatever_is_selected(project):
    # Seven regressions have p = 1/128: under 2.5%, but over a quarter of that.
    project.write(
        "test_eval.py", tasks(2, 20, "20 if n else 13"), "def test_gate(evaluation): evaluation.require_not_worse()"
    )
    for selection in ((), ("-k", "gate and t0")):
        run = project.run(*selection)
        evaluation = project.report()["evaluations"][0]
        assert (run.code, evaluation["comparison"]["verdict"]) == (0, "no clear difference")
        assert (evaluation["comparison"]["level"], evaluation["comparison"]["p_value"]) == pytest.approx(
            (0.025 / 4, 1 / 64)
        )
        assert [notice["kind"] for notice in evaluation["notices"]] == ["worse alone"]
        assert run.says("worse is tested at 0.625%")
    assert all("0.625%" in (project.results / name).read_text() for name in ("summary.md", "report.html"))


def test_a_small_loss_on_every_task_fails_the_pooled_gate(project):
    # Each task loses two episodes of its own.
    own = """class Solves(Solves):
    def reset(self, seeds):
        self.seeds = np.where(seeds // 2 == self.count, 999, 0)
"""
    project.write("test_eval.py", tasks(4, 20, "n + 1").replace("class Shifted", own + "\nclass Shifted"))
    assert project.run("--fail-if-worse").code == 1
    report = project.report()
    assert [gate["status"] for each in report["evaluations"] for gate in each["gates"]] == ["passed"] * 4
    (suite,) = report["suites"]
    assert [(gate["name"], gate["status"]) for gate in suite["gates"]] == [("fail-if-worse-suite", "failed")]
    assert (suite["comparison"]["level"], suite["comparison"]["p_value"]) == pytest.approx(
        (0.0125, 2 * 0.5**8), abs=0.002
    )


def test_a_gate_that_the_level_leaves_no_way_to_fail_is_not_a_pass(project):
    project.write("test_eval.py", tasks(4, 8, "8"))
    assert project.run("--fail-if-worse").code == 0
    assert [len(each["gates"]) for each in (*project.report()["evaluations"], *project.report()["suites"])] == [
        0
    ] * 4 + [1]
    project.write("test_eval.py", tasks(4, 8, "8"), "def test_gate(evaluation): evaluation.require_not_worse()")
    run = project.run()
    assert (run.code, run.says("can never show a difference at this run's level", "at least 9")) == (2, True)


@pytest.mark.parametrize("limits", [{"at_least": 3, "at_most": 2}, {"at_least": 4, "at_most": 3}])
def test_a_mean_that_lies_on_one_limit_must_still_meet_the_other(limits):
    evaluation = evaluate(Solves(4), Slider(), rules=lambda episode: episode.metric("bumps", 3), episodes=4, batch=4)
    evaluation.require_metric("bumps", at_least=3, at_most=3)
    with pytest.raises(GateFailed, match=r"The mean bumps of .* is 3"):
        evaluation.require_metric("bumps", **limits)
