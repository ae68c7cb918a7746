"""Episodes that repeat each other, and so are no new evidence."""

import math
from collections.abc import Hashable, Sequence

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import SHARED, EvaluationPlan


class CopyFinder:
    """Says of each episode in turn whether it repeats an earlier one."""

    def __init__(self, shared_seeds: bool) -> None:
        self._shared_seeds = shared_seeds
        self._seen: set[Hashable] = set()

    def is_copy(self, evaluation: int, sides: Sequence[EpisodeResult], value: float) -> bool:
        """`sides` are the policy's episode, and in a comparison the baseline's. `value` is what a test reads off."""
        if math.isnan(value):
            return False
        # Where the seed is the unit, evaluations that repeat each other already count once.
        group = evaluation if self._shared_seeds else None
        key = (group, value, *(row.digest for row in sides))
        if key in self._seen:
            return True
        self._seen.add(key)
        return False


def refuse_shared_starts(plans: Sequence[EvaluationPlan], episodes: Sequence[Sequence[EpisodeResult]]) -> None:
    """Refuse independent seeds that lead to the same starts. `episodes` are each evaluation's."""
    if plans[0].seeding == SHARED:
        return
    met_in: dict[str, list[str]] = {}
    for plan, rows in zip(plans, episodes, strict=True):
        in_common: set[str] = set()
        for start in dict.fromkeys(row.start for row in rows):
            # One start in common is a fixed start, and says nothing of what the seeds go on to draw.
            for other in met_in.setdefault(start, []):
                if other in in_common:
                    raise PolicyEvalError(
                        f"{other} and {plan.name} have seeds of their own, but met the same starts, as when both draw "
                        "from one bank of stored starts. Their episodes are then not independent. Remove "
                        'seeds="independent" from the marker, or draw each start from the seed.'
                    )
                in_common.add(other)
            met_in[start].append(plan.name)
