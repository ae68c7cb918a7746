"""A pinned case: some episodes that a policy must solve in every run."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_policyeval.schema.batch import SEED_LIMIT, BatchSeeds, BatchSpec
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan

MAX_NAME_LENGTH = 100
# A name is part of a pytest id, of a command and of a file's name.
NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_NAME_LENGTH - 1}}}")
# A starting value is the same if it is within this, both as an amount and as a share of itself.
_ROUNDING = 1e-5


class Place(NamedTuple):
    """Where a case's first seed runs. An episode's last bits depend on it, and a stored start on its number."""

    # The batch's.
    number: int
    width: int
    row: int
    # How many of the batch's first rows run, at least.
    rows: int


@dataclass(frozen=True)
class PinnedCase:
    """One case of a cases file.

    Attributes:
        name: Its name in the file.
        evaluation: The name of its evaluation under its marker.
        conditions: The value of each condition. One that is left out is nominal.
        seeds: The seeds of its episodes.
        place: Where the first of them runs. Another runs as many rows away as its seed differs.
        must_succeed: The share of its episodes that must succeed.
        known: Whether it may fail.
        note: Text for people.
        drawn: The conditions that the batch's other rows draw. They have the case's values of the rest.
        start: The starting values of its first episode, by name.
    """

    name: str
    evaluation: str
    conditions: Mapping[str, Value]
    seeds: tuple[int, ...]
    place: Place
    must_succeed: float = 1.0
    known: bool = False
    note: str = ""
    drawn: tuple[str, ...] = ()
    start: Mapping[str, float] = field(default_factory=dict)

    @property
    def gate_name(self) -> str:
        return f"cases[{self.name}]"

    @property
    def needed(self) -> int:
        """How many of its episodes must succeed."""
        return max(1, math.ceil(self.must_succeed * len(self.seeds) - 1e-9))

    def has_episodes_of(self, other: "PinnedCase") -> bool:
        """Return whether two cases run the same episodes, whatever they are called."""
        same_seeds = set(self.seeds) == set(other.seeds)
        return same_seeds and (self.evaluation, self.conditions) == (other.evaluation, other.conditions)

    def moved(self, start: Mapping[str, float]) -> list[str]:
        """Return the names of the starting values that an episode lacks, or has otherwise beyond rounding."""
        return [
            name
            for name, value in self.start.items()
            if not math.isclose(value, start.get(name, math.nan), rel_tol=_ROUNDING, abs_tol=_ROUNDING)
        ]


class CaseEpisode(NamedTuple):
    """Where one of a case's episodes runs."""

    batch: BatchSpec
    row: int


def episodes_of(case: PinnedCase, plan: EvaluationPlan) -> list[CaseEpisode]:
    """Return where each of a case's seeds runs. Neither the run's seed, its width nor its fixed values have a part."""
    values = {name: case.conditions.get(name, condition.nominal) for name, condition in plan.conditions.items()}
    width = case.place.width
    first = case.place.number * width + case.place.row
    numbers = [(first + seed - case.seeds[0]) % SEED_LIMIT for seed in case.seeds]
    rows_by_batch: dict[int, list[int]] = {}
    for number in numbers:
        rows_by_batch.setdefault(number // width, []).append(number % width)
    batches = {}
    for number, rows in rows_by_batch.items():
        seeds = [(case.seeds[0] - first + number * width + row) % SEED_LIMIT for row in range(width)]
        counted = max(rows) + 1
        if number == case.place.number:
            counted = max(counted, case.place.rows)
        fixed = {name: value for name, value in values.items() if name not in case.drawn}
        batch = plan.batch_of(POLICY, number, BatchSeeds(seeds, counted), fixed)
        batches[number] = batch.choosing({name: dict.fromkeys(rows, values[name]) for name in case.drawn})
    return [CaseEpisode(batches[number // width], number % width) for number in numbers]


def name_from(text: str) -> str:
    """Return a name for a case that is made of any text."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).lstrip(".-")
    # This leaves room for what may be added at either end.
    return name[: MAX_NAME_LENGTH - 20] or "case"


def unused_name(name: str, used: Collection[str]) -> str:
    """Return the name, with a number after it if it is taken."""
    unused, count = name, 1
    while unused in used:
        count += 1
        unused = f"{name}-{count}"
    return unused
