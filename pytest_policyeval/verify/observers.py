"""Observers that record a trial run of a batch, or compare it with an earlier trial as it runs."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, take, zeroed
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.loop import StopRollout
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.episode_result import EpisodeResult

# The causes of a divergence, besides a player's role.
START, TASK, RULE = "start", "task", "rule"
# The step number of the call of value(), which comes before the first action.
VALUE = 0

# Outputs within this relative distance differ only by rounding.
_ROUNDING = 1e-4

# Calls a player with an observation, and returns its action or value.
Ask = Callable[[Tree], Tree]


class Call(NamedTuple):
    """One call of a player.

    Attributes:
        observation_hashes: A hash of each row's observation, or 0 for a row that is not running.
        output: The action or the value that the player returned.
        generators_hash: A hash of the global random generators after the call.
    """

    observation_hashes: Array
    output: Tree | None
    generators_hash: int


class Divergence(NamedTuple):
    """The first difference between two trials.

    Attributes:
        culprit: START, TASK, RULE or a player's role.
        episode: The number of the episode that differed.
        step: The step at which it did.
        only_rounding: Whether an output differed by no more than rounding explains.
        generators_differ: Whether the trials had drawn different numbers from the global generators.
    """

    culprit: str
    episode: int
    step: int
    only_rounding: bool = False
    generators_differ: bool = False


@dataclass
class Trial:
    """The record of one run of a batch.

    Attributes:
        spec: The batch.
        numbers: The episodes of it that ran.
        starts: The digest of each episode's start, by episode number.
        calls: The players' calls, by (step, role).
        rows: Each episode's result, by episode number.
        divergence: The first difference from an earlier trial, if it was compared with one.
        observations_changed: Whether the players saw anything but what the task gave.
    """

    spec: BatchSpec
    numbers: Sequence[int]
    starts: dict[int, str] = field(default_factory=dict)
    calls: dict[tuple[int, str], Call] = field(default_factory=dict)
    rows: dict[int, EpisodeResult] = field(default_factory=dict)
    divergence: Divergence | None = None
    observations_changed: bool = False


class TrialObserver(Observer):
    """An observer that records a trial, and passes the players' calls on."""

    def __init__(self, trial: Trial, batch_size: int) -> None:
        self.trial = trial
        self.batch_size = batch_size

    def started(self, batch: Batch) -> None:
        self.trial.starts = {number: batch._starts[number % self.batch_size] for number in self.trial.numbers}

    def call(self, step: int, role: str, ask: Ask, observation: Tree, live: Mask) -> Tree:
        """Handle a call of a player, and return the output that the rollout is to use."""
        hashes = _hash_rows(observation, live)
        output = _copied(ask(observation))
        self.trial.calls[step, role] = Call(hashes, output, _hash_generators())
        return output

    def before_rules(self) -> None:
        """React to the end of the last episode."""

    def after_rules(self) -> None:
        """React to the episodes' results, which are now in the trial."""


class StartsOnly(TrialObserver):
    """An observer that records the starts, and then stops the rollout."""

    def started(self, batch: Batch) -> None:
        super().started(batch)
        raise StopRollout


class ReplayObserver(TrialObserver):
    """An observer that compares some episodes with an earlier trial, and stops at a difference.

    The task gets the earlier trial's actions, whatever the players return now.
    """

    def __init__(self, trial: Trial, batch_size: int, earlier: Trial, watched: Sequence[int]) -> None:
        super().__init__(trial, batch_size)
        self._earlier = earlier
        self._watched = watched
        self._rows = np.array(watched) % batch_size
        self._is_other_row = ~np.isin(np.arange(batch_size), self._rows)
        self._generators_differ = False

    def started(self, batch: Batch) -> None:
        super().started(batch)
        differs = [self.trial.starts[number] != self._earlier.starts[number] for number in self._watched]
        self._stop_if_any(differs, START, 0)

    def call(self, step: int, role: str, ask: Ask, observation: Tree, live: Mask) -> Tree:
        earlier = self._earlier.calls.get((step, role))
        hashes = _hash_rows(observation, live)[self._rows]
        if earlier is None:
            # The earlier trial had ended by now, so no watched episode may still be running.
            self._stop_if_any(hashes != 0, TASK, step - 1)
            raise StopRollout
        self._stop_if_any(hashes != earlier.observation_hashes[self._rows], TASK, step - 1)
        self._compare_output(step, role, lambda: ask(self._shown(observation)), earlier, live)
        return earlier.output

    def after_rules(self) -> None:
        for number in self._watched:
            row = self.trial.rows[number]
            earlier = self._earlier.rows[number]
            # They are compared as text, so that a NaN equals itself.
            if repr(row) != repr(earlier):
                culprit = RULE if row.digest == earlier.digest else TASK
                self._stop(Divergence(culprit, number, min(row.steps, earlier.steps)))

    def _shown(self, observation: Tree) -> Tree:
        """Return the observation that the players are shown."""
        return observation

    def _compare_output(self, step: int, role: str, ask: Callable[[], Tree], earlier: Call, live: Mask) -> None:
        output = ask()
        differs = _differing_rows(output, earlier.output, live, _ROUNDING)
        self._stop_if_any(differs[self._rows], role, step)
        differs_at_all = _differing_rows(output, earlier.output, live, 0)
        self._stop_if_any(differs_at_all[self._rows], role, step, only_rounding=True)

    def _stop_if_any(
        self, differs: Sequence[bool] | Mask, culprit: str, step: int, only_rounding: bool = False
    ) -> None:
        """Stop at the first watched episode that differs, if there is one."""
        if np.any(differs):
            episode = self._watched[int(np.argmax(differs))]
            self._stop(Divergence(culprit, episode, step, only_rounding))

    def _stop(self, divergence: Divergence) -> None:
        self.trial.divergence = divergence._replace(generators_differ=self._generators_differ)
        raise StopRollout


