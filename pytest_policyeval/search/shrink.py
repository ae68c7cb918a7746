"""Moves a failure's conditions towards nominal, for as long as it repeats on fresh seeds.

One seed would be no judge: a slight change to a condition can turn any single episode either way.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from pytest_policyeval.stats.fisher import is_more_frequent

from .space import Point, Space
from .trials import Trials

# A failure is often found at the edge of its region, and repeats better further in.
_FIRST_FACTORS = (1.1, 1.25, 1.5, 2, 4)
_FIRST_SEEDS = 64
# Below this rate, it must first be shown that the conditions matter at all.
_COMMON_RATE = 0.25
_SECOND_SEEDS = 128
# A candidate gets enough seeds for about this many failures, within the limits that follow.
_EXPECTED_FAILURES = 14
_FEWEST_SEEDS = 16
_MOST_SEEDS = 96
# The other causes may have to grow a little to make up for one that goes.
_COMPENSATING_FACTOR = 1.25
# Both are shares of the first failure rate. A condition whose reset keeps this much is tried together with others.
_RATE_TO_COMBINE = 0.5
# Any step towards nominal must keep this much.
RATE_TO_KEEP = 0.75
# Below this rate, a few seeds cannot tell one value from the next.
_LEAST_RATE_TO_RESCALE = 0.5
# Values are made smaller only while the failure is nearly certain.
_CERTAIN_FAILURES = 15
_FACTORS_TOGETHER = [step / 20 for step in range(1, 21)]
_FACTORS_ALONE = [step / 10 for step in range(1, 15)]


class _Scored(NamedTuple):
    point: Point
    rate: float


def shrink(point: Point, space: Space, trials: Trials) -> Point | None:
    """Return the least conditions under which a failure repeats, or None if it hardly repeats at all."""
    start = _repeating(point, space, trials)
    if start is None:
        return None
    fewest = _with_fewest_conditions(start, space, trials)
    if fewest.rate < _LEAST_RATE_TO_RESCALE:
        return fewest.point
    return _with_least_values(fewest, space, trials)


def _repeating(point: Point, space: Space, trials: Trials) -> _Scored | None:
    """Return the point, or one further out, that fails most."""
    # Rounding could leave a narrow region, so the point itself is tried too.
    candidates = [space.scaled(point, 1), point, *(space.scaled(point, factor) for factor in _FIRST_FACTORS)]
    best = _best(candidates, trials.failures(candidates, _FIRST_SEEDS), _FIRST_SEEDS)
    if best.rate >= _COMMON_RATE:
        return best
    if best.rate == 0:
        return None
    there, at_nominal = trials.failures([best.point, space.nominal], _SECOND_SEEDS)
    if is_more_frequent(there, at_nominal, _SECOND_SEEDS):
        return _Scored(best.point, there / _SECOND_SEEDS)
    if at_nominal:
        return _Scored(space.nominal, at_nominal / _SECOND_SEEDS)
    return None


def _best(points: Sequence[Point], failures: Sequence[int], seeds: int) -> _Scored:
    """Return the first of the points that fail most."""
    most = max(failures)
    return _Scored(points[failures.index(most)], most / seeds)


def _with_fewest_conditions(start: _Scored, space: Space, trials: Trials) -> _Scored:
    seeds = min(max(math.ceil(_EXPECTED_FAILURES / start.rate), _FEWEST_SEEDS), _MOST_SEEDS)

    def scored(resets: Sequence[Sequence[str]]) -> list[_Scored]:
        points = [space.reset(current.point, names) for names in resets]
        pairs = [(point, space.scaled(point, _COMPENSATING_FACTOR)) for point in points]
        counts = trials.failures([point for pair in pairs for point in pair], seeds)
        return [_best(pair, counts[2 * index : 2 * index + 2], seeds) for index, pair in enumerate(pairs)]

    current = start
    while names := space.departed(current.point):
        alone = dict(zip(names, scored([[name] for name in names]), strict=True))
        order = [name for name in names if alone[name].rate >= _RATE_TO_COMBINE * start.rate]
        order.sort(key=lambda name: (-alone[name].rate, space.departure(current.point, name)))
        together = scored([order[: count + 1] for count in range(len(order))])
        kept = [each for each in together if each.rate >= RATE_TO_KEEP * start.rate]
        if not kept:
            break
        current = kept[-1]
    return current


def _with_least_values(start: _Scored, space: Space, trials: Trials) -> Point:
    names = space.departed(start.point)
    steps = [(names, _FACTORS_TOGETHER)]
    if len(names) > 1:
        steps += [([name], _FACTORS_ALONE) for name in names]
    point = start.point
    for moved, factors in steps:
        scaled = [space.scaled(point, factor, moved) for factor in factors]
        candidates = [candidate for candidate, _ in groupby(scaled)]
        if candidates != [point]:
            point = _least_or_surest(candidates, RATE_TO_KEEP * start.rate, trials) or point
    return point


def _least_or_surest(candidates: Sequence[Point], least_rate: float, trials: Trials) -> Point | None:
    """Return the first of some growing points that nearly always fails, as the next one does, or else the surest.

    Return None if none keeps the rate, as where all of them miss a narrow region.
    """
    counts = trials.failures(candidates, _FEWEST_SEEDS)
    # A candidate at either end stands in for the neighbour that it lacks.
    smaller, larger = [counts[0], *counts[:-1]], [*counts[1:], counts[-1]]
    for candidate, own, next_count in zip(candidates, counts, larger, strict=True):
        if min(own, next_count) >= _CERTAIN_FAILURES:
            return candidate
    kept = [index for index, count in enumerate(counts) if count >= least_rate * _FEWEST_SEEDS]
    if not kept:
        return None
    # Neighbours even out the luck of a few seeds.
    return candidates[max(kept, key=lambda index: smaller[index] + 2 * counts[index] + larger[index])]
