"""An evaluation's or a suite's numbers as one flat dict, for experiment trackers."""

import math
from collections.abc import Iterator

from pytest_policyeval.results.comparison import compare_success
from pytest_policyeval.results.result import Mean, Rate, Result

from .pool import EpisodePool

_Numbers = Iterator[tuple[str, float]]


def flat_numbers(pool: EpisodePool) -> dict[str, float]:
    """Return each finite number by its name."""
    numbers = dict(_of_side(pool.result))
    if pool.baseline is not None:
        baseline = pool.baseline.result
        numbers |= {f"baseline/{name}": value for name, value in _of_side(baseline)}
        if pool.result.success is not None:
            comparison = compare_success(pool.result, baseline, pool.plans)
            numbers["comparison/difference"] = comparison.difference
            numbers["comparison/low"] = comparison.low
            numbers["comparison/high"] = comparison.high
            numbers["comparison/p_value"] = comparison.p_value
            numbers["comparison/improved"] = len(comparison.improved)
            numbers["comparison/regressed"] = len(comparison.regressed)
    return {name: float(value) for name, value in numbers.items() if math.isfinite(value)}


def _of_side(result: Result) -> _Numbers:
    yield "episodes", len(result.rows)
    yield "problems", len(result.problems)
    for name, rate in (("success", result.success), ("safe", result.safe)):
        if rate is not None:
            yield f"{name}/rate", rate.rate
            yield from _interval(name, rate)
    for name, rate in result.checks.items():
        yield f"checks/{name}/rate", rate.rate
    for name, mean in result.metrics.items():
        yield f"metrics/{name}/mean", mean.mean
        yield from _interval(f"metrics/{name}", mean)


def _interval(prefix: str, estimate: Rate | Mean) -> _Numbers:
    yield f"{prefix}/low", estimate.low
    yield f"{prefix}/high", estimate.high