class OtherRowsStopped(ReplayObserver):
    """A replay in which only the watched episodes run.

    No player is called, so any draw from the global generators is the task's or a rule's.
    """

    _first_generators_hash: int | None = None

    def call(self, step: int, role: str, ask: Ask, observation: Tree, live: Mask) -> Tree:
        if step == VALUE:
            return super().call(step, role, ask, observation, live)
        self._check_generators()
        action = super().call(step, role, ask, observation, live)
        # The other rows' actions change too, so that a sum over the batch shows.
        return zeroed(action, self._is_other_row)

    def before_rules(self) -> None:
        self._check_generators()

    def after_rules(self) -> None:
        self._check_generators()
        super().after_rules()

    def _check_generators(self) -> None:
        current = _hash_generators()
        if self._first_generators_hash is None:
            self._first_generators_hash = current
        elif current != self._first_generators_hash:
            self._generators_differ = True

    def _compare_output(self, step: int, role: str, ask: Callable[[], Tree], earlier: Call, live: Mask) -> None:
        """Leave the player uncalled."""


class OtherRowsReplaced(ReplayObserver):
    """A replay in which the players see a fixed observation in every row that is not watched.

    That observation is the start of a watched episode, so it is a valid one.
    """

    _replacement: Tree | None = None

    def _shown(self, observation: Tree) -> Tree:
        if self._replacement is None:
            row = self._rows[0]
            self._replacement = _copied(take(observation, slice(row, row + 1)))
        shown = map_leaves(self._replace_other_rows, observation, self._replacement)
        if not self.trial.observations_changed:
            unchanged = all(map(np.array_equal, leaves(shown), leaves(observation)))
            self.trial.observations_changed = not unchanged
        return shown

    def _replace_other_rows(self, leaf: Array, replacement: Array) -> Array:
        trailing_axes = [1] * (leaf.ndim - 1)
        return np.where(self._is_other_row.reshape(-1, *trailing_axes), replacement, leaf)

    def _compare_output(self, step: int, role: str, ask: Callable[[], Tree], earlier: Call, live: Mask) -> None:
        output = ask()
        if _hash_generators() != earlier.generators_hash:
            self._generators_differ = True
        # Rounding is allowed: work on only some rows, such as that of one expert in a mixture,
        # rounds differently when the set of rows changes.
        differs = _differing_rows(output, earlier.output, live, _ROUNDING)
        self._stop_if_any(differs[self._rows], role, step)


def _hash_rows(observation: Tree, live: Mask) -> Array:
    columns = [_hashable_rows(leaf) for leaf in leaves(observation)]
    hashes = [hash(row) for row in zip(*columns, strict=True)]
    return np.where(live, hashes, 0)


def _hashable_rows(leaf: Array) -> Iterable[str | bytes]:
    if leaf.dtype == object:
        return map(repr, leaf)
    return (row.tobytes() for row in leaf)


def _copied(tree: Tree | None) -> Tree | None:
    if tree is None:
        return None
    return map_leaves(np.array, tree)


def _differing_rows(output: Tree | None, earlier: Tree | None, live: Mask, tolerance: float) -> Mask:
    """Return the running rows in which two outputs differ. The tolerance applies only to floats."""
    if output is None or earlier is None:
        return live & (output is not earlier)
    differs = np.zeros_like(live)
    for leaf, earlier_leaf in zip(leaves(output), leaves(earlier), strict=True):
        if np.array_equal(leaf, earlier_leaf):
            continue
        rtol = tolerance if leaf.dtype.kind == "f" else 0
        close = np.isclose(leaf, earlier_leaf, rtol=rtol, atol=rtol / 10, equal_nan=True)
        differs |= ~close.reshape(len(live), -1).all(axis=1)
    return differs & live


def _hash_generators() -> int:
    """Hash the states of the global random generators of Python, NumPy and torch."""
    _, numpy_keys, *numpy_position = np.random.get_state()
    torch_states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch_states += torch.cuda.get_rng_state_all()
    torch_bytes = [state.numpy().tobytes() for state in torch_states]
    return hash((random.getstate(), np.asarray(numpy_keys).tobytes(), *numpy_position, *torch_bytes))
