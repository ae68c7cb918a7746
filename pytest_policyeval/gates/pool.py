"""What a gate reads: one checkpoint's episodes in one evaluation or several, whole or one after another."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, episode_list
from pytest_policyeval.results.copies import CopyFinder, refuse_shared_starts
from pytest_policyeval.results.result import Rate, Result, pooled
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, POLICY, SHARED, EvaluationPlan, worse_level
from pytest_policyeval.stats.samples import Sample

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
# A gate that was missed, or could not be judged, in a test that caught the error.
CAUGHT = "caught"


class Verdict(NamedTuple):
    status: str
    message: str
    # The success rate that the gate required, if it was of that kind.
    rate: float | None = None
    # For a pass: what it showed that a report's own numbers do not.
    note: str = ""


class EpisodeSource(Protocol):
    """Simulates episodes as they are asked for."""

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        """All of them."""

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[EpisodeResult]]:
        """By role."""

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        """The report must hold at least this many."""

    def confirm(self, plan: EvaluationPlan) -> None:
        """Raise an error if the task has changed, so that its episodes no longer stand for it."""


class Pair(NamedTuple):
    # In the pool's whole list of episodes.
    place: int
    row: EpisodeResult
    # The baseline's.
    twin: EpisodeResult | None


class Reading(NamedTuple):
    """What a sequential test takes from one episode."""

    value: int
    is_copy: bool


@dataclass(frozen=True)
class EpisodePool:
    name: str
    plans: Sequence[EvaluationPlan]
    supply: EpisodeSource
    # The evaluations under the same marker.
    siblings: Sequence[EvaluationPlan] = ()
    role: str = POLICY
    is_suite: bool = False

    @cached_property
    def label(self) -> str:
        labels = {plan.checkpoints[self.role].label for plan in self.plans}
        return labels.pop() if len(labels) == 1 else f"the {self.role}"

    @property
    def size(self) -> int:
        return sum(plan.episodes for plan in self.plans)

    @property
    def level(self) -> float:
        """At which `worse` is tested."""
        return worse_level(self.plans)

    @property
    def stops_early(self) -> bool:
        return self.plans[0].early_stop

    @property
    def is_pooled(self) -> bool:
        return len(self.plans) > 1

    @property
    def shared_seeds(self) -> bool:
        return self.plans[0].seeding == SHARED

    @cached_property
    def result(self) -> Result:
        results = [self.supply.result(plan, self.role) for plan in self.plans]
        refuse_shared_starts(self.plans, [result.rows for result in results])
        return pooled(results, self.plans[0])

    @cached_property
    def baseline(self) -> "EpisodePool | None":
        compared = self.role == POLICY and all(BASELINE in plan.checkpoints for plan in self.plans)
        return replace(self, role=BASELINE) if compared else None

    def all_seen(self) -> list[Pair]:
        twins = self.baseline.result.rows if self.baseline else [None] * self.size
        return [Pair(place, *pair) for place, pair in enumerate(zip(self.result.rows, twins, strict=True))]

    def one_by_one(self, seen: list[Pair]) -> Iterator[Pair]:
        """In rounds of one episode from each evaluation. Each is added to `seen` as it is read."""
        first = self.plans[0]
        for start in range(0, first.episodes, first.batch):
            batches = [self.supply.batch(plan, start // first.batch) for plan in self.plans]
            for row in range(len(batches[0][self.role])):
                for index, batch in enumerate(batches):
                    twin = batch[BASELINE][row] if self.baseline else None
                    seen.append(Pair(index * first.episodes + start + row, batch[self.role][row], twin))
                    yield seen[-1]

    def readings(self, seen: list[Pair], value_of: Callable[[Pair], int], *, paired: bool) -> Iterator[Reading]:
        """Read episodes one by one. With `paired`, an episode is a copy only if the baseline's is one too."""
        finder = CopyFinder(self.shared_seeds)
        for each in self.one_by_one(seen):
            rows = [each.row, each.twin] if paired and each.twin else [each.row]
            value = value_of(each)
            yield Reading(value, finder.is_copy(each.place // self.plans[0].episodes, rows, value))

    def rounds_before_horizon(self, readings: Iterator[Reading]) -> Iterator[Sample]:
        """Group a suite's readings into rounds. The last round is left to the fixed test."""
        for _ in range(self.plans[0].episodes - 1):
            values, copies = zip(*islice(readings, len(self.plans)), strict=True)
            yield Sample(np.array(values, float)[:, None], self.shared_seeds, np.array(copies)[:, None])

    def stop_after(self, seen: Sequence[Pair]) -> str:
        """Have the report end no sooner. Returns the words for where that is."""
        count = len(self.plans)
        refuse_shared_starts(self.plans, [[each.row for each in seen[index::count]] for index in range(count)])
        for plan in self.plans:
            self.supply.keep(plan, len(seen) // count)
        return f"after {len(seen):,} of {counted(self.size, 'episode')}"

    def listed(self, places: Iterable[int]) -> str:
        if not self.is_suite:
            return episode_list(list(places))
        counts = Counter(self.plans[place // self.plans[0].episodes].name for place in places)
        shown = [f"{counted(count, 'episode')} of {name}" for name, count in counts.most_common(4)]
        return ", ".join(shown) + (f" and {counted(len(counts) - 4, 'more evaluation')}" if len(counts) > 4 else "")

    @property
    def success(self) -> Rate:
        if self.result.success is None:
            raise self.unjudged()
        return self.result.success

    def unjudged(self) -> PolicyEvalError:
        return PolicyEvalError(
            f"{self.name} has no success rule, so it has no success rate. "
            "Add a test that takes episode, and mark it @pytest.mark.success_rule."
        )

    def no_margins(self) -> PolicyEvalError:
        which = "a task" if self.is_suite else "the task"
        return PolicyEvalError(f"{which} of {self.name} has no margins, so it has no safe rate. Give it margins.")

    def refuse_copies(self, episodes: Sequence[object]) -> None:
        """Refuse a task that mostly repeats itself. Fewer copies are only left out of what must be shown."""
        if 2 * (distinct := len(set(episodes))) < len(episodes):
            raise PolicyEvalError(
                f"the {len(episodes):,} episodes of {self.name} were {counted(distinct, 'distinct episode')}, and "
                "copies show nothing. Make the task draw each start from its seed."
            )
