"""The value of each condition in each row of a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.lookup import LazyLookup
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.conditions.base import Condition, Value

C = TypeVar("C", bound=Condition)


@dataclass(frozen=True)
class Applied(Generic[C]):
    """One condition of a batch, with its value in each row."""

    name: str
    condition: C
    values: Array
    seeds: Sequence[int]

    def generator(self, row: int) -> np.random.Generator:
        """Return a new generator for all else that the condition draws in a row, such as a direction.

        It depends only on the episode's seed and the condition's name, and not on the value.
        """
        return Stream.CONDITION_DETAILS.generator(self.seeds[row], self.name)


@dataclass(frozen=True)
class BatchConditions:
    """The conditions of some rows. The default is to have none."""

    declared: Mapping[str, Condition] = field(default_factory=dict)
    # By name, a value for each row.
    values: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    seeds: Sequence[int] = ()
    # The names that the task has read so far.
    read: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, spec: BatchSpec) -> "BatchConditions":
        """Return the values that a batch gives, and draw the others."""
        fixed = dict(spec.fixed)
        chosen = dict(spec.chosen)
        values = {}
        for name, condition in spec.conditions:
            given = chosen.get(name, [fixed.get(name)] * spec.width)
            values[name] = [
                condition.at(_quantile(seed, name)) if value is None else value
                for seed, value in zip(spec.seeds, given, strict=True)
            ]
        return cls(dict(spec.conditions), values, spec.seeds)

    def of_row(self, row: int) -> dict[str, Value]:
        """Return one row's values by name."""
        return {name: values[row] for name, values in self.values.items()}

    def only(self, row: int) -> "BatchConditions":
        """Return the conditions of a batch of that row alone. What is read from it counts for this one."""
        if not self.declared:
            return self
        values = {name: [value] for name, value in self.of_row(row).items()}
        return BatchConditions(self.declared, values, [self.seeds[row]], self.read)

    def applied(self, kind: type[C]) -> list[Applied[C]]:
        """Return the conditions of one class that are not nominal in some row."""
        return [
            Applied(name, condition, np.array(self.values[name]), self.seeds)
            for name, condition in self.declared.items()
            if isinstance(condition, kind) and any(value != condition.nominal for value in self.values[name])
        ]

    def for_task(self, convert: Callable[[Sequence[Value]], Any]) -> Mapping[str, Any]:
        """Return what a task reads the values from. `convert` turns those of all rows into its form."""

        def read(name: str) -> Any:
            values = self.values[name]
            self.read.add(name)
            return convert(values)

        return LazyLookup("condition", self.values.keys, read, "the evaluation")

    def start_bytes(self, row: int) -> bytes:
        """Return a row's values that are not nominal, for the hash of its start."""
        unusual = [(name, value) for name, value in self.of_row(row).items() if value != self.declared[name].nominal]
        if not unusual:
            return b""
        return ascii(sorted(unusual)).encode()


# A draw costs as much as a step of a small model, and both sides, the checks and the sweeps ask for the same ones.
@lru_cache(maxsize=1 << 14)
def _quantile(seed: int, name: str) -> float:
    return Stream.CONDITION_VALUES.share(seed, name)


def as_array(values: Sequence[Value], numbers: Callable[[Array], Any] = np.asarray) -> Any:
    """Return a condition's values as an array. Text is always numpy's, and numbers go through `numbers`."""
    array = np.array(values)
    if array.dtype.kind == "U":
        return array
    return numbers(array)
