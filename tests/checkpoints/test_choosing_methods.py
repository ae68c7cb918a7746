"""Selection and bisection on draws with known rates. benchmarks/checkpoints.py runs many more seeds."""

import numpy as np
import pytest
from training_runs import FALL, FALLS, PLATEAU, contest_of, plan_of

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.schema.choices import BISECT, AskedChoice
from pytest_policyeval.search.checkpoints.bisection import bisect
from pytest_policyeval.search.checkpoints.selection import select


def bisected(rates, seed=0, has_reference=False, **asked):
    return bisect(contest_of(rates, seed), AskedChoice(BISECT, "run", **asked), has_reference, ())[1]


def test_halving_32_checkpoints_takes_6144_episodes_and_comes_near_the_best():
    results = [select(contest_of(PLATEAU, seed), None) for seed in range(10)]
    assert {selection.episodes for _, selection in results} == {32 * 64 + 16 * 64 + 8 * 128 + 4 * 256 + 2 * 512}
    assert np.mean([PLATEAU.max() - PLATEAU[winner] for winner, _ in results]) < 0.01


@pytest.mark.parametrize(("count", "budget"), [(2, 4), (3, 1000), (7, 333), (32, 2000)])
def test_a_selection_keeps_to_its_budget_and_uses_most_of_it(count, budget):
    _, selection = select(contest_of(PLATEAU[:count], 0), budget)
    assert 0.9 * budget <= selection.episodes == sum(each.episodes for each in selection.candidates) <= budget


def test_no_seed_that_chooses_is_one_of_the_runs_own_or_comes_twice():
    contest = contest_of([0.5, 0.5], 3)
    seeds = [row.seed for size in (70, 5, 64) for row in contest.run([0], size)[0].rows]
    last_own = plan_of(3, episodes=5_000_000).batch_spec("policy", 5_000_000 // 64 - 1).seeds[-1]
    assert (len(set(seeds)), min(seeds) > last_own) == (139, True)


@pytest.mark.parametrize("name", FALLS)
def test_a_bisection_finds_the_first_fall_or_none(name):
    rates, first_bad = FALLS[name]
    expected = (None, None) if first_bad is None else (str(first_bad), str(first_bad - 1))
    assert [(each.first_bad, each.last_good) for each in (bisected(rates, seed) for seed in range(3))] == [expected] * 3


def test_after_a_slow_decline_the_last_good_checkpoint_is_one_that_is_clearly_better():
    rates = np.linspace(0.95, 0.6, 32)
    found = bisected(rates)
    assert rates[int(found.last_good)] - rates[int(found.first_bad)] > 0.04


def test_a_given_reference_makes_even_the_first_checkpoint_bad():
    found = bisected([0.5, 0.9, 0.9], has_reference=True)
    assert (found.first_bad, found.last_good, found.against, len(found.candidates)) == ("0", "2", "2", 2)


def test_a_smaller_fall_is_looked_for_with_more_seeds():
    found = bisected([0.9, 0.9, 0.84], fall=0.04)
    assert (found.first_bad, found.first_episodes) == ("2", 800)


@pytest.mark.parametrize(
    ("rates", "budget", "message"),
    [(FALL, 5000, "too small to find a fall of 10 points"), ([0.5] * 32, 6200, "undecided: its budget of 6,200")],
)
def test_a_bisection_that_its_budget_cuts_short_is_no_pass(rates, budget, message):
    with pytest.raises(PolicyEvalError, match=message):
        bisected(rates, budget=budget)
