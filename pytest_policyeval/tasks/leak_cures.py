"""Advice on state that leaks between episodes, for the spot check and `--policy-verify`."""

from .open import kind_of
from .protocol import Cures, Task

POLICY_FORGETS = "Give it a reset(seeds) that clears its state and seeds its generators, or wrap it in PerEpisode."
POLICY_SEPARATES = (
    "Look for statistics over axis 0, an index such as [0] on it, or a recurrent layer that takes the batch for time. "
    "Wrap a policy that is written for one episode in PerEpisode."
)


def cures_for(task: Task) -> Cures:
    """Return the advice that suits the task's kind."""
    return kind_of(task).cures
