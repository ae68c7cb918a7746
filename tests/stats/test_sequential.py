"""Bounds, planning and the tests that stop early, as functions of counts."""

import itertools
import json
import math

import numpy as np
import pytest
from scipy import stats

from pytest_policyeval.base.formatting import bound
from pytest_policyeval.schema.significance import fewest_pairs, shared_levels
from pytest_policyeval.stats.intervals import clopper_pearson
from pytest_policyeval.stats.paired.mcnemar import within_tolerance
from pytest_policyeval.stats.paired.sign_flip import sign_flip_test
from pytest_policyeval.stats.sample_size import episodes_for_tolerance, episodes_to_prove, tolerance_power
from pytest_policyeval.stats.sequential.evaluation import (
    Bet,
    Spending,
    follow_observed_rate,
    follow_pairs,
    follow_proven_rate,
)

CHANGES = {"W": 1, "T": 0, "L": -1}


@pytest.fixture(scope="module")
def reference(reference_data):
    return json.loads((reference_data / "statistics.json").read_text())


def test_the_exact_bounds_are_those_of_statsmodels(reference):
    for case in reference["clopper_pearson"]["cases"]:
        found = clopper_pearson(case["k"], case["n"], case["confidence"])
        assert found == pytest.approx((case["low"], case["high"]), abs=1e-9)


def test_tolerances_are_shown_where_r_shows_them(reference):
    for case in reference["paired_interval_melded"]["cases"]:
        for tolerance, p_value in case["p_noninferior"].items():
            assert within_tolerance(case["wins"], case["losses"], case["n"], float(tolerance)) == (p_value <= 0.025)


def test_spending_boundaries(reference):
    for case in reference["sequential_spending_boundaries"]["cases"]:
        test, needed = Spending(case["horizon"], case["alpha"], case["p0"]), []
        for _ in range(case["horizon"]):
            test.update(False)
            needed.append(test.hits_needed)
        assert needed == case["hits_needed_at_episode"]
        assert test.spent == pytest.approx(case["exact_size"])


def test_stopping_points(reference):
    for case in reference["sequential_paired_streams"]["cases"]:
        horizon = case["horizon"]
        changes = [CHANGES[letter] for letter in (case["repeating_pattern"] * horizon)[:horizon]]
        bet, worse = Bet(horizon, case["alpha"], case["margin"]), Spending(horizon, case["alpha"])
        within_at = next((t for t, each in enumerate(changes, 1) if bet.update(each)), None)
        worse_at = next((t for t, each in enumerate(changes, 1) if worse.update(each < 0 if each else None)), None)
        assert (within_at, worse_at) == (case["noninferior_at"], case["worse_at"])
        stop = follow_pairs(changes, horizon, level=case["alpha"], tolerance=case["margin"])
        assert stop.episodes == min(within_at or horizon, worse_at or horizon)


@pytest.mark.parametrize("rate", [0.3, 0.5, 0.7])
def test_over_every_path_a_rate_at_the_gate_is_proven_at_most_as_often_as_the_level(rate):
    paths = list(itertools.product((False, True), repeat=11))
    proven = [path for path in paths if follow_proven_rate(path, 11, rate).met]
    assert 0.01 < sum(rate ** sum(path) * (1 - rate) ** (11 - sum(path)) for path in proven) <= 0.025


def test_an_observed_rate_stops_exactly_when_the_rest_cannot_matter():
    for path in itertools.product((0, 1), repeat=8):
        met, episodes = follow_observed_rate(path, 8, 0.7)
        assert met == (sum(path) >= 6)
        assert sum(each == met for each in path[:episodes]) == (6 if met else 3)
        assert path[episodes - 1] == met


def test_a_long_horizon_forgets_only_negligible_paths():
    test = Spending(20_000, 0.025)
    for _ in range(20_000):
        test.update(False)
    assert 0.0249 < test.spent <= 0.025
    assert len(test._running) < 2000


def test_planned_runs_have_the_power_that_they_promise():
    rng = np.random.default_rng(0)
    n = episodes_for_tolerance(0.03, 0.05, 0.07)
    passes = np.mean([within_tolerance(w, c, n, 0.07) for w, c, _ in rng.multinomial(n, [0.03, 0.05, 0.92], 3000)])
    assert passes == pytest.approx(tolerance_power(0.03, 0.05, 0.07, n), abs=0.025)
    assert 0.78 < passes < 0.84
    n = episodes_to_prove(0.95, 0.9)
    shown = [count for count in range(n + 1) if stats.binom.sf(count - 1, n, 0.9) <= 0.025]
    assert 0.8 <= stats.binom.pmf(shown, n, 0.95).sum() < 0.87
    # With no difference in any episode, 0.9 ** n must fall to 0.025.
    assert episodes_for_tolerance(0, 0, 0.1) == episodes_to_prove(1, 0.9) == math.ceil(math.log(0.025, 0.9))
    assert episodes_for_tolerance(0, 0.1, 0.1) is episodes_to_prove(0.9, 0.9) is None


def test_levels_add_up_to_the_budget():
    for evaluations, suites in ((2, 1), (20, 1), (20, 4), (7, 0)):
        each, pooled = shared_levels(evaluations, suites)
        assert evaluations * each + max(suites, 1) * pooled == pytest.approx(0.025)
        assert 0.5 ** fewest_pairs(each) <= each < 0.5 ** (fewest_pairs(each) - 1)
    assert shared_levels(1, 0) == (0.025, 0.025)


def test_a_metric_can_be_worse_at_any_level_that_its_episodes_allow():
    losses = -np.arange(1.0, 31)
    assert sign_flip_test(losses[:8], worse_level=0.025).verdict == "worse"
    assert sign_flip_test(losses[:8], worse_level=0.003).verdict == "no clear difference"
    assert sign_flip_test(losses, worse_level=0.00005).verdict == "worse"


def test_a_bound_is_rounded_away_from_the_gate():
    assert [bound(0.03622, up=True), bound(0.89999, up=False), bound(0.000369, up=True)] == ["3.7%", "89.9%", "0.037%"]
