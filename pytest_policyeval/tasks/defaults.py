"""The numbers of episodes and of rows that tasks ask for where the user gives none."""

from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.gymnasium.task import GymTask, bank_of, gym_options

# A task reuses environments because they are slow to build, and each row of a batch needs one.
_BATCH_WITH_REUSE = 4


def default_episodes(tasks: Mapping[str, object]) -> int | None:
    """Return the size of the tasks' banks of starts, or None if they have no bank."""
    sizes = {}
    for name, task in tasks.items():
        if bank := bank_of(task):
            sizes[bank.size] = name
    if len(sizes) > 1:
        listed = " and ".join(f"{name} has {size:,}" for size, name in list(sizes.items())[:2])
        raise PolicyEvalError(
            f"the tasks of a suite run equally many episodes, but of stored starts {listed}. "
            "Say how many with episodes=, or cut the banks to one length."
        )
    return next(iter(sizes), None)


def default_batch(tasks: Mapping[str, object]) -> int | None:
    """Return the width that suits the tasks, or None if the usual one does."""
    if any(isinstance(task, GymTask) and gym_options(task).lifecycle.reuse for task in tasks.values()):
        return _BATCH_WITH_REUSE
    return None
