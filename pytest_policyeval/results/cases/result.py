"""One pinned case that has run. Its gate and all reports read it from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.cases.case import CaseEpisode, PinnedCase
from pytest_policyeval.schema.episode_result import ADD_SUCCESS_RULE, EpisodeResult
from pytest_policyeval.schema.searches import Trial


@dataclass(frozen=True)
class CaseResult:
    """A pinned case, with the episode of each of its seeds."""

    case: PinnedCase
    episodes: Sequence[Trial]

    @classmethod
    def of(
        cls, case: PinnedCase, episodes: Sequence[CaseEpisode], rows_of: Callable[[BatchSpec], Sequence[EpisodeResult]]
    ) -> "CaseResult":
        """Pick a case's episodes from their batches. Raises if no rule has judged them."""
        rows = {batch: rows_of(batch) for batch in dict.fromkeys(each.batch for each in episodes)}
        result = cls(case, [Trial(batch, rows[batch][row]) for batch, row in episodes])
        if any(each.row.success is None for each in result.episodes):
            raise PolicyEvalError(
                f"the case {case.name} must succeed, but {case.evaluation} has no success rule. {ADD_SUCCESS_RULE}"
            )
        return result

    @property
    def failures(self) -> list[Trial]:
        return [each for each in self.episodes if each.is_failure]

    @property
    def succeeded(self) -> int:
        return len(self.episodes) - len(self.failures)

    @property
    def holds(self) -> bool:
        return self.succeeded >= self.case.needed

    @property
    def recording_name(self) -> str:
        """What its recording goes by. A search of the same run may find a case of the same name."""
        return f"pinned-{self.case.name}"


def refuse_moved_start(case: PinnedCase, start: Mapping[str, float]) -> None:
    """Raise if a case's first seed no longer starts as it did when it was pinned."""
    moved = case.moved(start)
    if not moved:
        return
    name = moved[0]
    now = "the task has no such value now"
    if name in start:
        now = f"is now {start[name]:g}"
    others = ""
    if len(moved) > 1:
        others = f" ({len(moved):,} values have moved)"
    raise PolicyEvalError(
        f'the start of the case {case.name} has moved. In its "start", {name!r} was {case.start[name]:g}, and {now}'
        f"{others}. So its seed gives another episode than the one that was pinned, and a pass would mean nothing. "
        "Undo the change to the task, or delete the case, and find and pin the failure again. To accept the change, "
        'delete only its "start".'
    )
