"""What the spot check did for one batch."""

from typing import NamedTuple

POLICY_BATCHES = "the policy between batches"
POLICY_ROWS = "the policy between rows"
TASK_BATCHES = "the task between batches"
TASK_ROWS = "the task between rows"
CACHED_EPISODES = "cached episodes"


class SpotCheck(NamedTuple):
    """One check that held, or that could not be made. One that proves a leak ends the run instead."""

    name: str
    # A clause that follows "as". None where the check was made.
    why_not: str | None = None
