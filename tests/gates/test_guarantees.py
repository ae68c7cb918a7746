"""What is called proven or shown keeps its error rate, and whatever may not is called approximate."""

import numpy as np
import pytest
from drawn import alike, disasters, drawn, episodes_needed, judge, paired
from scipy.stats import binom, binomtest

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.stats import betting
from pytest_policyeval.stats.samples import Sample

REWARD = "total_reward"
INDEPENDENT = 'seeds="independent"'


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_within_level(wrong, level=0.025):
    assert sum(wrong) <= binom.ppf(0.995, len(wrong), level)


def proves(rate):
    return lambda gated: gated.require_success(rate, proven=True)


def not_worse(**keywords):
    return lambda gated: gated.require_not_worse(**keywords)


def reward_proven(**keywords):
    return lambda gated: gated.require_metric(REWARD, proven=True, **keywords)


@pytest.mark.parametrize("n", [10, 36, 200])
def test_the_bet_on_a_perfect_run_is_the_exact_bound(n):
    assert betting.lower_bound(Sample(np.ones((1, n))), 0) == pytest.approx(0.025 ** (1 / n))


def test_the_bet_is_its_definition(rng):
    values = rng.uniform(2, 10, 40)
    bound = betting.lower_bound(Sample(values[None]), 2)
    wealths = [np.prod(1 - stake + stake * (values - 2) / (bound - 2)) for stake in np.arange(1, 101) / 100]
    assert max(wealths) == pytest.approx(40)


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize(
    "gate",
    [
        proves(0.92),
        lambda suite: suite.require_precision(0.92, proven=True),
        lambda suite: suite.require_safe(0.92, proven=True),
        lambda suite: suite.require_metric("progress", at_least=0.92, proven=True),
        lambda suite: suite.require_better(),
        not_worse(tolerance=0.002),
        not_worse(tolerance=0.002, metric="progress"),
    ],
)
def test_five_alike_tasks_on_shared_seeds_do_not_show_what_five_independent_ones_do(gate, early_stop):
    seeds = np.tile((np.arange(100) * 37 + 25) % 100, (5, 1))
    sides = seeds < 95, (seeds < 83) | (seeds >= 95)
    assert judge(drawn(*sides, seeds="independent", early_stop=early_stop), gate).passed
    shared = judge(drawn(*sides, early_stop=early_stop), gate)
    assert not shared.passed
    assert INDEPENDENT in shared.message


@pytest.mark.parametrize(("shape", "rate"), [((5, 100), 0.979), ((10, 20), 0.9), ((50, 10), 0.9)])
def test_alike_tasks_seldom_prove_their_true_rate(rng, shape, rate):
    runs = (drawn(alike(rng, rng.random(shape) < rate)) for _ in range(120))
    assert_within_level([judge(run, proves(rate)).passed for run in runs])


def test_a_baseline_that_fails_every_task_on_a_few_seeds_does_not_stop_the_suite(rng):
    alarms = 0
    for _ in range(15):
        baseline = np.broadcast_to(rng.random(20) < 0.95, (10, 20))
        suite = drawn(rng.random((10, 20)) < 0.95, baseline, early_stop=True)
        verdict = judge(suite, not_worse())
        assert episodes_needed(suite) == 200
        if not verdict.passed:
            alarms += 1
            assert verdict.approximate
            assert INDEPENDENT in verdict.message
    assert alarms


def test_an_unchanged_policy_is_seldom_worse_on_a_metric_of_alike_tasks(rng):
    runs = (drawn(*alike(rng, rng.normal(size=(2, 10, 12)))) for _ in range(150))
    assert_within_level([not judge(run, not_worse(metric=REWARD)).passed for run in runs], 0.0125)


@pytest.mark.parametrize(("chance", "n", "mean"), [(0.05, 30, 477.5), (0.02, 100, 491)])
@pytest.mark.parametrize("bounds", [(0, None), None])
def test_a_reward_with_rare_disasters_is_seldom_proven_at_its_true_mean(rng, chance, n, mean, bounds):
    gate = reward_proven(at_least=mean, bounds=bounds)
    assert_within_level([judge(drawn(disasters(rng, chance, n)), gate).passed for _ in range(120)])


@pytest.mark.parametrize("bounds", [(0, 500), None])
def test_ten_episodes_never_show_a_tolerance_after_a_rare_loss(rng, bounds):
    gate = not_worse(metric=REWARD, tolerance=1, bounds=bounds)
    assert not any(judge(drawn(disasters(rng, 0.1, 10), np.full(10, 500)), gate).passed for _ in range(40))


def test_six_ties_are_undecided():
    verdict = judge(drawn(np.arange(6) + 2, np.arange(6) + 2), not_worse(metric=REWARD, tolerance=1e-6))
    assert not verdict.passed
    assert verdict.message.startswith("Undecided")


