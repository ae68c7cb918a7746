"""The episodes that a gate reads, and the verdict that it returns."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted, episode_list
from pytest_policyeval.results.cases.result import CaseResult
from pytest_policyeval.results.copies import CopyFinder, refuse_shared_starts
from pytest_policyeval.results.result import Rate, Result, pooled
from pytest_policyeval.results.sweeps.result import SweepResult
from pytest_policyeval.schema.cases.case import PinnedCase
from pytest_policyeval.schema.conditions.sweep import EnvelopeRate, SweepPlan
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, POLICY, SHARED, EvaluationPlan, worse_level
from pytest_policyeval.schema.searches import SearchPlan, SearchResult
from pytest_policyeval.stats.samples import Sample

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
# A gate that was missed, or could not be judged, in a test that caught the error.
CAUGHT = "caught"

_EVALUATIONS_LISTED = 4


class Verdict(NamedTuple):
    """The outcome of one gate.

    Attributes:
        status: PASSED, FAILED or SKIPPED.
        message: What the gate found.
        rate: The success rate that the gate required, if it required one.
        note: For a pass, what it showed that a report's own numbers do not.
        safe_rate: The safe rate that the gate required, if it required one.
        precision: The certificate's precision that the gate required, if it required one.
    """

    status: str
    message: str
    rate: float | None = None
    note: str = ""
    safe_rate: float | None = None
    precision: float | None = None


class Gating(NamedTuple):
    """How the gates of a sweep or a search become those of the test that made it."""

    # Wraps the judging, and records an error in it as a failure.
    judging: Callable[[], AbstractContextManager[object]]
    # Records a verdict, and raises if it is a failure.
    record: Callable[[Verdict], None]


NO_BASELINE = Verdict(SKIPPED, "There is no baseline to compare with.")


class EpisodeSource(Protocol):
    """An object that simulates episodes as gates ask for them."""

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        """Return all of one side's episodes."""

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[EpisodeResult]]:
        """Return the episodes of one batch, by role."""

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        """Make the report hold at least this many episodes."""

    def confirm(self, plan: EvaluationPlan) -> None:
        """Raise an error if the task has changed, so that its episodes no longer stand for it."""

    def sweep(self, plan: EvaluationPlan, sweep: SweepPlan) -> SweepResult:
        """Return a sweep's episodes, and make the report hold them."""

    def report_envelope(self, plan: EvaluationPlan, sweep: SweepPlan, rate: EnvelopeRate) -> None:
        """Make the report give a sweep's envelope at this rate."""

    def search(self, plan: EvaluationPlan, search: SearchPlan) -> SearchResult:
        """Return what a search finds, and make the report hold it."""

    def case(self, plan: EvaluationPlan, case: PinnedCase) -> CaseResult:
        """Return a pinned case's episodes, and make the report hold them."""


class Pair(NamedTuple):
    """One episode, with the baseline's run of it if there is a baseline."""

    # The episode's index in the pool's whole list of episodes.
    position: int
    row: EpisodeResult
    baseline: EpisodeResult | None

    @property
    def digests(self) -> tuple[str, str | None]:
        """The digests of both sides. Pairs with equal digests are copies of each other."""
        if self.baseline is None:
            return self.row.digest, None
        return self.row.digest, self.baseline.digest


class EpisodeValue(NamedTuple):
    """What a sequential test takes from one episode."""

    value: int
    is_copy: bool


