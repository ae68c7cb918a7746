"""This module defines the result of one episode, and the names of the built-in endings."""

import json
import re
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
# How the note of a check that must always hold begins. The step follows.
FIRST_FAILED_AT = "first failed at step"

# The cure in an error about episodes whose `success` is None.
ADD_SUCCESS_RULE = "Add a test marked @pytest.mark.success_rule, or give rules= to evaluate()."


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    """This is one judged episode, without its traces. It becomes a row of episodes.csv."""

    number: int
    seed: int
    # None where the evaluation has neither a rule nor margins.
    success: bool | None
    ending: str
    steps: int
    # Seconds; None where the task has no control period.
    duration: float | None
    total_reward: float
    # What went wrong in the simulation, if anything did.
    problem: str | None
    # A hash of the starting state and the first observation.
    start: str
    # A hash of the start, the final state, the steps and the total reward.
    digest: str
    checks: Mapping[str, bool]
    # The required checks that did not hold, and the rules that made them.
    missed: tuple[str, ...]
    missed_rules: tuple[str, ...]
    # (check, what else is known about its failure)
    notes: tuple[tuple[str, str], ...]
    # Steps on which some part of the action lay outside the task's bounds.
    clipped_steps: int
    # The metrics that apply to this episode, besides total_reward and steps.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # (metric, which way is better), for those that rules recorded.
    directions: tuple[tuple[str, str | None], ...] = ()
    # The policy's value() at the start, where it has one.
    value: float | None = None
    # (metric, low, high), for those that rules recorded with bounds.
    bounds: tuple[tuple[str, float | None, float | None], ...] = ()
    # A hash of the model at the start, such as its sizes and masses. It is empty where that is not known to vary.
    model: str = ""
    # False if the spot check gave the task the same seed and actions again, and got another episode.
    repeatable: bool = True
    # Each condition's value, by name.
    conditions: Mapping[str, float | int | str] = field(default_factory=dict)
    # A hash of the final state, the steps and the total reward, without the start.
    end: str = ""
    # With conditions: like `end`, but of the last observation. A condition that moves nothing may still show there.
    last_seen: str = ""
    # The least safety margin, where the task has margins.
    least_margin: float | None = None

    def is_paired_with(self, other: "EpisodeResult") -> bool:
        """Return whether another checkpoint's run of this episode met the same world, as far as can be seen."""
        return self.repeatable and other.repeatable and (self.start, self.model) == (other.start, other.model)

    @property
    def first_failures(self) -> list[tuple[int, str]]:
        """The step at which each check first failed, where its note says so, with the check's name."""
        matches = ((re.match(rf"{FIRST_FAILED_AT} (\d+) of", note), name) for name, note in self.notes)
        return sorted((int(match[1]), name) for match, name in matches if match)

    @property
    def safe(self) -> bool | None:
        """Whether the episode stayed safe, or None if the task has no margins."""
        if "safe" not in self.metrics:
            return None
        return bool(self.metrics["safe"])


def are_same_rows(first: Sequence[EpisodeResult], second: Sequence[EpisodeResult]) -> bool:
    """Compare rows as they are stored, so that a NaN equals itself and a numpy number the plain one."""

    def stored(rows: Sequence[EpisodeResult]) -> str:
        return json.dumps([astuple(row) for row in rows], default=lambda number: number.item())

    return stored(first) == stored(second)
