"""Observers that note a batch as it runs: what the players saw and did, and how some of its episodes went."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Mask, Tree, leaves, map_leaves, take, to_host
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.spot_check.differences import Difference, differing_rows

# For each of a tape's lists.
_MOST_BYTES = 2**26
_MOST_SIGNAL_BYTES = 2**20

# A row and a name.
Signal = tuple[int, str]


class View(NamedTuple):
    observation: Tree
    live: Mask


class Answers(NamedTuple):
    action: Tree
    disturbance: Tree | None


class Tape(Observer):
    """Keeps what the players saw at the first `views` steps, and their answers at the first `answers`.

    On a device it keeps tensors until `finish`, so that the batch waits for nothing.
    """

    def __init__(self, views: int, answers: int) -> None:
        self._most_views, self._most_answers = views, max(views, answers)
        self.views: list[View] = []
        self.answers: list[Answers] = []

    def started(self, batch: Batch) -> None:
        self._most_views = min(self._most_views, max(2, _MOST_BYTES // _size(batch.current)))
        self._look(batch)

    def asked(self, action: Tree, disturbance: Tree | None) -> None:
        if not self.answers:
            self._most_answers = min(self._most_answers, max(self._most_views, _MOST_BYTES // _size(action)))
        if len(self.answers) < self._most_answers:
            self.answers.append(Answers(*_copied((action, disturbance))))

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        self._look(batch)

    def finish(self, views: int) -> None:
        """Keep at most this many views, and move everything to the host."""
        self.answers = [Answers(*to_host(each)) for each in self.answers]
        on_host = (View(*to_host(each)) for each in self.views[: min(views, len(self.answers))])
        self.views = [view for view in on_host if view.live.any()]

    def _look(self, batch: Batch) -> None:
        if len(self.views) < self._most_views:
            self.views.append(View(*_copied(batch.current)))


class _Moment(NamedTuple):
    # The observations, and the rewards of the step that led here.
    values: Tree
    live: Mask
    draws: int


class Course(Observer):
    """Keeps how some rows went, for `steps` steps at most."""

    def __init__(self, rows: Sequence[int], steps: int) -> None:
        self.rows, self._steps = list(rows), steps
        self._moments: list[_Moment] = []
        # (row, name) -> the signal's trace.
        self.signals: dict[Signal, Array] = {}

    @property
    def steps(self) -> int:
        return len(self._moments) - 1

    @property
    def is_whole(self) -> bool:
        return not self._moments[-1].live.any()

    def started(self, batch: Batch) -> None:
        self._starts = [batch.start_of(row) for row in self.rows]
        self._note(batch, np.zeros(len(batch.live)))
        self._steps = min(self._steps, max(2, _MOST_BYTES // _size(self._moments[0].values)))

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        if self.steps < self._steps and not self.is_whole:
            self._note(batch, to_host(reward))

    def read_signals(self, episodes: Sequence[Episode], width: int) -> None:
        """Call while the episodes can still be read."""
        for episode in episodes:
            outcome, row = episode._outcome, episode.number % width
            if row not in self.rows or outcome.problem:
                continue
            for name in outcome.evidence.at_end():
                # A signal whose shape changes from step to step has no trace.
                with suppress(PolicyEvalError, ValueError):
                    trace = np.asarray(outcome.evidence.trace(name))[: self.steps]
                    if trace.dtype != object and 0 < trace.nbytes <= _MOST_SIGNAL_BYTES:
                        self.signals[row, name] = trace.copy()

    def signal_differs(self, other: "Course", signal: Signal) -> bool:
        """Say whether both have a signal, and it differs in the steps that both have."""
        if signal not in self.signals or signal not in other.signals:
            return False
        steps = min(len(self.signals[signal]), len(other.signals[signal]))
        ours, theirs = self.signals[signal][:steps], other.signals[signal][:steps]
        return bool(differing_rows(ours, theirs, np.ones(steps, bool), beyond_rounding=True).any())

    def drew_alike(self, other: "Course") -> bool:
        """Say whether the task drew as often. It may draw only when some row needs it, which moves all streams."""
        return all(ours.draws == theirs.draws for ours, theirs in zip(self._moments, other._moments, strict=False))

    def difference(self, other: "Course") -> Difference | None:
        """Return where the starts, observations, rewards or endings first differ, in the steps that both have."""
        running = np.ones(len(self.rows), bool)
        for step, (ours, theirs) in enumerate(zip(self._moments, other._moments, strict=False)):
            far = differing_rows(ours.values, theirs.values, running, beyond_rounding=True) | (ours.live != theirs.live)
            if far.any():
                return Difference(self.rows[far.argmax()], step)
            if (slight := differing_rows(ours.values, theirs.values, running, beyond_rounding=False)).any():
                return Difference(self.rows[slight.argmax()], step, slight=True)
            if step == 0 and (hidden := np.not_equal(self._starts, other._starts)).any():
                return Difference(self.rows[hidden.argmax()], 0)
            running = ours.live
        return None

    def _note(self, batch: Batch, reward: Array) -> None:
        values = take((batch.observation, reward), np.array(self.rows))
        self._moments.append(_Moment(values, batch.live[self.rows], getattr(batch.simulation, "draws", 0)))


def _copied(tree: Tree) -> Tree:
    def copy(leaf: Any) -> Any:
        if leaf is None:
            return None
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone()

    return map_leaves(copy, tree)


def _size(tree: Tree) -> int:
    return max(1, sum(int(leaf.nbytes) for leaf in leaves(tree)))
