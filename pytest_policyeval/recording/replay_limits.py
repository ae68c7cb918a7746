"""This module limits a replay, which runs the user's code and so may hang."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from pytest_policyeval.rollout.loop import Heartbeat, StopRollout
from pytest_policyeval.rollout.runner import Runner

# This makes the context that puts one replay under the run's time-out.
Timed = Callable[[], AbstractContextManager[object]]

_SHARE_OF_TIMEOUT = 0.7


def limited_heartbeat(runner: Runner, heartbeat: Heartbeat, max_steps: float = math.inf) -> Heartbeat:
    """Return a heartbeat that also ends the replay, by raising an exception.

    It raises `TimeoutError` before --policy-timeout would end the whole run.

    Args:
        runner: The runner that does the replay.
        heartbeat: The heartbeat to call on every step.
        max_steps: The number of steps after which it raises `StopRollout`.
    """
    deadline = time.monotonic() + _SHARE_OF_TIMEOUT * (runner.job.settings.timeout or math.inf)
    steps = 0

    def beat(fraction: float) -> None:
        nonlocal steps
        heartbeat(fraction)
        if time.monotonic() > deadline:
            raise TimeoutError("its replay came too near to --policy-timeout.")
        steps += 1
        if steps >= max_steps:
            raise StopRollout

    return beat
