"""The gates on a quantile and on one check, against numpy's quantiles and scipy's binomial distribution."""

import math
import re

import numpy as np
import pytest
from drawn import drawn, episodes_needed, judge
from scipy.stats import binom, binomtest
from toys import Slider, Solves
from warp_toys import variant

from pytest_policyeval import PolicyEvalError, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*(simulation problem|distinct episodes)")


def reward_gate(gated, quantile, **options):
    return judge(gated, lambda it: it.require_metric("total_reward", quantile=quantile, **options))


@pytest.mark.parametrize("quantile", [0, 0.05, 0.07, 1 / 3, 0.5, 0.95, 1])
@pytest.mark.parametrize("episodes", [1, 30, 100])
def test_the_observed_quantile_is_one_of_the_values(quantile, episodes):
    values = np.random.default_rng(0).normal(size=episodes)
    gated = drawn(values)
    # The nudge keeps numpy from rounding 0.07 * 100 up to 8.
    upper = np.quantile(values, max(0, quantile - 1e-12), method="inverted_cdf")
    lower = -np.quantile(-values, max(0, 1 - quantile - 1e-12), method="inverted_cdf")
    assert reward_gate(gated, quantile, at_most=upper).passed
    assert not reward_gate(gated, quantile, at_most=upper - 1e-9).passed
    assert reward_gate(gated, quantile, at_least=lower).passed
    assert not reward_gate(gated, quantile, at_least=lower + 1e-9).passed


@pytest.mark.parametrize(("quantile", "episodes"), [(0.5, 20), (0.9, 100), (0.95, 72), (0.99, 368)])
def test_the_bound_is_the_order_statistic_of_the_binomial_test(quantile, episodes):
    values = np.random.default_rng(0).permutation(episodes) + 1
    rank = next(k for k in range(1, episodes + 1) if binom.sf(k - 1, episodes, quantile) <= 0.025)
    verdict = reward_gate(drawn(values), quantile, at_most=rank, proven=True)
    assert verdict.passed
    assert f"exact upper bound is {rank}." in verdict.message
    assert reward_gate(drawn(values), quantile, at_most=rank - 0.5, proven=True).message.startswith("Undecided")
    assert reward_gate(drawn(-values), 1 - quantile, at_least=-rank, proven=True).passed
    assert not reward_gate(drawn(-values), 1 - quantile, at_least=0.5 - rank, proven=True).passed


def test_too_few_episodes_prove_no_limit_however_far():
    verdict = reward_gate(drawn(np.arange(71)), 0.95, at_most=1e9, proven=True)
    assert not verdict.passed
    assert re.search("no upper bound.*--episodes=72 ", verdict.message)
    assert not reward_gate(drawn(np.arange(1000)), 1, at_most=1e9, proven=True).passed


def test_a_failure_names_the_worst_episodes_and_both_limits_count():
    gated = drawn([1, 30.00001, 2, 50, 3])
    message = reward_gate(gated, 0.8, at_least=0, at_most=30).message
    assert "is 30.00001; the gate is at most 30. That needs 80% of the episodes" in message
    assert message.endswith("3 of 5 are. Look at episodes 3, 1.")
    assert not reward_gate(gated, 0.5, at_least=4, at_most=30).passed
    assert reward_gate(gated, 0.5, at_least=3, at_most=3).passed


def test_copies_and_shared_seeds_add_no_evidence():
    def proven(gated):
        return reward_gate(gated, 0.95, at_most=100, proven=True)

    values = np.arange(50)
    assert "Only 50 of the 100" in proven(drawn(np.tile(values, 2), starts=np.tile(values, 2))).message
    with pytest.raises(PolicyEvalError, match="copies add no evidence"):
        proven(drawn(np.tile(values, 3), starts=np.tile(values, 3)))
    assert "the evidence is 50 seeds" in proven(drawn([values] * 4)).message
    assert proven(drawn([values] * 4, seeds="independent")).passed


def test_a_quantile_reads_every_episode_even_with_early_stopping():
    gated = drawn(np.arange(200), early_stop=True)
    assert not reward_gate(gated, 0.9, at_most=150).passed
    assert episodes_needed(gated) == 200


@pytest.mark.parametrize("quantile", [95, -0.1, math.nan, "0.9", True])
def test_a_quantile_is_a_number_from_0_to_1(quantile):
    with pytest.raises(PolicyEvalError, match="quantile must be from 0 to 1"):
        reward_gate(drawn([1, 2]), quantile, at_most=3)


def patchy(episode):
    """Of 20 episodes, 2 diverge, 3 record nothing, 1 is bad and 14 are good."""
    if episode.number >= 5:
        episode.check("good", episode.number > 5, required=False)
        episode.metric("cost", episode.number == 5)


@pytest.fixture(scope="module")
def evaluation():
    def act(self, sim, action):
        sim.qvel[sim.numbers < 2] = 1e300

    return evaluate("noop", variant(Slider, act=act), rules=patchy, episodes=20)


@pytest.mark.parametrize(
    "gate",
    [
        lambda it, rate, **options: it.require_check("good", rate, **options),
        lambda it, rate, **options: it.require_metric("cost", quantile=rate, at_most=0, **options),
    ],
    ids=["check", "quantile"],
)
@pytest.mark.parametrize(("allow_missing", "episodes"), [(False, 20), (True, 17)])
def test_a_missing_value_is_a_miss_and_so_is_every_simulation_problem(evaluation, gate, allow_missing, episodes):
    def verdict(rate, proven=False):
        return judge(evaluation, lambda it: gate(it, rate, allow_missing=allow_missing, proven=proven))

    assert verdict(14 / episodes).passed
    missed = verdict(14 / episodes + 0.001)
    assert not missed.passed
    assert "2 simulation problems" in missed.message
    assert ("leaves out 3 episodes" if allow_missing else "include 3 episodes") in missed.message
    bound = binomtest(14, episodes).proportion_ci().low
    assert verdict(bound - 1e-6, proven=True).passed
    assert verdict(bound + 1e-6, proven=True).message.startswith("Undecided")


def test_an_unknown_check_or_a_bad_rate_is_an_error(evaluation):
    with pytest.raises(PolicyEvalError, match=r"has no check 'god'. It has: .*good"):
        evaluation.require_check("god", 0, allow_missing=True)
    with pytest.raises(PolicyEvalError, match="must be a rate from 0 to 1"):
        evaluation.require_check("good", 90)


def test_a_quantile_of_solved_episodes_says_how_many_it_leaves_out():
    def forward(episode):
        assert episode.final["v"] > 0

    solved = evaluate(Solves(3), Slider(), rules=forward, episodes=10)
    verdict = judge(solved, lambda it: it.require_metric("execution_time_s", quantile=0.9, at_most=1))
    assert verdict.passed
    assert "3 of 3 are. That leaves out 7 episodes" in verdict.message


@pytest.mark.parametrize(("seeds", "passed"), [("shared", False), ("independent", True)])
def test_a_suites_check_counts_each_shared_seed_once(seeds, passed):
    def lasts(episode):
        episode.check("lasted", episode.survived)

    suite = evaluate("noop", {"a": Slider(), "b": Slider()}, rules=lasts, episodes=20, seeds=seeds)
    assert judge(suite, lambda it: it.require_check("lasted", 0.9, proven=True)).passed == passed
