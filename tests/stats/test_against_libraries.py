"""The statistics agree with statsmodels and scipy. These tests need no reference data."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from pytest_policyeval.stats.intervals import clopper_pearson, wilson
from pytest_policyeval.stats.paired.mcnemar import p_at_most, paired_test
from pytest_policyeval.stats.paired.sign_flip import sign_flip_test
from pytest_policyeval.stats.pass_at_k import pass_at_k

# Episodes that improved, episodes that regressed, and all episodes.
PAIRED_COUNTS = [
    (0, 0, 20),
    (0, 5, 100),
    (0, 6, 100),
    (6, 0, 100),
    (1, 1, 2),
    (3, 9, 12),
    (10, 0, 10),
    (6, 16, 161),
    (36, 0, 100),
    (40, 25, 400),
    (480, 560, 10_000),
]


@pytest.mark.parametrize(("interval", "method"), [(wilson, "wilson"), (clopper_pearson, "beta")])
@pytest.mark.parametrize("confidence", [0.9, 0.95, 0.99])
def test_the_intervals_of_a_rate_match_statsmodels(interval, method, confidence):
    for n in (1, 4, 10, 100, 10_000):
        for count in {0, 1, n // 3, n // 2, n - 1, n}:
            expected = proportion_confint(count, n, alpha=1 - confidence, method=method)
            assert interval(count, n, confidence) == pytest.approx(expected, abs=1e-9), (count, n)


@pytest.mark.parametrize(("wins", "losses", "n"), PAIRED_COUNTS)
def test_mcnemar_matches_statsmodels(wins, losses, n):
    p_value = mcnemar([[n - wins - losses, wins], [losses, 0]], exact=True).pvalue
    if p_value > 0.05:
        verdict = "no clear difference"
    elif wins > losses:
        verdict = "better"
    else:
        verdict = "worse"
    test = paired_test(wins, losses, n)
    assert (test.verdict, test.p_value) == (verdict, pytest.approx(p_value, abs=1e-10))


def melded_p_value(x, wins, losses, n):
    """Return P(T (2B - 1) <= x) of docs/statistics.md. The package integrates over T, and this over B."""
    changed = wins + losses

    def chance_given(lead):
        if x < 0 and lead > x:
            return 0.0
        if x < 0 and changed == n:
            # Every pair differed, so T is 1.
            return 1.0
        if x < 0:
            return scipy.stats.beta.sf(x / lead, changed + 1, n - changed)
        if lead <= x:
            return 1.0
        return scipy.stats.beta.cdf(x / lead, changed, n - changed + 1)

    if wins == 0:
        # No pair improved, so B is 0.
        return chance_given(-1.0)
    share = scipy.stats.beta(wins, losses + 1)
    start, stop = share.ppf([1e-12, 1 - 1e-12])
    kink = np.clip((1 + x) / 2, start, stop)
    return scipy.integrate.quad(lambda b: share.pdf(b) * chance_given(2 * b - 1), start, stop, points=[kink])[0]


@pytest.mark.parametrize(("wins", "losses", "n"), PAIRED_COUNTS)
def test_the_paired_interval_matches_scipys_integral(wins, losses, n):
    test = paired_test(wins, losses, n)
    assert melded_p_value(test.low, wins, losses, n) == pytest.approx(0.025, abs=1e-5)
    if wins < n:
        assert melded_p_value(-test.high, losses, wins, n) == pytest.approx(0.025, abs=1e-5)
    else:
        assert test.high == 1
    for tolerance in (0.02, 0.1):
        expected = melded_p_value(-tolerance, wins, losses, n)
        assert p_at_most(-tolerance, wins, losses, n) == pytest.approx(expected, abs=1e-5)


def permutation_p_value(differences, alternative):
    test = scipy.stats.permutation_test(
        [differences], np.mean, permutation_type="samples", n_resamples=np.inf, alternative=alternative
    )
    return test.pvalue


@pytest.mark.parametrize("n", [6, 9, 13])
@pytest.mark.parametrize("mean", [-1.0, 0.0, 0.6])
def test_the_sign_flip_test_matches_scipys_full_enumeration(n, mean):
    differences = np.random.default_rng(n).normal(mean, 1, n)
    test = sign_flip_test(differences)
    assert test.p_value == pytest.approx(permutation_p_value(differences, "two-sided"), abs=1e-12)

    # Each end of the interval is the shift at which scipy's one-sided p-value crosses 2.5%.
    for end, outward, alternative in ((test.low, -1e-9, "greater"), (test.high, 1e-9, "less")):
        assert permutation_p_value(differences - (end + outward), alternative) <= 0.025
        assert permutation_p_value(differences - (end - outward), alternative) > 0.025


@pytest.mark.parametrize("n", [1, 10, 200])
def test_pass_at_k_matches_the_hypergeometric_distribution(n):
    for successes in {0, 1, n // 3, n}:
        for k in {1, (n + 1) // 2, n}:
            expected = scipy.stats.hypergeom.sf(0, n, successes, k)
            assert pass_at_k(successes, n, k) == pytest.approx(expected, abs=1e-11), (successes, k)
