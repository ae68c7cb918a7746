"""Envelopes and the gates on a sweep, on outcomes that are written down or drawn."""

import numpy as np
import pytest
from drawn_sweeps import drawn_sweep, first
from scipy.stats import binom

from pytest_policyeval import GateFailed, PolicyEvalError


def fewest_to_prove(episodes, level):
    return int(binom.isf(level, episodes, 0.9)) + 1


@pytest.mark.parametrize(
    ("values", "counts", "envelope"),
    [
        ([0, 1, 2, 3], [100, 90, 89, 100], (0, 1)),
        ([0, 1, 2], [89, 100, 100], None),
        ([-2, -1, 0, 1, 2], [100, 50, 100, 100, 100], (0, 2)),
        ([-2, -1, 0], [50, 100, 100], (-1, 0)),
        # Nominal is not swept, so the run starts at the nearest value.
        ([-3, -1, 2], [100, 100, 50], (-3, -1)),
        ([-3, -1, 2], [100, 50, 100], None),
    ],
)
def test_an_envelope_ends_at_the_first_miss_on_each_side(values, counts, envelope):
    assert drawn_sweep(values, first(counts, 100)).envelope(0.9) == envelope


def test_one_side_is_proven_at_the_whole_level_and_two_sides_at_half():
    whole, half = fewest_to_prove(256, 0.025), fewest_to_prove(256, 0.0125)
    assert (whole, half) == (240, 242)
    one_side = drawn_sweep([0, 1, 2, 3], first([256, whole, whole - 1, 256], 256))
    assert (one_side.envelope(0.9, proven=True), one_side.envelope(0.9)) == ((0, 1), (0, 3))
    both = drawn_sweep([-1, 0, 1], first([half, 256, half - 1], 256))
    assert both.envelope(0.9, proven=True) == (-1, 0)


def test_the_gate_covers_every_value_within_its_ends():
    sweep = drawn_sweep([0, 1, 2, 3, 4], first([256, 240, 239, 200, 256], 256))
    sweep.require_success(0.9, within=(0, 2))
    sweep.require_success(0.9, within=(0, 1), proven=True)
    with pytest.raises(GateFailed, match=r"^Undecided: With u at 2.*give the sweep episodes=\d+"):
        sweep.require_success(0.9, within=(0, 2), proven=True)
    for within in (None, (0, 4), (3, 4), (2, 3)):
        with pytest.raises(GateFailed, match=r"^With u at 3, policy succeeded in 200 of 256"):
            sweep.require_success(0.9, within=within)


@pytest.mark.parametrize(("conditions", "needed"), [(1, 9), (4, 11)])
def test_a_loss_at_one_value_is_tested_at_its_share_of_the_level(conditions, needed):
    assert 0.5**needed <= 0.025 / conditions / 2 / 5 < 0.5 ** (needed - 1)

    def losing(episodes):
        counts = [100, 100, 100 - episodes, 100, 100]
        return drawn_sweep(range(5), first(counts, 100), first([100] * 5, 100), conditions=conditions)

    losing(needed - 1).require_not_worse()
    with pytest.raises(GateFailed, match=f"worse than baseline at 2, .* {100 - needed} successes against 100"):
        losing(needed).require_not_worse()


def test_small_losses_add_up_over_the_curve_only_if_they_are_on_different_seeds():
    values, seeds = np.arange(10)[:, None], np.arange(100)
    baseline = np.ones((10, 100), bool)
    # Each value loses 6 episodes, which is too few by itself.
    with pytest.raises(GateFailed, match="worse than baseline over the whole curve"):
        drawn_sweep(range(10), seeds // 6 != values, baseline).require_not_worse()
    drawn_sweep(range(10), first([94] * 10, 100), baseline).require_not_worse()


def test_a_gain_elsewhere_does_not_hide_a_loss():
    sweep = drawn_sweep([0, 1, 2], first([80, 100, 100], 100), first([100, 20, 0], 100))
    with pytest.raises(GateFailed, match="worse than baseline at 0,"):
        sweep.require_not_worse()


def test_a_comparison_that_could_not_fail_is_refused_and_an_optional_one_is_skipped():
    with pytest.raises(PolicyEvalError, match="7 episodes at each value can never show a difference"):
        drawn_sweep([0, 1], first([0, 0], 7), first([7, 7], 7)).require_not_worse()
    with pytest.raises(PolicyEvalError, match="neither checkpoint succeeded"):
        drawn_sweep([0, 1], first([0, 0], 50), first([0, 0], 50)).require_not_worse()
    drawn_sweep([0, 1], first([0, 0], 50)).require_not_worse(optional=True)
