"""Loading a policy for use outside an evaluation."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Mask, Tree, as_batch, leaves
from pytest_policyeval.base.validation import action_mode
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.protocol import DrivenPolicy
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.tasks.open import as_task, open_simulation
from pytest_policyeval.tasks.protocol import SimulationOptions

from .open import Load, open_policy


def load_policy(
    reference: object,
    task: object,
    *,
    load: Load | None = None,
    device: str | None = None,
    actions: str = "deterministic",
    trust: bool = False,
) -> "LoadedPolicy":
    """Load a policy exactly as `--policy` does.

    Args:
        reference: A reference as on the command line, a path, a `Checkpoint` or the policy itself.
        task: The task that the policy will act in.
        load: A function `load(file) -> policy`, for a file that holds only weights.
        device: The torch device. The default is CUDA if there is one.
        actions: `"deterministic"` or `"sampled"`.
        trust: Whether pickled code in the checkpoint may run.

    Returns:
        A callable from a batch of observations, as numpy arrays, to a batch of actions. Call its
        `reset(seeds)`, with a seed for each row, before each new batch of episodes.
    """
    task = as_task(task)
    source = locate(reference, Path.cwd(), task.name)
    sampled = action_mode(actions, "actions") == "sampled"
    settings = LoadSettings(device=device, trust=trust, sampled=sampled)
    with closing(open_simulation(task, SimulationOptions(device=device))) as simulation:
        driver, _ = open_policy(source, task, simulation, settings, load)
    return LoadedPolicy(driver, source.plan.label)


class LoadedPolicy(DrivenPolicy):
    """The policy that `load_policy` returns, which maps batches of observations to actions."""

    def __init__(self, driver: Driver, label: str) -> None:
        self._driver = driver
        self._batch = ExitStack()
        self._width: int | None = None
        self.__name__ = label

    @property
    def _trainer_clips(self) -> bool:
        return self._driver.trainer_clips

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Forget hidden state and queued actions.

        Args:
            seeds: One seed for each row of the next batch. By default the rows are numbered from 0.
        """
        self._batch.close()
        self._width = None
        if seeds is not None:
            self._batch.enter_context(self._driver.running())
            # Inside PerEpisode, it is given one seed.
            rows = np.atleast_1d(np.array(seeds, object))
            self._driver.reset(list(map(int, rows)))
            self._width = len(rows)

    def close(self) -> None:
        """Disconnect from a server."""
        self._batch.close()
        self._driver.close()

    def __call__(self, observation: Any) -> Tree:
        """Return the actions for a batch of observations."""
        with torch.no_grad():
            batch = as_batch(observation)
            self._reset_if_resized(batch)
            return self._driver.act(batch, _all_rows(batch))

    def value(self, observation: Any) -> Array | None:
        """Return the value of each row's first observation, or None if there is no value function."""
        with torch.no_grad():
            batch = as_batch(observation)
            self._reset_if_resized(batch)
            return self._driver.value(batch, _all_rows(batch))

    def _reset_if_resized(self, batch: Tree) -> None:
        width = len(leaves(batch)[0])
        if width != self._width:
            self.reset(range(width))


def _all_rows(batch: Tree) -> Mask:
    return np.ones(len(leaves(batch)[0]), bool)
