"""A batch that describes itself. The ledger, the cache and replays all take its identity from here."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from pytest_policyeval.base.validation import MAX_EPISODES

from .conditions.base import Condition, Value

SEED_LIMIT = 2**32


class TaskRef(NamedTuple):
    """Names a task, with the rules that judge it."""

    # A run knows a task's live objects, and the fixtures of its rules, only by this name.
    evaluation: str
    task: str
    split: str | None
    engine: str
    rules: tuple[str, ...]
    # Whether the metrics for hardware are measured.
    hardware: bool = False


class PolicyRef(NamedTuple):
    """Names a policy by its content. It holds no path, so all machines agree on it."""

    # None for what cannot be hashed: a server, a function or most objects.
    sha256: str | None
    weights: str
    chunk: int | None
    load: str | None
    observe: str | None
    act: str | None
    # Counts the evaluation's earlier players that agree in all of the above. Their companion files, arguments or
    # live state may still differ, and comparing a checkpoint with itself is meant to run it twice.
    occurrence: int


@dataclass(frozen=True)
class BatchSpec:
    """Everything in a run's settings that can change one batch's results. Equal specs are simulated once."""

    task: TaskRef
    policy: PolicyRef
    adversary: PolicyRef | None
    # One for each row, the padding included. The width is part of the result.
    seeds: Sequence[int]
    # The first this many rows are stepped and judged. The others only keep the width fixed.
    counted: int
    # Row `i` is episode `number * width + i`, which rules can read.
    number: int
    actions: str
    # None: as under the policy's own trainer.
    clip: bool | None
    allow_infinite: bool
    # What reports call the policy. It is no part of the identity.
    role: str = field(compare=False)
    # By name. Each row draws a condition from its seed, unless `fixed` has a value for all rows, or `chosen` has one
    # for that row. There, None stands for a draw.
    conditions: tuple[tuple[str, Condition], ...] = ()
    fixed: tuple[tuple[str, Value], ...] = ()
    chosen: tuple[tuple[str, tuple[Value | None, ...]], ...] = ()
    # Whether it is a second run of an otherwise equal batch, which shows if that repeats.
    is_repeat: bool = False
    # In a selection or a bisection, which of the checkpoints plays. Two of them may differ only in a companion file.
    candidate: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", _compact(self.seeds))

    @property
    def evaluation(self) -> str:
        return self.task.evaluation

    @property
    def width(self) -> int:
        return len(self.seeds)

    @property
    def numbers(self) -> range:
        """The numbers of the episodes that count."""
        first = self.number * self.width
        return range(first, first + self.counted)

    @property
    def row_numbers(self) -> range:
        """The episode number of every row, the padding included. It chooses the row's start from a bank."""
        return range(self.number * self.width, (self.number + 1) * self.width)

    @property
    def label(self) -> str:
        """The batch's name in messages."""
        return f"episodes {self.numbers[0]} to {self.numbers[-1]} of {self.evaluation}"

    def choosing(self, values: Mapping[str, Mapping[int, Value]]) -> "BatchSpec":
        """Return the batch with these values of conditions, which are by name and then by row."""
        chosen = tuple((name, tuple(map(by_row.get, range(self.width)))) for name, by_row in sorted(values.items()))
        return replace(self, chosen=chosen)

    def settings_digest(self) -> str:
        """Hash every field but the names that hold only within this run.

        A store that outlives the run adds the contents of the task, the rules and the players in their place.
        """
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        del values["policy"], values["adversary"], values["candidate"]
        values["task"] = self.task._replace(evaluation="")
        values["seeds"] = list(self.seeds)
        return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()


class BatchSeeds(NamedTuple):
    """The seeds of one batch, and how many of its first rows count."""

    seeds: Sequence[int]
    counted: int


@dataclass(frozen=True)
class Seeded:
    """The `count` episodes of a run's seed."""

    seed: int
    count: int
    # Where an evaluation's own seeds start.
    offset: int = 0

    def batches(self, width: int) -> Iterator[BatchSeeds]:
        """Yield the episodes in batches of `width` rows, the last one padded."""
        for number in range(math.ceil(self.count / width)):
            yield self.batch(number, width)

    def batch(self, number: int, width: int) -> BatchSeeds:
        start = number * width
        first = episode_seed(self.seed, start, self.offset)
        seeds: Sequence[int] = range(first, first + width)
        if seeds[-1] >= SEED_LIMIT:
            seeds = [seed % SEED_LIMIT for seed in seeds]
        return BatchSeeds(seeds, counted=max(0, min(width, self.count - start)))


def episode_seed(run_seed: int, number: int, offset: int = 0) -> int:
    return (run_seed * MAX_EPISODES + offset + number) % SEED_LIMIT


def _compact(seeds: Sequence[int]) -> Sequence[int]:
    """Return consecutive seeds as a range. That keeps a large plan small, and gives equal seeds one form."""
    if isinstance(seeds, range) and seeds.step == 1:
        return seeds
    plain = tuple(int(seed) for seed in seeds)
    consecutive = range(plain[0], plain[0] + len(plain))
    if plain == tuple(consecutive):
        return consecutive
    return plain
