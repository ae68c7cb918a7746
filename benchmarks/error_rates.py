"""How often each gate is wrong: `python benchmarks/error_rates.py`.

Outcomes are drawn so that a gate's claim is just false, and the real gate judges them. It exits with 1 if a verdict
that does not call itself approximate is wrong clearly more often than its level.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from scipy import stats

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats import sample_size as planning
from pytest_policyeval.stats.intervals import clopper_pearson

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from drawn import alike, disasters, drawn, fail_if_worse, judge, paired

SIZES = ((5, 100), (10, 20), (50, 10))
REWARD = "total_reward"
# An undecided gate's advice on how many episodes to run takes longer than its verdict, and does not change it.
planning._fewest = lambda power: None


@dataclass(frozen=True)
class Case:
    gate_name: str
    outcomes: str
    # From a random generator to the policy's values, and perhaps the baseline's.
    draw: Callable
    gate: Callable
    # Whether a failure is the error, as with a false alarm. Otherwise a pass is.
    is_alarm: bool = False
    level: float = LEVEL
    # Whether even a verdict that calls itself approximate must keep the level, as it must for an unchanged policy.
    unchanged: bool = False
    seeds: str = "shared"
    early_stop: bool = False
    starts: tuple[int, ...] | None = None


def success_cases(outcomes, equal, lost, rate, **options) -> Iterator[Case]:
    """`equal` draws sides with one mean, of which the policy's is `rate`. In `lost`, the policy is 10 points below."""
    worse_level = options.pop("worse_level", LEVEL)
    unchanged = options.pop("unchanged", True)
    for early_stop in (False, True):
        common = {"early_stop": early_stop, **options}
        alarm = {"is_alarm": True, "level": worse_level, "unchanged": unchanged}
        yield Case("not worse", outcomes, equal, lambda it: it.require_not_worse(), **alarm, **common)
        yield Case("better", outcomes, equal, lambda it: it.require_better(), **common)
        yield Case("tolerance", outcomes, lost, lambda it: it.require_not_worse(tolerance=0.1), **common)
        yield Case("proven success", outcomes, equal, lambda it: it.require_success(rate, proven=True), **common)


def one_evaluation() -> Iterator[Case]:
    for name, rate, correlation in (("90%, correlation 0.5", 0.9, 0.5), ("50%", 0.5, 0), ("98%: mostly ties", 0.98, 0)):
        yield from success_cases(
            name,
            lambda rng, rate=rate, correlation=correlation: paired(rng, rate, rate, correlation, 200),
            lambda rng, rate=rate, correlation=correlation: paired(rng, rate - 0.1, rate, correlation, 200),
            rate,
        )
    yield from success_cases(
        "a bank of 50 starts, each run twice",
        lambda rng: np.tile(paired(rng, 0.9, 0.9, 0.5, 50), 2),
        lambda rng: np.tile(paired(rng, 0.8, 0.9, 0.5, 50), 2),
        0.9,
        starts=tuple(range(50)) * 2,
        unchanged=False,
    )

    def ninety(rng):
        return [rng.random(200) < 0.9]

    for early_stop in (False, True):
        yield Case("proven safe", "90%", ninety, lambda it: it.require_safe(0.9, proven=True), early_stop=early_stop)
    yield Case("proven precision", "90%", ninety, lambda it: it.require_precision(0.9, proven=True))


def opposed(rng, new, old, shape):
    """Half the tasks gain 20 points on the baseline, and the others lose as much."""
    shift = np.resize([0.1, -0.1], (shape[0], 1))
    shift -= shift.mean()
    return rng.random(shape) < new + shift, rng.random(shape) < old - shift


def blind(rng, new, old, shape):
    """The baseline fails every task on a few seeds, and the policy fails here and there."""
    return rng.random(shape) < new, np.broadcast_to(rng.random(shape[1]) < old, shape)


