"""Finding the conditions that a policy's failures go with."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_policyeval.schema.conditions.applied_by_task import Choice
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.stats.failure_regions import Region, failure_region, ranked_quantities

from .result import Result


class ConditionColumn(NamedTuple):
    """A condition's values as numbers. A choice has a column of 1 and 0 for each of its values."""

    name: str
    choice: Value | None = None


def condition_region(plan: EvaluationPlan, result: Result) -> Region[ConditionColumn] | None:
    """Return the values of one condition at which failures concentrate, or None if none do beyond chance."""
    return failure_region(_columns(plan, result), _failed(result))


def ranked_conditions(plan: EvaluationPlan, result: Result) -> list[str]:
    """Return the names of the conditions that varied, the one that best explains the failures first."""
    columns = ranked_quantities(_columns(plan, result), _failed(result))
    return list(dict.fromkeys(column.name for column in columns))


def _failed(result: Result) -> NDArray[np.bool_]:
    return np.array([not row.success for row in result.rows])


def _columns(plan: EvaluationPlan, result: Result) -> Mapping[ConditionColumn, NDArray[np.float64]]:
    columns = {}
    for name, condition in plan.conditions.items():
        values = [row.conditions[name] for row in result.rows]
        if len(set(values)) == 1:
            continue
        if isinstance(condition, Choice):
            for choice in dict.fromkeys(values):
                columns[ConditionColumn(name, choice)] = np.array([value == choice for value in values], float)
        else:
            columns[ConditionColumn(name)] = np.array(values, float)
    return columns
