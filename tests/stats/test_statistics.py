import json

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_policyeval.base.formatting import likely, percent, points
from pytest_policyeval.stats.bootstrap import bootstrap
from pytest_policyeval.stats.intervals import wilson
from pytest_policyeval.stats.paired.mcnemar import p_at_most, paired_test


@pytest.fixture(scope="module")
def reference(reference_data):
    return json.loads((reference_data / "statistics.json").read_text())


def test_87_of_100_reads_79_to_93():
    assert likely(*wilson(87, 100)) == "79 to 93%"


def test_wilson_matches_the_reference(reference):
    for case in reference["wilson"]["cases"]:
        assert wilson(case["k"], case["n"], case["confidence"]) == pytest.approx((case["low"], case["high"]), abs=1e-9)


def test_mcnemar_matches_the_reference(reference):
    for case in reference["mcnemar_exact"]["cases"]:
        test = paired_test(case["wins"], case["losses"], case["n"])
        assert (test.verdict, test.p_value) == (case["verdict"], pytest.approx(case["p_two_sided"], abs=1e-10))


@pytest.mark.parametrize("block", ["paired_interval_melded", "paired_interval_melded_precise"])
def test_the_paired_interval_matches_the_reference(reference, block):
    tolerance = reference[block]["abs_tol"]
    for case in reference[block]["cases"]:
        counts = case["wins"], case["losses"], case["n"]
        test = paired_test(*counts)
        assert (test.low, test.high) == pytest.approx((case["low"], case["high"]), abs=tolerance), case
        for margin, p in case["p_noninferior"].items():
            assert p_at_most(-float(margin), *counts) == pytest.approx(p, abs=tolerance), case


def test_a_published_paired_example():
    # cavo_2012 in the R package contingencytables.
    assert paired_test(6, 16, 161).p_value == pytest.approx(0.052479, abs=1e-6)


def test_it_takes_six_regressions_to_be_worse():
    assert [paired_test(0, losses, 100).verdict for losses in (5, 6)] == ["no clear difference", "worse"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 2000))
def test_the_interval_agrees_with_the_verdict_and_with_scipy(wins, losses, ties):
    n = max(1, wins + losses + ties)
    test, mirrored = paired_test(wins, losses, n), paired_test(losses, wins, n)
    assert -1 <= test.low <= test.difference <= test.high <= 1
    assert (test.verdict == "better", test.verdict == "worse") == (test.low > 0, test.high < 0)
    assert (test.low, test.high) == (-mirrored.high, -mirrored.low)
    assert test.p_value == pytest.approx(scipy.stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1)
    interval = scipy.stats.binomtest(wins, n).proportion_ci(method="wilson")
    assert wilson(wins, n) == pytest.approx((interval.low, interval.high), abs=1e-9)


@pytest.mark.parametrize("n", [200, 5000])
def test_the_bootstrap_agrees_with_scipy_on_skewed_values(n):
    values = np.random.default_rng(1).lognormal(0, 1.5, n)
    expected = scipy.stats.bootstrap(
        [values], np.mean, method="percentile", n_resamples=4000, random_state=0, batch=200
    )
    low, high = expected.confidence_interval
    assert bootstrap(values) == pytest.approx((low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize(
    ("rate", "shown"), [(0, "0%"), (1, "100%"), (0.87, "87%"), (0.9996, "99.96%"), (0.0002, "0.02%"), (2 / 3, "66.7%")]
)
def test_only_all_and_none_read_as_100_and_0(rate, shown):
    assert percent(rate) == shown


def test_differences_are_rounded_outward():
    assert points(-0.02, -0.0701, 0.0301) == "-2 points, likely -8 to +4"
    assert likely(0.29, 0.57) == "29 to 57%"
