"""A judged episode, without its traces."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field

# The named ending of an environment that says only that it is over.
TERMINATED = "terminated"
TIME_LIMIT = "time limit"
CUT_SHORT = "cut short"
SIMULATION_PROBLEM = "simulation problem"
BUILT_IN_ENDINGS = (TIME_LIMIT, CUT_SHORT, SIMULATION_PROBLEM)
# The simulation problems that the rollout loop finds itself.
BROKEN_ACTION = "the action was not finite"
BROKEN_DISTURBANCE = "the adversary's action was not finite"
BROKEN_OBSERVATION = "the observation was not finite"
BROKEN_REWARD = "the reward was not finite"


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    number: int
    seed: int
    # None where the evaluation has neither a rule nor margins.
    success: bool | None
    ending: str
    steps: int
    # Seconds; None where the task has no control period.
    duration: float | None
    total_reward: float
    problem: str | None
    start: str
    digest: str
    checks: Mapping[str, bool]
    # The required checks that did not hold, and the rules that made them.
    missed: tuple[str, ...]
    missed_rules: tuple[str, ...]
    # (check, what else is known about its failure)
    notes: tuple[tuple[str, str], ...]
    # Steps on which some part of the action lay outside the task's bounds.
    clipped_steps: int
    # Those that apply, besides total_reward and steps.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # (metric, which way is better), for those that rules recorded.
    directions: tuple[tuple[str, str | None], ...] = ()
    # The policy's value() at the start, where it has one.
    value: float | None = None
    # (metric, low, high), for those that rules recorded with bounds.
    bounds: tuple[tuple[str, float | None, float | None], ...] = ()

    @property
    def safe(self) -> bool | None:
        """None where the task has no margins."""
        return bool(self.metrics["safe"]) if "safe" in self.metrics else None


def are_same_rows(first: Sequence[EpisodeResult], second: Sequence[EpisodeResult]) -> bool:
    """Compare rows as they are stored, so that a NaN equals itself and a numpy number the plain one."""

    def stored(rows: Sequence[EpisodeResult]) -> str:
        return json.dumps([astuple(row) for row in rows], default=lambda number: number.item())

    return stored(first) == stored(second)
