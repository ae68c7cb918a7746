"""These observers log a batch: what the players saw and did, and how some episodes went."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, take, to_host
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.spot_check.differences import Difference, differing_rows

# This limit is for each of a log's lists.
_MAX_BYTES = 2**26
_MAX_SIGNAL_BYTES = 2**20

# A row and a name.
Signal = tuple[int, str]


class PlayerInput(NamedTuple):
    observation: Tree
    live: Mask


class PlayerActions(NamedTuple):
    action: Tree
    disturbance: Tree | None


class PlayerLog(Observer):
    """This logs what the players saw for `inputs` steps, and what they did for `actions` steps.

    On a device it keeps tensors until `finish`, so that the batch never waits for a copy.
    """

    def __init__(self, inputs: int, actions: int) -> None:
        self._max_inputs = inputs
        self._max_actions = max(inputs, actions)
        self.inputs: list[PlayerInput] = []
        self.actions: list[PlayerActions] = []

    def started(self, batch: Batch) -> None:
        self._max_inputs = min(self._max_inputs, max(2, _MAX_BYTES // _size(batch.current)))
        self._log_input(batch)

    def asked(self, action: Tree, disturbance: Tree | None) -> None:
        if not self.actions:
            self._max_actions = min(self._max_actions, max(self._max_inputs, _MAX_BYTES // _size(action)))
        if len(self.actions) < self._max_actions:
            self.actions.append(PlayerActions(*_copied((action, disturbance))))

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        self._log_input(batch)

    def finish(self, inputs: int) -> None:
        """Keep at most this many inputs, and move everything to the host."""
        self.actions = [PlayerActions(*to_host(each)) for each in self.actions]
        on_host = (PlayerInput(*to_host(each)) for each in self.inputs[: min(inputs, len(self.actions))])
        self.inputs = [given for given in on_host if given.live.any()]

    def _log_input(self, batch: Batch) -> None:
        if len(self.inputs) < self._max_inputs:
            self.inputs.append(PlayerInput(*_copied(batch.current)))


class _LoggedStep(NamedTuple):
    # The observations, and the rewards of the step that led here.
    values: Tree
    live: Mask
    # How often the task has drawn from its random streams.
    draws: int


class EpisodeLog(Observer):
    """This logs the observations, rewards and signals of some rows, for `steps` steps at most."""

    def __init__(self, rows: Sequence[int], steps: int) -> None:
        self.rows = list(rows)
        self._steps = steps
        self._logged: list[_LoggedStep] = []
        # (row, name) -> the signal's trace.
        self.signals: dict[Signal, Array] = {}

    @property
    def steps(self) -> int:
        return len(self._logged) - 1

    @property
    def has_ended(self) -> bool:
        return not self._logged[-1].live.any()

    def started(self, batch: Batch) -> None:
        self._starts = [batch.start_of(row) for row in self.rows]
        self._log_step(batch, np.zeros(len(batch.live)))
        self._steps = min(self._steps, max(2, _MAX_BYTES // _size(self._logged[0].values)))

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        if self.steps < self._steps and not self.has_ended:
            self._log_step(batch, to_host(reward))

    def read_signals(self, episodes: Sequence[Episode], width: int) -> None:
        """Copy the logged rows' signals. Call this before the simulation is reset."""
        for episode in episodes:
            outcome = episode._outcome
            row = episode.number % width
            if row not in self.rows or outcome.problem:
                continue
            for name in outcome.evidence.at_end():
                # A signal whose shape changes from step to step has no trace.
                with suppress(PolicyEvalError, ValueError):
                    trace = np.asarray(outcome.evidence.trace(name))[: self.steps]
                    if trace.dtype != object and 0 < trace.nbytes <= _MAX_SIGNAL_BYTES:
                        self.signals[row, name] = trace.copy()

    def signal_differs(self, other: "EpisodeLog", signal: Signal) -> bool:
        """Say whether both have a signal, and it differs in the steps that both have."""
        if signal not in self.signals or signal not in other.signals:
            return False
        steps = min(len(self.signals[signal]), len(other.signals[signal]))
        ours, theirs = self.signals[signal][:steps], other.signals[signal][:steps]
        return bool(differing_rows(ours, theirs, np.ones(steps, bool), beyond_rounding=True).any())

    def drew_equally_often(self, other: "EpisodeLog") -> bool:
        """Say whether the task drew as often. It may draw only when some row needs it, which moves all streams."""
        return all(ours.draws == theirs.draws for ours, theirs in zip(self._logged, other._logged, strict=False))

    def starts_differently(self, other: "EpisodeLog") -> bool:
        """Say whether the first observations differ by more than rounding."""
        ours, theirs = self._logged[0].values, other._logged[0].values
        return bool(differing_rows(ours, theirs, np.ones(len(self.rows), bool), beyond_rounding=True).any())

    def difference(self, other: "EpisodeLog") -> Difference | None:
        """Return where the starts, observations, rewards or endings first differ, in the steps that both have."""
        running = np.ones(len(self.rows), bool)
        for step, (ours, theirs) in enumerate(zip(self._logged, other._logged, strict=False)):
            clearly = differing_rows(ours.values, theirs.values, running, beyond_rounding=True)
            clearly |= ours.live != theirs.live
            if clearly.any():
                return Difference(self.rows[clearly.argmax()], step)
            slightly = differing_rows(ours.values, theirs.values, running, beyond_rounding=False)
            if slightly.any():
                return Difference(self.rows[slightly.argmax()], step, only_rounding=True)
            if step == 0:
                # The starting states may differ where the observations do not.
                other_start = np.not_equal(self._starts, other._starts)
                if other_start.any():
                    return Difference(self.rows[other_start.argmax()], 0)
            running = ours.live
        return None

    def _log_step(self, batch: Batch, reward: Array) -> None:
        values = take((batch.observation, reward), np.array(self.rows))
        self._logged.append(_LoggedStep(values, batch.live[self.rows], getattr(batch.simulation, "draws", 0)))


def _copied(tree: Tree) -> Tree:
    def copy(leaf: Any) -> Any:
        if leaf is None:
            return None
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        return leaf.clone()

    return map_leaves(copy, tree)


def _size(tree: Tree) -> int:
    return max(1, sum(int(leaf.nbytes) for leaf in leaves(tree)))
