"""Finding episodes that repeat each other, and so add no evidence."""

import math
from collections.abc import Hashable, Sequence

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import SHARED, EvaluationPlan


class CopyFinder:
    """A record of the episodes seen so far, which says whether the next one repeats any of them."""

    def __init__(self, shared_seeds: bool) -> None:
        self._shared_seeds = shared_seeds
        self._seen: set[Hashable] = set()

    def is_copy(self, evaluation: int, sides: Sequence[EpisodeResult], value: float) -> bool:
        """Return whether an episode repeats an earlier one, and remember it.

        Args:
            evaluation: The index of the episode's evaluation in its suite.
            sides: The policy's episode, and in a comparison also the baseline's.
            value: What the statistical test takes from the episode, or NaN if it does not count.
        """
        if math.isnan(value):
            return False
        # With shared seeds, tests count seeds, so evaluations that repeat each other already count once.
        group = evaluation if self._shared_seeds else None
        key = (group, value, *(row.digest for row in sides))
        if key in self._seen:
            return True
        self._seen.add(key)
        return False


def refuse_shared_starts(plans: Sequence[EvaluationPlan], episodes: Sequence[Sequence[EpisodeResult]]) -> None:
    """Raise an error if evaluations with independent seeds had the same starts.

    Args:
        plans: The evaluations of a suite.
        episodes: The episodes of each evaluation.
    """
    if plans[0].seeding == SHARED:
        return
    evaluations_by_start: dict[str, list[str]] = {}
    for plan, rows in zip(plans, episodes, strict=True):
        sharing_a_start: set[str] = set()
        for start in dict.fromkeys(row.start for row in rows):
            # One start in common is allowed: it may be a fixed start, after which the seeds differ.
            for other in evaluations_by_start.setdefault(start, []):
                if other in sharing_a_start:
                    raise PolicyEvalError(
                        f"{other} and {plan.name} have seeds of their own, but met the same starts, as when both draw "
                        "from one bank of stored starts. Their episodes are then not independent. Remove "
                        'seeds="independent" from the marker, or draw each start from the seed.'
                    )
                sharing_a_start.add(other)
            evaluations_by_start[start].append(plan.name)