@dataclass(frozen=True)
class EpisodePool:
    """One checkpoint's episodes in one evaluation or several, read whole or one at a time.

    Attributes:
        name: The name of the evaluation or the suite.
        plans: Its evaluations. They all have the same number of episodes.
        source: The source of the episodes.
        siblings: The evaluations under the same marker.
        role: Whose episodes these are, the policy's or the baseline's.
        is_suite: Whether a test asked for them as a suite.
    """

    name: str
    plans: Sequence[EvaluationPlan]
    source: EpisodeSource
    siblings: Sequence[EvaluationPlan] = ()
    role: str = POLICY
    is_suite: bool = False

    @cached_property
    def label(self) -> str:
        """What messages call the checkpoint."""
        labels = {plan.checkpoints[self.role].label for plan in self.plans}
        if len(labels) == 1:
            return labels.pop()
        return f"the {self.role}"

    @property
    def size(self) -> int:
        """The planned number of episodes, in all evaluations together."""
        return sum(plan.episodes for plan in self.plans)

    @property
    def level(self) -> float:
        """The one-sided significance level at which `worse` is tested."""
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
        """All the episodes. Reading this simulates those that have not run yet."""
        results = [self.source.result(plan, self.role) for plan in self.plans]
        refuse_shared_starts(self.plans, [result.rows for result in results])
        return pooled(results, self.plans[0])

    @cached_property
    def baseline(self) -> "EpisodePool | None":
        """The baseline's episodes, or None unless every evaluation has a baseline."""
        if self.role == POLICY and all(BASELINE in plan.checkpoints for plan in self.plans):
            return replace(self, role=BASELINE)
        return None

    def all_pairs(self) -> list[Pair]:
        """Return every episode, each with the baseline's."""
        baseline_rows: Sequence[EpisodeResult | None] = [None] * self.size
        if self.baseline:
            baseline_rows = self.baseline.result.rows
        pairs = zip(self.result.rows, baseline_rows, strict=True)
        return [Pair(position, row, baseline) for position, (row, baseline) in enumerate(pairs)]

    def _pairs_in_rounds(self) -> Iterator[Pair]:
        """Yield one episode from each evaluation in turn, and simulate batches as they are needed."""
        episodes = self.plans[0].episodes
        batch_size = self.plans[0].batch
        for start in range(0, episodes, batch_size):
            batches = [self.source.batch(plan, start // batch_size) for plan in self.plans]
            for row in range(len(batches[0][self.role])):
                for evaluation, batch in enumerate(batches):
                    baseline = batch[BASELINE][row] if self.baseline else None
                    yield Pair(evaluation * episodes + start + row, batch[self.role][row], baseline)

    def readings(self, seen: list[Pair], value_of: Callable[[Pair], int], *, paired: bool) -> Iterator[EpisodeValue]:
        """Read episodes one at a time, for a sequential test.

        Args:
            seen: A list to which each episode is added as it is read.
            value_of: Returns what the test takes from an episode.
            paired: Whether an episode is a copy only if the baseline's is one too.
        """
        finder = CopyFinder(self.shared_seeds)
        for pair in self._pairs_in_rounds():
            seen.append(pair)
            sides = [pair.row]
            if paired and pair.baseline:
                sides.append(pair.baseline)
            value = value_of(pair)
            evaluation = pair.position // self.plans[0].episodes
            yield EpisodeValue(value, finder.is_copy(evaluation, sides, value))

    def rounds_before_horizon(self, readings: Iterator[EpisodeValue]) -> Iterator[Sample]:
        """Group a suite's readings into rounds. The last round is left to the fixed-size test."""
        for _ in range(self.plans[0].episodes - 1):
            one_round = list(islice(readings, len(self.plans)))
            values = np.array([[reading.value] for reading in one_round], float)
            copies = np.array([[reading.is_copy] for reading in one_round])
            yield Sample(values, self.shared_seeds, copies)

    def stop_after(self, seen: Sequence[Pair]) -> str:
        """Keep the episodes seen in the report, and return a phrase such as "after 8 of 100 episodes"."""
        count = len(self.plans)
        rows = [pair.row for pair in seen]
        refuse_shared_starts(self.plans, [rows[evaluation::count] for evaluation in range(count)])
        for plan in self.plans:
            self.source.keep(plan, len(seen) // count)
        return f"after {len(seen):,} of {counted(self.size, 'episode')}"

    def listed(self, positions: Iterable[int]) -> str:
        """List episodes for a message. For a suite, count them by evaluation."""
        if not self.is_suite:
            return episode_list(list(positions))
        episodes = self.plans[0].episodes
        counts = Counter(self.plans[position // episodes].name for position in positions)
        most_common = counts.most_common(_EVALUATIONS_LISTED)
        text = ", ".join(f"{counted(count, 'episode')} of {name}" for name, count in most_common)
        if len(counts) > _EVALUATIONS_LISTED:
            text += f" and {counted(len(counts) - _EVALUATIONS_LISTED, 'more evaluation')}"
        return text

    @property
    def success(self) -> Rate:
        if self.result.success is None:
            raise self.no_success_rule()
        return self.result.success

    def no_success_rule(self) -> PolicyEvalError:
        """Return the error for a success rate that does not exist."""
        return PolicyEvalError(
            f"{self.name} has no success rule, so it has no success rate. "
            "Add a test that takes episode, and mark it @pytest.mark.success_rule."
        )

    def no_margins(self) -> PolicyEvalError:
        """Return the error for a safe rate that does not exist."""
        which = "a task" if self.is_suite else "the task"
        return PolicyEvalError(f"{which} of {self.name} has no margins, so it has no safe rate. Give it margins.")

    def refuse_copies(self, digests: Sequence[object]) -> None:
        """Raise an error if most episodes are copies. Fewer copies only add no evidence."""
        distinct = len(set(digests))
        if 2 * distinct < len(digests):
            raise PolicyEvalError(
                f"the {len(digests):,} episodes of {self.name} were {counted(distinct, 'distinct episode')}, "
                "and copies add no evidence. Make the task draw each start from its seed."
            )
