"""The numbers of episodes and of rows that tasks ask for where the user gives none."""

from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.tasks.gymnasium.task import GymTask, bank_of, gym_options

# A task reuses environments because they are slow to build, and each row of a batch needs one.
_BATCH_WITH_REUSE = 4
# Sweeps and searches use the same width, and may have far more episodes than the evaluation.
_LEAST_ON_GPU = 64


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


def gpu_batch(tasks: Mapping[str, object], episodes: int, device: str | None, deterministic: str) -> int | None:
    """Return the width that suits the warp engine on this machine's GPU.

    It is None without a GPU, and for a task whose model is not known yet, as when a fixture gives it.

    Args:
        tasks: The tasks that share the width.
        episodes: How many episodes each has.
        device: The torch device that was asked for.
        deterministic: The setting of Warp's deterministic mode.
    """
    from pytest_policyeval.arrays.devices import gpu_memory
    from pytest_policyeval.tasks.mujoco.kind import widest_warp_batch
    from pytest_policyeval.tasks.mujoco.task import MujocoTask

    memory = gpu_memory(device)
    if memory is None:
        return None
    # A power of two, so that a small change in the number of episodes keeps the width.
    width = max(_LEAST_ON_GPU, 1 << (episodes - 1).bit_length())
    for name, task in tasks.items():
        if not isinstance(task, MujocoTask):
            return None
        with error_context(f"the task {name} could not be built"):
            width = min(width, widest_warp_batch(task, memory, deterministic))
    return width
