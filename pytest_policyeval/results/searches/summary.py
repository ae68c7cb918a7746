"""One finished search, with all that the reports need of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.searches import SearchResult
from pytest_policyeval.schema.setup import Notice


@dataclass(frozen=True)
class SearchSummary:
    """A search's findings and its episodes.

    Attributes:
        evaluation: The evaluation whose conditions were searched.
        result: What it found.
        rows: The episodes of each of its batches.
        starts: The starting values of each case's example, by the case's name.
        batch_notices: What was noticed as its batches ran.
    """

    evaluation: EvaluationPlan
    result: SearchResult
    rows: Sequence[Sequence[EpisodeResult]]
    starts: Mapping[str, Mapping[str, float]]
    batch_notices: Sequence[Notice] = ()

    def notices(self, sample: Result) -> Iterator[Notice]:
        """Yield what a reader must know before believing it. `sample` is the evaluation's own result."""
        yield from self.batch_notices
        failed = sum(row.success is False for row in sample.rows)
        if failed and not (self.result.cases or self.result.plan.regression):
            yield Notice(
                "search missed failures",
                f"The search found no failure, but {failed:,} of the evaluation's own episodes failed. Give it a "
                "larger budget, or pin one of those.",
            )
        for case in self.result.cases:
            if case.tally.distinct < case.tally.episodes:
                yield Notice(
                    "repeated episodes",
                    f"The {case.tally.episodes:,} fresh seeds of the case {case.name} gave only "
                    f"{counted(case.tally.distinct, 'distinct episode')}, so its count says little about other "
                    "starts. Give each episode a start of its own.",
                )