def test_a_lognormal_mean_is_proven_only_with_bounds(rng):
    draws = rng.lognormal(size=(120, 30))
    bounded = [judge(drawn(each), reward_proven(at_least=np.exp(0.5), bounds=(0, None))) for each in draws]
    assert_within_level([verdict.passed for verdict in bounded])
    assert not any(verdict.approximate for verdict in bounded)
    passes = [verdict for each in draws if (verdict := judge(drawn(each), reward_proven(at_most=np.exp(0.5)))).passed]
    assert passes
    assert all(each.approximate and "bounds=" in each.message and "proven" not in each.message for each in passes)


def test_a_steady_reward_proves_what_the_bet_allows():
    steady = np.full(30, 500)
    assert judge(drawn(steady), reward_proven(at_least=442, bounds=(0, None))).passed
    assert not judge(drawn(steady), reward_proven(at_least=443, bounds=(0, None))).passed


def test_equal_values_without_a_bound_are_undecided():
    assert judge(drawn(np.full(100, -3)), reward_proven(at_least=-4)).message.startswith("Undecided")


def test_a_value_outside_its_bounds_is_an_error():
    with pytest.raises(PolicyEvalError, match=r"is -1\.0 in episode 2, outside its bounds"):
        drawn([5, 4, -1]).require_metric(REWARD, at_least=0, bounds=(0, 10))


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize("episodes", [50, 94, 100])
def test_a_bank_of_starts_proves_no_more_when_it_is_run_twice(episodes, early_stop):
    starts = np.arange(episodes) % 50
    assert binomtest(48, 50).proportion_ci().low < 0.88
    verdict = judge(drawn(~np.isin(starts, (7, 31)), starts=starts, early_stop=early_stop), proves(0.88))
    assert verdict.message.startswith("Undecided")


@pytest.mark.parametrize("gate", [lambda it: it.require_better(), not_worse(tolerance=0.01)])
def test_copies_of_four_improvements_show_no_more_than_the_four(gate):
    starts = np.arange(100) % 50
    assert judge(drawn(starts >= 0, starts >= 4), gate).passed
    assert not judge(drawn(starts >= 0, starts >= 4, starts=starts), gate).passed


@pytest.mark.parametrize("early_stop", [False, True])
def test_a_loss_that_rests_on_copies_fails_and_is_called_approximate(early_stop):
    starts = np.arange(200) % 50
    distinct = judge(drawn(starts >= 4, starts >= 0, early_stop=early_stop), not_worse())
    copied = judge(drawn(starts >= 4, starts >= 0, starts=starts, early_stop=early_stop), not_worse())
    assert (distinct.passed, distinct.approximate) == (False, False)
    assert (copied.passed, copied.approximate) == (False, True)


def test_failures_that_are_all_alike_are_not_counted_once():
    starts = np.minimum(np.arange(200), 184)
    assert not judge(drawn(starts < 184, starts=starts), proves(0.9)).passed


def test_the_advice_names_a_seed_that_training_has_not_selected_on():
    message = judge(drawn(np.arange(100) < 93), proves(0.9)).message
    assert 100 <= int(message.partition("--policy-seed=")[2].rstrip(".")) <= 428


def test_a_verdict_at_a_shared_level_agrees_with_its_range():
    policy = np.ones((6, 12))
    policy[0, 4:] = 0
    comparison = drawn(policy, np.ones((6, 12))).evaluations["0"].compare()
    # Eight regressions have a chance of 1 in 256, and the level is 1 in 480.
    assert comparison.verdict == "no clear difference"
    assert comparison.low < 0 < comparison.high


@pytest.mark.parametrize("seeds", ["shared", "independent"])
@pytest.mark.parametrize("metric", [None, REWARD])
def test_every_verdict_agrees_with_its_range(rng, seeds, metric):
    verdicts = set()
    for _ in range(40):
        shape = rng.choice([1, 3]), rng.integers(8, 40)
        sides = paired(rng, *rng.uniform(0.05, 0.95, 2), 0, shape)
        comparison = drawn(*sides, seeds=seeds).compare(metric=metric)
        assert (comparison.verdict == "better") == (comparison.low > 0)
        assert (comparison.verdict == "worse") == (comparison.high < 0)
        assert comparison.low <= comparison.difference <= comparison.high
        verdicts.add(comparison.verdict)
    assert len(verdicts) == 3


@pytest.mark.parametrize("episodes", [3, 100, 1000])
@pytest.mark.parametrize("value", [0.7, 0.1, 1e-7])
def test_a_constant_metric_meets_a_limit_of_its_own_value(value, episodes):
    limits = {"at_least": value, "at_most": value}
    assert judge(drawn(np.full(episodes, value)), lambda it: it.require_metric(REWARD, **limits)).passed
