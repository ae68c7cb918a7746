"""`evaluation.search` on a real simulation, through `evaluate()`."""

import json

import numpy as np
import pytest
from search_toys import CONDITIONS, Ledge, mended, stays_on, weak
from toys import Slider

from pytest_policyeval import GateFailed, PolicyEvalError, evaluate, vary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def search(policy=weak, task=None, arguments=None, **options):
    """Return a search, as the result of `evaluate()` gives it again."""
    arguments = {"budget": 512} | (arguments or {})
    options = {"rules": [stays_on], "conditions": CONDITIONS, "episodes": 8, "spot_check": False} | options

    def look(evaluation):
        evaluation.search(**arguments)

    evaluation = evaluate(policy, task or Ledge(), gates=[look], **options)
    assert evaluation.success.n == options["episodes"]
    return evaluation.search(**arguments)


def test_it_finds_both_causes_among_real_integer_and_choice_conditions():
    found = search(arguments={"guide": "room"})
    by_causes = {case.causes: case for case in found.cases}
    slipping, climbing = by_causes["push", "friction"], by_causes["ground", "stairs"]
    assert climbing.conditions == {"push": 0, "friction": 1, "ground": "ice", "stairs": 9, "wind": 0}
    assert (climbing.name, climbing.missed, climbing.fails.count) == ("ground-ice-stairs-9", ("stayed on",), 128)
    assert 90 < slipping.conditions["push"] <= 100
    assert 0.5 <= slipping.conditions["friction"] < 0.56
    assert (len(found.cases), slipping.fails.n, slipping.fails.rate > 0.8) == (2, 128, True)
    assert found.found_after <= 256 < 512 < found.episodes
    with pytest.raises(GateFailed, match=r"ground = ice and stairs = 9 .all else nominal.: 128 of 128 fresh seeds"):
        found.require_none()


def test_finding_nothing_says_how_far_it_looked_and_claims_no_rate(tmp_path):
    options = {"rules": [stays_on], "conditions": CONDITIONS, "episodes": 8, "record": 0}
    found = evaluate(mended, Ledge(), search=300, out=tmp_path, set={"wind": 1}, **options).search(budget=300)
    assert (found.cases, found.found_after, found.episodes) == ([], None, 300)
    summary = (tmp_path / "summary.md").read_text()
    assert "no failure in 300 episodes within push 0 to 100 N" in summary
    assert "wind fixed at 1, with no guide. That proves no rate" in summary


class Pinhole(Slider):
    """It is unsafe in one draw of 20,000."""

    time_limit = 0.1

    def margins(self, sim):
        return np.hypot(sim.conditions["a"] - 0.3, sim.conditions["b"] + 0.6) - 0.008


def test_the_least_safety_margin_is_the_default_guide():
    conditions = {"a": vary.Real(-1, 1), "b": vary.Real(-1, 1)}
    (case,) = search(task=Pinhole(), rules=[], conditions=conditions, arguments={"budget": 1024}).cases
    assert (case.conditions, case.missed) == (pytest.approx({"a": 0.3, "b": -0.6}, abs=0.008), ("safe",))


def test_a_guide_that_is_better_when_lower_is_followed_upwards():
    def rule(episode):
        nearness = 0.008 - np.hypot(episode.conditions["push"] / 100 - 0.3, episode.conditions["wind"] - 0.6)
        episode.metric("nearness", nearness, better="lower")
        episode.check("far", nearness < 0)

    assert search(rules=[rule], arguments={"budget": 1024, "guide": "nearness"}).cases[0].causes == ("push", "wind")


def test_a_regression_needs_a_baseline_that_does_better():
    regression = {"regression": True, "budget": 256}
    assert search(compare=weak, arguments=regression).cases == []
    (case,) = search(compare=mended, arguments=regression).cases
    assert case.name.startswith("regression-")


def test_a_fixed_condition_keeps_its_value():
    found = search(set={"ground": "sand"})
    assert [(case.causes, case.conditions["ground"]) for case in found.cases] == [(("push", "friction"), "sand")]


def test_a_failure_of_the_seed_alone_is_called_that(tmp_path):
    def starts_well(episode):
        episode.check("started well", episode.seed % 300 != 7)

    (case,) = search(mended, rules=[starts_well], out=tmp_path, record=0).cases
    assert (case.causes, case.seed % 300, case.conditions["push"]) == ((), 7, 0)
    assert "it depends on its seed, and on no searched condition" in (tmp_path / "summary.md").read_text()


class Unstable(Ledge):
    def reward(self, sim):
        return np.where(sim.conditions["push"] == 100, np.nan, super().reward(sim))


def test_a_simulation_that_diverges_is_neither_a_case_nor_a_pass_even_if_the_error_is_caught():
    def careless(evaluation):
        with pytest.raises(PolicyEvalError):
            evaluation.search()

    with pytest.raises(PolicyEvalError, match=r"diverged in a search, with push = 100\.0, friction = "):
        evaluate(mended, Unstable(), rules=[stays_on], conditions=CONDITIONS, episodes=8, gates=[careless])


class SeesThePush(Ledge):
    def observe(self, sim):
        return sim.conditions["push"][:, None]


def test_an_action_that_is_not_finite_is_the_policys_failure():
    (case,) = search(lambda push: np.where(push > 99, np.nan, 1), SeesThePush()).cases
    assert (case.causes, case.conditions["push"]) == (("push",), 100)


def test_failures_of_the_sample_that_it_missed_are_noticed():
    def rule(episode):
        episode.check("not the third", episode.number != 3)

    with pytest.warns(UserWarning, match="The search found no failure, but 1 of the evaluation's own episodes failed"):
        evaluate(mended, Ledge(), rules=[rule], conditions=CONDITIONS, episodes=8, search=10)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"budget": 0}, {}, "budget must be a whole number from 1 to 1,000,000"),
        ({"guide": "rooom"}, {}, "none named 'rooom'.* choose from 'total_reward'.*'room'"),
        ({"guide": "steps"}, {}, "must be a metric that has a direction"),
        ({"regression": True}, {}, "needs a baseline"),
        ({"regression": "yes"}, {}, "must be True or False"),
        ({}, {"conditions": None}, "has no conditions to search"),
        ({}, {"rules": []}, "has no success rule"),
        ({}, {"set": {name: each.nominal for name, each in CONDITIONS.items()}}, "fixes every condition"),
    ],
)
def test_what_cannot_be_searched_is_refused(arguments, options, message):
    with pytest.raises(PolicyEvalError, match=message):
        search(arguments=arguments, **options)


def test_it_cannot_start_once_evaluate_has_returned():
    evaluation = evaluate(weak, Ledge(), rules=[stays_on], conditions=CONDITIONS, episodes=8)
    with pytest.raises(PolicyEvalError, match="did not run in evaluate"):
        evaluation.search()


@pytest.mark.parametrize(("chance", "can_be_pinned"), [(0.15, False), (0.9, True)])
def test_a_failure_that_does_not_repeat_is_pinned_only_if_it_cannot_pass_by_luck(tmp_path, chance, can_be_pinned):
    unseeded = np.random.default_rng(0)

    def erratic(push):
        draws = unseeded.random(push.shape)
        return np.where((push > 50) & (draws < chance), -1 + draws / 10, 1)

    search(erratic, SeesThePush(), {"budget": 64}, out=tmp_path, record=0)
    case, *_ = json.loads((tmp_path / "report.json").read_text())["evaluations"][0]["searches"][0]["cases"]
    assert (case["causes"], case["pin"] is not None) == (["push"], can_be_pinned)
    assert "went otherwise when it ran again" in (tmp_path / "summary.md").read_text()
