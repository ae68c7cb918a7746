"""How often sweeps are wrong: `python benchmarks/envelopes.py`.

Outcomes are drawn from known curves, and the real envelopes and gates judge them. It exits with 1 if a proven envelope
overclaims, or a comparison raises a false alarm, clearly more often than 2.5%.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np

from pytest_policyeval import GateFailed
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.intervals import clopper_pearson

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from drawn_sweeps import drawn_evaluation, drawn_sweep

RATE = 0.9
ONE_SIDE = [step / 20 for step in range(1, 21)]
BOTH_SIDES = [step / 10 for step in range(-10, 11)]
ENVELOPE_EPISODES = 256
COMPARED = [step / 10 for step in range(11)]
COMPARED_EPISODES = 100


def cliff(u):
    return 0.99 / (1 + np.exp((np.abs(u) - 0.7) / 0.06))


def dip(u):
    return 0.99 - 0.2 * np.exp(-(((np.abs(u) - 0.3) / 0.05) ** 2))


class Curve(NamedTuple):
    name: str
    values: list[float]
    # From the values to the true success rate at each.
    rates: Callable


CURVES = (
    Curve("a cliff near 0.7", ONE_SIDE, cliff),
    Curve("a slow decline", ONE_SIDE, lambda u: 0.99 - 0.17 * u),
    Curve("a dip at 0.3", ONE_SIDE, dip),
    Curve("95%, then 50% from 0.52", ONE_SIDE, lambda u: np.where(u < 0.52, 0.95, 0.5)),
    Curve("89.9% everywhere", ONE_SIDE, lambda u: np.full(len(u), 0.899)),
    Curve("99.9%, with a dip to 89.9% at 0.3", ONE_SIDE, lambda u: np.where(u == 0.3, 0.899, 0.999)),
    Curve("both sides: a cliff on each", BOTH_SIDES, cliff),
    Curve(
        "both sides: 99.9%, with a dip to 89.9% on each", BOTH_SIDES, lambda u: np.where(abs(u) == 0.3, 0.899, 0.999)
    ),
)


class Row(NamedTuple):
    cells: tuple[str, ...]
    # The runs that count against the level.
    errors: int = 0


def envelope_row(curve: Curve, runs: int, rng: np.random.Generator) -> Row:
    """Count the envelopes that hold a value whose true rate is too low."""
    values = np.array(curve.values)
    rates = curve.rates(values)
    wrong = {True: 0, False: 0}
    upper_ends = []
    for _ in range(runs):
        # Independent values are the hard case for two sides, since their errors then add up.
        sweep = drawn_sweep(curve.values, rng.random((len(values), ENVELOPE_EPISODES)) < rates[:, None])
        for proven in wrong:
            low, high = sweep.envelope(RATE, proven=proven) or (np.inf, -np.inf)
            wrong[proven] += bool((rates[(low <= values) & (values <= high)] < RATE).any())
            if proven:
                upper_ends.append(high)
    edge = f"{median_low(upper_ends):g}".replace("-inf", "none")
    return Row((curve.name, edge, f"{wrong[True] / runs:.2%}", f"{wrong[False] / runs:.1%}"), wrong[True])


def by_seed(rng, rates):
    """Each seed fails from some value on."""
    return rng.random(COMPARED_EPISODES) < rates[:, None]


def by_episode(rng, rates):
    """Each episode fails by itself."""
    return rng.random((len(rates), COMPARED_EPISODES)) < rates[:, None]


def comparison_rows(runs: int, rng: np.random.Generator) -> Iterator[Row]:
    """Count the runs in which a sweep says `worse`, and those in which it or the evaluation's own gate does."""
    u = np.array(COMPARED)
    flat = np.full(len(u), 0.7)
    cases = (
        ("equal cliffs", by_seed, cliff(u), by_seed, cliff(u)),
        ("equal, at 70%", by_episode, flat, by_episode, flat),
        ("equal, but the policy fails by seed", by_seed, flat, by_episode, flat),
        ("equal, but the baseline fails by seed", by_episode, flat, by_seed, flat),
        ("the cliff comes 0.1 sooner", by_seed, cliff(u + 0.1), by_seed, cliff(u)),
        ("10 points worse everywhere", by_episode, flat - 0.1, by_episode, flat),
    )
    for name, draw_new, new, draw_old, old in cases:
        by_sweep = by_either = 0
        for _ in range(runs):
            own = by_episode(rng, flat[:2])
            evaluation = drawn_evaluation(COMPARED, draw_new(rng, new), draw_old(rng, old), own=own)
            is_worse = fails(evaluation.sweep("u", COMPARED).require_not_worse)
            by_sweep += is_worse
            by_either += is_worse or fails(evaluation.require_not_worse)
        false_alarms = by_sweep * np.array_equal(new, old)
        yield Row((name, f"{by_sweep / runs:.2%}", f"{by_either / runs:.2%}"), false_alarms)


def fails(gate: Callable[[], None]) -> bool:
    try:
        gate()
    except GateFailed:
        return True
    return False


def print_table(header: tuple[str, ...], rows: Iterator[Row], runs: int) -> bool:
    """Print the rows, and return whether all kept the level."""
    print(f"\n| {' | '.join(header)} | |\n|---|{'--:|' * (len(header) - 1)}---|")
    sound = True
    for row in rows:
        too_often = clopper_pearson(row.errors, runs, 0.99)[0] > LEVEL
        sound &= not too_often
        print(f"| {' | '.join(row.cells)} | {'TOO OFTEN' * too_often} |", flush=True)
    return sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2_000, help="drawn runs for each curve; a comparison gets half")
    runs = parser.parse_args().runs
    rng = np.random.default_rng(0)
    header = ("true success rate", "median proven edge", "proven overclaims", "observed overclaims")
    sound = print_table(header, (envelope_row(curve, runs, rng) for curve in CURVES), runs)
    header = ("policy against baseline", "the sweep says worse", "it or the evaluation does")
    sound &= print_table(header, comparison_rows(runs // 2, np.random.default_rng(1)), runs // 2)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
