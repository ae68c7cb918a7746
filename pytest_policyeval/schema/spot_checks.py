"""This module names the spot checks, and defines the outcome of one."""

from typing import NamedTuple

POLICY_BATCHES = "the policy between batches"
POLICY_ROWS = "the policy between rows"
TASK_BATCHES = "the task between batches"
TASK_ROWS = "the task between rows"
CACHED_EPISODES = "cached episodes"


class SpotCheck(NamedTuple):
    """This is a check that passed or was skipped. A check that proves a leak ends the run instead."""

    name: str
    # Why it was skipped, as a clause that follows "as". None if it passed.
    why_not: str | None = None
