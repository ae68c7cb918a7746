"""What a gate reads: one checkpoint's episodes in one evaluation or several, whole or one after another."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..records.errors import PolicyEvalError
from ..records.plan import BASELINE, POLICY, EvaluationPlan, worse_level
from ..records.rows import Row
from ..records.text import counted, episode_list
from ..stats.overlap import overlap
from .results import Rate, Result, pooled

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


class Verdict(NamedTuple):
    status: str
    message: str
    # The success rate that the gate required, if it was of that kind.
    rate: float | None = None
    # For a pass: what it showed that a report's own numbers do not.
    note: str = ""


class Supply(Protocol):
    """Simulates episodes as they are asked for."""

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        """All of them."""

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[Row]]:
        """By role."""

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        """The report must hold at least this many."""


class Seen(NamedTuple):
    # In the pool's whole list of episodes.
    place: int
    row: Row
    # The baseline's.
    twin: Row | None


@dataclass(frozen=True)
class Pool:
    name: str
    plans: Sequence[EvaluationPlan]
    supply: Supply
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

    def stops_early(self, showing: bool) -> bool:
        """A gate that must show something reads a whole suite: a few rounds cannot tell its overlap."""
        return self.plans[0].early_stop and not (showing and len(self.plans) > 1)

    def overlap(self, values: ArrayLike) -> float:
        """Of a value for each episode, NaN where absent."""
        return overlap(np.asarray(values, np.float64).reshape(len(self.plans), -1))

    @cached_property
    def result(self) -> Result:
        return pooled([self.supply.result(plan, self.role) for plan in self.plans], self.plans[0].rules)

    @cached_property
    def baseline(self) -> "Pool | None":
        compared = self.role == POLICY and all(BASELINE in plan.checkpoints for plan in self.plans)
        return replace(self, role=BASELINE) if compared else None

    def all_seen(self) -> list[Seen]:
        twins = self.baseline.result.rows if self.baseline else [None] * self.size
        return [Seen(place, *pair) for place, pair in enumerate(zip(self.result.rows, twins, strict=True))]

    def one_by_one(self, seen: list[Seen]) -> Iterator[Seen]:
        """In rounds of one episode from each evaluation. Each is added to `seen` as it is read."""
        first = self.plans[0]
        for start in range(0, first.episodes, first.batch):
            batches = [self.supply.batch(plan, start // first.batch) for plan in self.plans]
            for row in range(len(batches[0][self.role])):
                for index, batch in enumerate(batches):
                    twin = batch[BASELINE][row] if self.baseline else None
                    seen.append(Seen(index * first.episodes + start + row, batch[self.role][row], twin))
                    yield seen[-1]

    def stop_after(self, seen: Sequence[Seen]) -> str:
        """Have the report end no sooner. Returns the words for where that is."""
        for plan in self.plans:
            self.supply.keep(plan, len(seen) // len(self.plans))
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
        """A bound takes each episode for new evidence."""
        if 2 * (distinct := len(set(episodes))) < len(episodes):
            raise PolicyEvalError(
                f"the {len(episodes):,} episodes of {self.name} were {counted(distinct, 'distinct episode')}, and "
                "copies show nothing. Make the task draw each start from its seed."
            )


def alike(effect: float) -> str:
    """What a gate that allowed for an overlap adds to its message."""
    words = f" Its evaluations go alike on the same seeds, so {effect:.1f} episodes count as one."
    return words if effect > 1 else ""


def fresh_run(episodes: int | None, pool: Pool) -> str:
    """The end of an undecided gate's message. More episodes for the same run would be a second try at one test."""
    if episodes is None:
        return "If these numbers hold, no number of episodes would show it."
    # Power is not quite monotonic, and this many were too few.
    each = -(-max(episodes, 1 + pool.size) // len(pool.plans))
    count = counted(each, "episode") + (" of each evaluation" if len(pool.plans) > 1 else "")
    fixed = " without early stopping" if pool.stops_early(showing=True) else ""
    return (
        f"If these numbers hold, a fresh run of about {count}{fixed} has an 80% chance to settle it: "
        f"--episodes={each} --policy-seed={pool.plans[0].seed + 1}."
    )
