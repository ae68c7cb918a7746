"""Turns a failure into a case: shrinks it, and measures the result on fresh seeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_policyeval.schema.cases.case import name_from
from pytest_policyeval.schema.conditions.base import exact_text
from pytest_policyeval.schema.searches import SHRINKING, FoundCase, Trial

from .shrink import KEPT, shrink
from .space import Point, Space
from .trials import Trials, failures_in, tally_of

_FINAL_SEEDS = 128
_PINNED_SEEDS = 16
# With fewer failures than this among its seeds, a pinned case could pass for the very policy that it was found in.
_FEWEST_FAILURES = 3
_CAUSES_IN_A_NAME = 3


def case_of(failure: Trial, space: Space, trials: Trials) -> FoundCase:
    """Return the case behind a failure."""
    point = {name: failure.row.conditions[name] for name in space.conditions}
    shrunk = shrink(point, space, trials)
    case = None
    if shrunk is not None:
        case = _measured(shrunk, space, trials)
    if case is None:
        case = _of_one_seed(failure, point, space, trials)
    if failure.baseline is not None:
        return replace(case, name=f"regression-{case.name}")
    return case


def _measured(point: Point, space: Space, trials: Trials) -> FoundCase | None:
    """Return the case at a point, without any cause that it turns out not to need, or None if it does not repeat."""
    causes = space.departed(point)
    points = [point, *(space.reset(point, [name]) for name in causes)]
    whole, *others = trials.apart(points, _FINAL_SEEDS, SHRINKING)
    without = dict(zip(causes, others, strict=True))
    if failures_in(whole) < _FEWEST_FAILURES:
        return None
    needless = [name for name in causes if failures_in(without[name]) >= KEPT * failures_in(whole)]
    if needless:
        least_needed = max(needless, key=lambda name: failures_in(without[name]))
        return _measured(space.reset(point, [least_needed]), space, trials)
    example = _typical_failure(whole)
    return FoundCase(
        name=_name(point, causes),
        causes=tuple(causes),
        example=example,
        tally=tally_of(whole),
        seeds=_seeds_to_pin(example, whole),
        without={name: tally_of(each) for name, each in without.items()},
    )


def _typical_failure(trials: Sequence[Trial]) -> Trial:
    """Return the first failure of the commonest kind."""
    failures = [trial for trial in trials if trial.is_failure]
    ((missed, _),) = Counter(trial.row.missed for trial in failures).most_common(1)
    return next(trial for trial in failures if trial.row.missed == missed)


def _seeds_to_pin(example: Trial, trials: Sequence[Trial]) -> tuple[int, ...]:
    """Return the example's seed, and others that fail too as far as there are any. A baseline must solve them all."""
    fair = [trial for trial in trials if trial.baseline is None or trial.baseline.success]
    fair.sort(key=lambda trial: (trial is not example, not trial.is_failure))
    return tuple(trial.row.seed for trial in fair[:_PINNED_SEEDS])


def _of_one_seed(failure: Trial, point: Point, space: Space, trials: Trials) -> FoundCase:
    """Return the case of a failure that other seeds hardly repeat. It is nominal if its own seed fails there too."""
    example = trials.again(failure, space.nominal)
    if example.is_failure:
        point = space.nominal
    else:
        example = trials.again(failure, point)
    seeds: tuple[int, ...] = (example.row.seed,)
    if not example.is_failure:
        example, seeds = failure, ()
    (fresh,) = trials.apart([point], _FINAL_SEEDS, SHRINKING)
    return FoundCase(f"seed-{example.row.seed}", (), example, tally_of(fresh), seeds)


def _name(point: Point, causes: Sequence[str]) -> str:
    if not causes:
        return "nominal"
    words = [f"{name}-{exact_text(point[name])}" for name in causes[:_CAUSES_IN_A_NAME]]
    if len(causes) > _CAUSES_IN_A_NAME:
        words.append(f"and-{len(causes) - _CAUSES_IN_A_NAME}-more")
    return name_from("-".join(words))
