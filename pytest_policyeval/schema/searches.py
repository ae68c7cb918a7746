"""What a search is asked to do, and what it found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_BUDGET, switch, whole_number

from .batch import BatchSpec
from .conditions.base import Value
from .episode_result import EpisodeResult
from .plan import BASELINE, EvaluationPlan

# What a search runs a batch for. These are sources in explored.csv.
LOOKING, CONFIRMING, SHRINKING = "search", "confirm", "shrink"


@dataclass(frozen=True)
class SearchPlan:
    """One search of an evaluation. Equal plans are one search."""

    # The most episodes in which it looks for a failure.
    budget: int
    # A metric's name. None stands for the least safety margin, if the task has margins.
    guide: str | None = None
    regression: bool = False


def plan_search(evaluation: EvaluationPlan, budget: object, guide: object, regression: object) -> SearchPlan:
    """Check the arguments of `Evaluation.search`, and return their plan."""
    if not evaluation.conditions:
        raise PolicyEvalError(
            f"{evaluation.name} has no conditions to search. Declare some, as in "
            'conditions={"push": vary.Push("trunk", 0, 60)}.'
        )
    if not evaluation.varied:
        raise PolicyEvalError(
            f"the run fixes every condition of {evaluation.name}, so there is nothing to search. Fix fewer of them."
        )
    if guide is not None and not isinstance(guide, str):
        raise PolicyEvalError(f"a search's guide must be the name of a metric, not {guide!r}.")
    if switch(regression, "regression") and BASELINE not in evaluation.checkpoints:
        raise PolicyEvalError(
            f"a search for a regression needs a baseline for {evaluation.name}. Give one with --compare=old.pt, "
            "or compare= in evaluate()."
        )
    if regression and evaluation.is_stored(BASELINE):
        raise PolicyEvalError(
            "a search for a regression runs the baseline in new episodes, which a stored run lacks. Compare with its "
            "checkpoint."
        )
    return SearchPlan(whole_number(budget, "a search's budget", 1, MAX_BUDGET), guide, bool(regression))


class Trial(NamedTuple):
    """One episode of a search."""

    # The policy's.
    batch: BatchSpec
    row: EpisodeResult
    # The baseline's run of it, in a search for a regression.
    baseline: EpisodeResult | None = None

    @property
    def is_failure(self) -> bool:
        """Whether it is what the search looks for: the policy failed, and any baseline did not."""
        return not self.row.success and (self.baseline is None or bool(self.baseline.success))


class Tally(NamedTuple):
    """How some values of the conditions did on fresh seeds."""

    episodes: int
    failed: int
    # None unless the search is for a regression.
    baseline_failed: int | None
    # How many of the policy's episodes differ from each other.
    distinct: int


@dataclass(frozen=True)
class FoundCase:
    """A failure, with its conditions shrunk as far as it still repeats.

    Attributes:
        name: Its name among the search's cases.
        causes: The searched conditions that it needs. With none, it depends at most on its seed.
        example: An episode that shows it. Every row of that batch has the case's conditions.
        tally: How its conditions did on fresh seeds.
        without: The same, with each cause in turn at its nominal value.
        seeds: The seeds by which it is pinned, the example's first. There is none if luck could pass them.
        repeats: Whether the example went the same way when it ran again.
        is_rare: Whether it is one seed's failure, which other seeds hardly repeat.
    """

    name: str
    causes: tuple[str, ...]
    example: Trial
    tally: Tally
    seeds: tuple[int, ...]
    repeats: bool
    is_rare: bool = False
    without: Mapping[str, Tally] = field(default_factory=dict)

    @property
    def conditions(self) -> Mapping[str, Value]:
        return self.example.row.conditions


class SearchedBatch(NamedTuple):
    """A batch that a search ran, and what for."""

    source: str
    batch: BatchSpec


@dataclass(frozen=True)
class SearchResult:
    """One finished search.

    Attributes:
        plan: What it was asked to do.
        guide: What guided it, in words, or None if it had only the verdicts.
        looked: The episodes of its budget that it used.
        found_after: The episodes up to and including its first failure, or None if it found none.
        unconfirmed: The episodes that only the baseline solved, where no regression was confirmed.
        cases: Its failures with different causes.
        batches: All that it ran, in order.
    """

    plan: SearchPlan
    guide: str | None
    looked: int
    found_after: int | None
    unconfirmed: int
    cases: tuple[FoundCase, ...]
    batches: tuple[SearchedBatch, ...]

    @property
    def episodes(self) -> int:
        """All the episodes that were simulated, of both sides and for shrinking too."""
        return sum(each.batch.counted for each in self.batches)
