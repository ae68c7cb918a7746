"""A pinned case: some episodes that a policy must solve in every run."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.batch import SEED_LIMIT, BatchSeeds, BatchSpec
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.plan import POLICY, EvaluationPlan

MAX_NAME_LENGTH = 100
# A name is part of a pytest id, of a command and of a file's name.
NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_NAME_LENGTH - 1}}}")
# This leaves room for what may be added at either end.
_LONGEST_MADE_NAME = 60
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
        evaluation: The name of its task, with its split.
        conditions: The value of each condition. One that is left out is nominal.
        seeds: The seeds of its episodes.
        place: Where the first of them runs. Another runs as many rows away as its seed differs.
        must_succeed: The share of its episodes that must succeed.
        known: Whether it may fail.
        note: Text for people.
        drawn: The conditions that the batch's other rows draw. They have the case's values of the rest.
        start: The starting values of its first episode, by name.
        adversary: The reference of the adversary that it runs against, if it has one.
        actions: The action mode that it runs in. None stands for the run's.
        engine: The engine that it runs on, likewise.
        failed_by: The content digest of the checkpoint in which it was found, if that has one.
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
    adversary: str | None = None
    actions: str | None = None
    engine: str | None = None
    failed_by: str | None = None

    @property
    def gate_name(self) -> str:
        return f"cases[{self.name}]"

    @property
    def needed(self) -> int:
        """How many of its episodes must succeed."""
        return max(1, math.ceil(self.must_succeed * len(self.seeds) - 1e-9))

    def has_episodes_of(self, other: "PinnedCase") -> bool:
        """Return whether two cases run the same episodes, whatever they are called."""
        settings = attrgetter("evaluation", "conditions", "adversary", "actions")
        return set(self.seeds) == set(other.seeds) and settings(self) == settings(other)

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
    plan = replace(plan, actions=case.actions or plan.actions, engine=case.engine or plan.engine)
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


def refuse_other_adversary(case: PinnedCase, running: Sequence[str | None]) -> None:
    """Raise unless a case's adversary is among those that its evaluation runs against. None stands for having none."""
    if case.adversary in running:
        return
    pinned = "no adversary" if case.adversary is None else f"the adversary {case.adversary}"
    found = ", ".join(each or "none" for each in running)
    raise PolicyEvalError(
        f"the case {case.name} was pinned against {pinned}, but {case.evaluation} has {found} in this run. Declare "
        'that adversary, or change the case\'s "adversary".'
    )


def name_from(text: str) -> str:
    """Return a name for a case that is made of any text. Different texts give different names."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).lstrip(".-")[:_LONGEST_MADE_NAME]
    if name == text:
        return name
    return f"{name or 'case'}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:4]}"


def unused_name(name: str, used: Collection[str]) -> str:
    """Return the name, with a number after it if it is taken."""
    unused, count = name, 1
    while unused in used:
        count += 1
        unused = f"{name}-{count}"
    return unused