def suites() -> Iterator[Case]:
    kinds = (
        ("alike", "shared", 0.9, lambda rng, new, old, shape: alike(rng, paired(rng, new, old, 0.5, shape))),
        ("opposed", "shared", 0.8, opposed),
        ("opposed", "independent", 0.8, opposed),
        ("blind baseline", "shared", 0.95, blind),
        ("blind policy", "shared", 0.95, lambda rng, new, old, shape: blind(rng, old, new, shape)[::-1]),
    )
    for shape, (name, seeds, rate, draw) in product(SIZES, kinds):
        yield from success_cases(
            f"{shape[0]} x {shape[1]}, {name}, {seeds} seeds",
            lambda rng, draw=draw, rate=rate, shape=shape: draw(rng, rate, rate, shape),
            lambda rng, draw=draw, rate=rate, shape=shape: draw(rng, rate - 0.1, rate, shape),
            rate,
            seeds=seeds,
            worse_level=LEVEL / 2,
            unchanged=name == "alike",
        )
    for seeds, early_stop in product(("shared", "independent"), (False, True)):
        yield Case(
            "--fail-if-worse",
            f"10 x 100, unchanged, {seeds} seeds",
            lambda rng: paired(rng, 0.9, 0.9, 0.5, (10, 100)),
            fail_if_worse,
            is_alarm=True,
            unchanged=True,
            seeds=seeds,
            early_stop=early_stop,
        )


def metric_cases(outcomes, draw, mean, most, **options) -> Iterator[Case]:
    """`draw` gives values from 0 to `most` with the true mean `mean`."""

    def one(rng):
        return [draw(rng)]

    def unchanged(rng):
        return draw(rng), draw(rng)

    def against_steady(rng):
        """The baseline always gets a tenth more than the policy's mean."""
        values = draw(rng)
        return values, np.full(values.shape, 1.1 * mean)

    for name, bounds in (("with bounds", (0, most)), ("without bounds", None)):
        for side in ("at_least", "at_most"):
            limit = {side: mean, "bounds": bounds, "proven": True}
            yield Case(
                f"proven mean, {name}", outcomes, one, lambda it, k=limit: it.require_metric(REWARD, **k), **options
            )
        margin = {"metric": REWARD, "tolerance": mean / 10, "bounds": bounds}
        yield Case(
            f"metric tolerance, {name}",
            outcomes,
            against_steady,
            lambda it, k=margin: it.require_not_worse(**k),
            **options,
        )
    options |= {"unchanged": True}
    yield Case("metric better", outcomes, unchanged, lambda it: it.require_better(metric=REWARD), **options)
    options |= {"is_alarm": True, "level": LEVEL / 2 if " x " in outcomes else LEVEL}
    yield Case("metric not worse", outcomes, unchanged, lambda it: it.require_not_worse(metric=REWARD), **options)


def metrics() -> Iterator[Case]:
    yield from metric_cases("500, or 50 in 5%, n = 30", lambda rng: disasters(rng, 0.05, 30), 477.5, 600)
    yield from metric_cases("500, or 50 in 2%, n = 100", lambda rng: disasters(rng, 0.02, 100), 491, 600)
    yield from metric_cases("lognormal, n = 30", lambda rng: rng.lognormal(size=30), np.exp(0.5), 1e6)
    yield from metric_cases("Pareto(1.5), n = 100", lambda rng: rng.pareto(1.5, 100), 2, 1e9)
    yield from metric_cases("whole numbers with ties, n = 50", lambda rng: rng.binomial(4, 0.1, 50), 0.4, 4)
    yield from metric_cases("10 x 40, alike", lambda rng: alike(rng, rng.beta(8, 2, (10, 40))), 0.8, 1)
    chances = np.resize([0.1, 0.9], (10, 1))
    for seeds in ("shared", "independent"):
        name = f"10 x 40, opposed, {seeds} seeds"
        yield from metric_cases(name, lambda rng: rng.binomial(4, chances, (10, 40)), 2, 4, seeds=seeds)


