"""Turns a failure into a case: shrinks it, and measures the result on fresh seeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_policyeval.schema.cases.case import name_from
from pytest_policyeval.schema.conditions.base import exact_text
from pytest_policyeval.schema.searches import SHRINKING, FoundCase, Trial
from pytest_policyeval.schema.significance import LEVEL
from pytest_policyeval.stats.fisher import is_more_frequent

from .shrink import RATE_TO_KEEP, shrink
from .space import Point, Space
from .trials import Trials, failures_in, is_worse, tally_of

_FINAL_SEEDS = 128
_PINNED_SEEDS = 16
# With fewer failures than this among its seeds, a pinned case could pass for the very policy that it was found in.
_FEWEST_FAILURES = 3
# Where episodes do not repeat, a pinned case is a new draw. At this rate, 15 of 16 succeed once in 4,000 runs.
_UNSEEDED_RATE = 0.5


def case_of(failure: Trial, space: Space, trials: Trials) -> FoundCase:
    """Return the case behind a failure."""
    point = space.point_of(failure.row.conditions)
    shrunk = shrink(point, space, trials)
    case = None
    if shrunk is not None:
        case = _measured(shrunk, space, trials)
    if failure.baseline is None:
        return case or _of_one_seed(failure, point, space, trials)
    # A regression has been confirmed at its own point, so that stands where shrinking lost it.
    case = case or _measured(point, space, trials) or _of_one_seed(failure, point, space, trials)
    return replace(case, name=f"regression-{case.name}")


def _measured(point: Point, space: Space, trials: Trials) -> FoundCase | None:
    """Return the case at a point, without any cause that it is not shown to need, or None if it does not repeat."""
    causes = space.departed(point)
    points = [point, *(space.reset(point, [name]) for name in causes)]
    at_point, *others = trials.in_own_batches(points, _FINAL_SEEDS, SHRINKING)
    without = dict(zip(causes, others, strict=True))
    failures = failures_in(at_point)
    if failures < _FEWEST_FAILURES or (at_point[0].baseline is not None and not is_worse(at_point, LEVEL)):
        return None
    counts = {name: failures_in(each) for name, each in without.items()}
    if unproven := [name for name in causes if not _is_needed(failures, counts[name])]:
        simpler = _measured(space.reset(point, [max(unproven, key=counts.__getitem__)]), space, trials)
        if simpler is not None:
            return simpler
    example = _typical_failure(at_point)
    repeats = trials.repeats(example)
    can_be_pinned = repeats or failures >= _UNSEEDED_RATE * _FINAL_SEEDS
    return FoundCase(
        name=_name(point, causes),
        causes=tuple(causes),
        example=example,
        tally=tally_of(at_point),
        seeds=_seeds_to_pin(example, at_point) if can_be_pinned else (),
        repeats=repeats,
        without={name: tally_of(each) for name, each in without.items()},
    )


def _is_needed(failures: int, failures_without: int) -> bool:
    return failures_without < RATE_TO_KEEP * failures and is_more_frequent(failures, failures_without, _FINAL_SEEDS)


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
    repeats = example.is_failure and trials.repeats(example)
    if not example.is_failure:
        example = failure
    (fresh,) = trials.in_own_batches([point], _FINAL_SEEDS, SHRINKING)
    return FoundCase(
        name=f"seed-{example.row.seed}",
        causes=(),
        example=example,
        tally=tally_of(fresh),
        seeds=(example.row.seed,) if repeats else (),
        repeats=repeats,
        is_rare=True,
    )


def _name(point: Point, causes: Sequence[str]) -> str:
    return name_from("-".join(f"{name}-{exact_text(point[name])}" for name in causes) or "nominal")
