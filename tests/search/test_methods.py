"""The search's methods, on formulas whose answers are known. benchmarks/search.py runs many more seeds."""

from statistics import median

import numpy as np
import pytest
from formulas import CAUSED, RARE, after_regression, before_regression, plan_of, simulator
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

from pytest_policyeval import vary
from pytest_policyeval.schema.searches import SearchPlan
from pytest_policyeval.search.rounds import Rounds
from pytest_policyeval.search.run import run_search
from pytest_policyeval.search.space import Space
from pytest_policyeval.search.strategies.edges import Edges
from pytest_policyeval.search.strategies.guided import Guided
from pytest_policyeval.search.trials import Trials

BOTH = ("policy", "baseline")


def searched(size, margin, seed=0, budget=1024, baseline=None):
    plan = plan_of(size, seed, BOTH)
    search = SearchPlan(budget, regression=baseline is not None)
    return run_search(plan, search, simulator(policy=margin, baseline=baseline), lambda left: None)


def rows_of(result):
    return [(batch.number, batch.chosen) for source, batch in result.batches if source == "search"]


@pytest.mark.parametrize("name", ["Sum", "Noisy", "Corner", "Pocket", "Pin", "Three"])
def test_a_margin_leads_to_a_rare_failure_within_five_rounds(name):
    def spent(seed):
        plan = plan_of(RARE[name].size, seed)
        trials = Trials(plan, simulator(policy=RARE[name].margin), paired=False)
        rounds = Rounds(plan, SearchPlan(2048), Space(plan.conditions), trials)
        while rounds.left and not rounds.run_next(lambda point: False):
            pass
        return rounds.looked

    assert median(map(spent, range(9))) <= 1280


@pytest.mark.parametrize("name", CAUSED)
def test_a_noisy_failure_shrinks_to_its_cause_and_repeats(name):
    problem = CAUSED[name]
    firsts = [
        searched(problem.size, lambda x, e: problem.margin(x) + 0.15 * e, seed, 256).cases[0] for seed in range(3)
    ]
    points = np.array([list(case.conditions.values()) for case in firsts])
    true_rates = ndtr(-problem.margin(points) / 0.15)
    assert all(case.causes in problem.causes for case in firsts)
    assert median(true_rates) >= 0.75
    assert [case.tally.failed / 128 for case in firsts] == pytest.approx(true_rates, abs=0.12)


def test_three_causes_give_three_cases():
    cases = searched(10, RARE["Three"].margin, budget=4096).cases
    assert {case.causes for case in cases} == {("x1", "x2", "x3"), ("x1", "x4", "x5"), ("x6", "x7")}
    assert all(tally.failed == 0 for case in cases for tally in case.without.values())


def test_the_two_ends_of_one_range_are_two_causes():
    cases = searched(2, lambda x, e: 0.7 - abs(x[:, 0])).cases
    assert sorted(case.conditions["x1"] for case in cases) == pytest.approx([-0.73, 0.73], abs=0.04)


def test_a_rare_failure_that_no_condition_causes_keeps_its_own_seed():
    (case,) = searched(3, lambda x, e: 2.9 + e, budget=2048).cases
    assert (case.causes, case.seeds, case.example.is_failure) == ((), (case.example.row.seed,), True)


@pytest.mark.parametrize(("offset", "rate"), [(1, 0.159), (-9, 1)])
def test_a_common_failure_that_no_condition_causes_is_nominal(offset, rate):
    (case,) = searched(3, lambda x, e: offset + e).cases
    assert (case.name, case.causes, set(case.conditions.values())) == ("nominal", (), {0})
    assert case.tally.failed / 128 == pytest.approx(rate, abs=0.1)


def test_a_cause_that_fails_only_a_fifth_of_the_seeds_is_still_named():
    (case, *_) = searched(4, lambda x, e: np.where(x[:, 1] > 0.5, 0.84 + e, 1), budget=256).cases
    assert (case.causes, case.without["x2"].failed) == (("x2",), 0)


