"""The choice of a checkpoint among those of a training run: what is asked for, and what comes of it.

report.json holds a `Selection` and a `Bisection` field by field.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError

SELECT, BISECT = "select", "bisect"
BY_SUCCESS, BY_REWARD = "success", "reward"
BISECT_GATE = "policy-bisect"
USUAL_FALL = 0.1


class AskedChoice(NamedTuple):
    """What a run is asked to choose."""

    # SELECT or BISECT.
    kind: str
    # A run folder or a pattern, with any options for loading its checkpoints.
    run: object
    # The most episodes to simulate.
    budget: int | None = None
    # The loss of success rate that a bisection looks for.
    fall: float = USUAL_FALL

    @classmethod
    def of(cls, select: object, bisect: object, budget: int | None, tolerance: float | None) -> "AskedChoice | None":
        """Return what these options ask for. Each is None if it was not given."""
        if select is not None and bisect is not None:
            raise PolicyEvalError("a run either selects a checkpoint or bisects them. Ask for one of the two.")
        if select is not None:
            return cls(SELECT, select, budget)
        if bisect is not None:
            return cls(BISECT, bisect, budget, tolerance or USUAL_FALL)
        return None


@dataclass(frozen=True)
class Candidate:
    """One checkpoint, and how it did on the first seeds, which all of them ran.

    Attributes:
        checkpoint: Its reference, with any options.
        step: Its training step, if that is known.
        score: Its success rate, or its mean reward. None if every episode had a simulation problem.
        low: The lower end of the score's confidence interval.
        high: The upper end.
        episodes: All that it ran, later ones too.
    """

    checkpoint: str
    step: int | None
    score: float | None
    low: float | None
    high: float | None
    episodes: int


@dataclass(frozen=True)
class Selection:
    """The best of some checkpoints.

    Attributes:
        chosen: Its reference.
        by: BY_SUCCESS or BY_REWARD.
        candidates: All of them, in the order of training.
        episodes: How many were simulated to choose.
        first_episodes: How many of them each candidate's score is from.
    """

    chosen: str
    by: str
    candidates: tuple[Candidate, ...]
    episodes: int
    first_episodes: int


@dataclass(frozen=True)
class Confirmation:
    """The test, on fresh seeds, that a checkpoint is worse than a reference."""

    reference: str
    episodes: int
    succeeded: int
    reference_succeeded: int
    p_value: float
    approximate: bool


@dataclass(frozen=True)
class Bisection:
    """The first checkpoint of a run that got worse.

    Attributes:
        first_bad: Its reference, or None if there is none.
        last_good: The last one before it that is clearly better, or None likewise.
        confirmation: What shows that it is worse, or None likewise.
        fall: The loss of success rate that was looked for.
        against: The policy that each was compared with, or None for the best one before it.
        candidates: All of them, in the order of training.
        left_out: The checkpoints that have no place in that order.
        episodes: How many were simulated to find it.
        first_episodes: How many of them each candidate's score is from.
    """

    first_bad: str | None
    last_good: str | None
    confirmation: Confirmation | None
    fall: float
    against: str | None
    candidates: tuple[Candidate, ...]
    left_out: tuple[str, ...]
    episodes: int
    first_episodes: int