def quantile_cases(outcomes, draw, distribution, quantile, **options) -> Iterator[Case]:
    """Gate each tail of values from a scipy distribution, with a limit just inside its true quantile."""
    upper = {"quantile": quantile, "at_most": distribution.ppf(quantile) - 1e-9}
    lower = {"quantile": 1 - quantile, "at_least": distribution.ppf(1 - quantile) + 1e-9}
    for limit in (upper, lower):
        yield Case(
            f"proven quantile {limit['quantile']:.2f}",
            outcomes,
            lambda rng: [distribution.ppf(draw(rng))],
            lambda it, limit=limit: it.require_metric(REWARD, proven=True, **limit),
            **options,
        )


def quantiles() -> Iterator[Case]:
    lognormal = stats.lognorm(1)
    for name, distribution, episodes, quantile in (
        ("lognormal", lognormal, 100, 0.9),
        ("lognormal", lognormal, 72, 0.95),
        ("Pareto(1.5)", stats.pareto(1.5), 400, 0.99),
        ("Poisson(3)", stats.poisson(3), 200, 0.92),
    ):
        yield from quantile_cases(
            f"{name}, n = {episodes}", lambda rng, n=episodes: rng.random(n), distribution, quantile
        )
    twice = {"starts": tuple(range(50)) * 2}
    yield from quantile_cases(
        "50 starts, each run twice", lambda rng: np.tile(rng.random(50), 2), lognormal, 0.9, **twice
    )
    yield from quantile_cases("5 x 60, alike", lambda rng: alike(rng, rng.random((5, 60))), lognormal, 0.9)
    independent = {"seeds": "independent"}
    yield from quantile_cases(
        "5 x 30, independent seeds", lambda rng: rng.random((5, 30)), lognormal, 0.9, **independent
    )
    yield Case(
        "proven quantile 0.90",
        "lognormal, but missing in a tenth, n = 100",
        lambda rng: [np.where(rng.random(100) < 0.1 + 1e-9, np.nan, rng.lognormal(size=100))],
        lambda it: it.require_metric(REWARD, quantile=0.9, at_most=1e9, proven=True),
    )


CASES = [*one_evaluation(), *metrics(), *suites(), *quantiles()]


def count_errors(index: int, runs: int) -> tuple[int, int]:
    """Return the runs whose verdict was wrong: those that claimed a guarantee, and those called approximate."""
    case, rng = CASES[index], np.random.default_rng(index)
    claimed = approximate = 0
    for _ in range(runs):
        gated = drawn(*case.draw(rng), seeds=case.seeds, early_stop=case.early_stop, starts=case.starts)
        try:
            verdict = judge(gated, case.gate)
        except PolicyEvalError:
            # A refusal is no verdict.
            continue
        if verdict.passed != case.is_alarm:
            approximate += verdict.approximate
            claimed += not verdict.approximate
    return claimed, approximate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000, help="drawn runs for each row")
    parser.add_argument("--only", default="", help="text that a row's gate or outcomes must contain")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    runs = arguments.runs
    chosen = [index for index, case in enumerate(CASES) if arguments.only in f"{case.gate_name} {case.outcomes}"]
    print(
        "| gate | outcomes | early stop | level | wrong | wrong, called approximate | |\n|---|---|---|--:|--:|--:|---|"
    )
    sound = True
    with Pool(arguments.processes) as pool:
        pending = [pool.apply_async(count_errors, (index, runs)) for index in chosen]
        for index, result in zip(chosen, pending, strict=True):
            case, (claimed, approximate) = CASES[index], result.get()
            counted = claimed + approximate if case.unchanged else claimed
            # The rows share a 5% chance that one of them is flagged by luck.
            too_often = clopper_pearson(counted, runs, 1 - 0.1 / len(chosen))[0] > case.level
            sound &= not too_often
            cells = (case.gate_name, case.outcomes, "yes" if case.early_stop else "no", f"{case.level:.2%}")
            rates = (f"{claimed / runs:.2%}", f"{approximate / runs:.2%}", "TOO OFTEN" if too_often else "")
            print(f"| {' | '.join((*cells, *rates))} |", flush=True)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