def test_a_regression_is_found_where_only_the_policy_fails():
    (case,) = searched(10, after_regression, budget=8192, baseline=before_regression).cases
    assert (case.causes, case.tally.baseline_failed) == (("x4", "x5", "x6", "x7"), 0)


def band(x, background):
    """It always fails in 2% of the range, and anywhere else where `background` is below 0."""
    return np.where(abs(x[:, 0] - 0.22) < 0.02, -1, background)


@pytest.mark.parametrize("seed", range(5))
def test_a_narrow_band_is_not_lost_among_failures_by_chance(seed):
    plain = searched(2, lambda x, e: band(x, 1.64 + e), seed)
    regression = searched(2, lambda x, e: band(x, 1.28 + e), seed, baseline=lambda x, e: 1.28 + e)
    for result in (plain, regression):
        assert [case.tally.failed for case in result.cases if case.causes] == [128]


def test_noise_is_seldom_called_a_cause():
    results = [searched(2, lambda x, e: 0.52 + e, seed, 256) for seed in range(25)]
    assert sum(any(case.causes for case in result.cases) for result in results) <= 1


def test_noise_between_equal_policies_is_not_a_regression():
    results = [searched(2, lambda x, e: e, seed, 256, baseline=lambda x, e: e) for seed in range(100)]
    assert all(result.unconfirmed > 30 for result in results if not result.cases)
    # At a true 2.5%, more than 7 has a chance of 0.4%.
    assert sum(bool(result.cases) for result in results) <= 7


def test_it_spends_its_budget_exactly_and_a_smaller_one_begins_a_larger_one():
    short, long = (searched(2, lambda x, e: 3 - x[:, 0], budget=budget) for budget in (300, 1000))
    assert [(each.looked, each.episodes, each.found_after) for each in (short, long)] == [
        (300, 300, None),
        (1000, 1000, None),
    ]
    assert rows_of(short)[:4] == rows_of(long)[:4]


def test_every_episode_that_is_counted_has_a_fresh_seed():
    result = searched(12, lambda x, e: CAUSED["Pair"].margin(x) + 0.05 * e, budget=256)
    seeds = [seed for _, batch in result.batches if not batch.is_repeat for seed in batch.seeds[: batch.counted]]
    assert len(seeds) == len(set(seeds)) > 2000


MIXED = Space(
    {
        "plain": vary.Real(-3, 7),
        "away": vary.Real(20.004, 60, nominal=0),
        "wide": vary.Real(1e-4, 10, nominal=0.1, log=True),
        "whole": vary.Integer(2, 5, nominal=3),
        "single": vary.Real(4, 4, nominal=0),
        "kind": vary.Choice(["a", "b", "c"]),
    }
)


@settings(derandomize=True, database=None)
@given(st.lists(st.floats(0, 1), min_size=6, max_size=6), st.floats(0.01, 4))
def test_a_searched_or_shrunk_value_is_nominal_or_within_its_range(shares, factor):
    drawn = MIXED.point_at(np.array(shares))
    for point in (drawn, MIXED.scaled(drawn, factor), MIXED.scaled(MIXED.reset(drawn, ["away"]), factor)):
        assert point["kind"] == drawn["kind"]
        for name, condition in list(MIXED.conditions.items())[:-1]:
            assert point[name] == condition.nominal or condition.low <= point[name] <= condition.high
        assert type(point["whole"]) is int


def test_edges_favour_no_value_of_a_choice():
    points = [MIXED.point_at(shares) for shares in Edges(MIXED, np.random.default_rng(0)).ask(3000)]
    assert np.mean([point["kind"] == "b" for point in points]) == pytest.approx(1 / 3, abs=0.03)
    assert np.mean([point["plain"] in (-3, 7) for point in points]) == pytest.approx(1 / 2, abs=0.03)


def test_a_flat_or_missing_guide_leads_nowhere():
    rng = np.random.default_rng(0)
    guided = Guided(MIXED, rng)
    readiness = []
    for scores in (np.ones(100), np.full(100, np.nan), np.arange(100.0)):
        guided.tell(rng.random((100, 6)), scores)
        readiness.append(guided.is_ready)
    assert readiness == [False, False, True]
