"""The values that a metric can take: those that are known, and a guess where they are not."""

from functools import reduce

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.gates.pool import EpisodePool
from pytest_policyeval.schema.bounds import Bounds
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS
from pytest_policyeval.stats.samples import Floats


def known_bounds(name: str, given: Bounds, *sides: EpisodePool) -> Bounds:
    """Combine a gate's bounds with the metric's own. A value outside the gate's is an error."""
    for side in sides:
        _refuse_values_outside(side, name, given)
    if name in BUILT_IN_METRICS:
        return BUILT_IN_METRICS[name].bounds.narrowed_by(given)
    recorded = [bounds for side in sides for bounds in _recorded(side, name)]
    return reduce(Bounds.widened_by, recorded).narrowed_by(given)


def _recorded(pool: EpisodePool, name: str) -> list[Bounds]:
    """Return the bounds that the rules gave, for each evaluation that has the metric."""
    found: list[Bounds] = []
    for plan in pool.plans:
        rows = [row for row in pool.source.result(plan, pool.role).rows if name in row.metrics]
        stated = {_bounds_in(row, name) for row in rows}
        if len(stated) > 1:
            first, second, *_ = sorted(map(str, stated))
            raise PolicyEvalError(
                f"the metric {name!r} of {plan.name} is recorded with the bounds {first} and {second}. Bounds must "
                "also hold for the episodes that were not run, so give it the same ones in every episode."
            )
        found.extend(stated)
    return found


def _bounds_in(row: EpisodeResult, name: str) -> Bounds:
    for metric, low, high in row.bounds:
        if metric == name:
            return Bounds(low, high)
    return Bounds()


def _refuse_values_outside(pool: EpisodePool, name: str, bounds: Bounds) -> None:
    values = pool.result.metrics[name].values
    for index, value in enumerate(values.tolist()):
        if not bounds.contains(value):
            raise PolicyEvalError(
                f"{name} of {pool.label} is {value!r} in {pool.listed([index])}, outside its bounds {bounds}. "
                "Bounds are the values that the metric can ever take: widen them."
            )


def looks_like_a_rate(values: Floats) -> bool:
    """Return whether every value that is present is 0 or 1."""
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())
