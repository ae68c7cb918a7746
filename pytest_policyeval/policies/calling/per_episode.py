"""The wrapper for policies that act on one episode at a time."""

from collections.abc import Callable
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError


class PerEpisode:
    """A policy that is written for a single episode, and is made anew for each.

    Each one is given single observations and returns single actions. Its `reset()` or `reset(seed)`
    is called first.

    Args:
        factory: A function that takes the task and returns a new policy.
    """

    def __init__(self, factory: Callable[[Any], Any]) -> None:
        if not callable(factory):
            raise PolicyEvalError(f"PerEpisode takes a function of the task that makes a policy, not {factory!r}.")
        self._factory = factory
        name = getattr(factory, "__name__", type(factory).__name__)
        self.__name__ = name.replace("<lambda>", "PerEpisode")
