"""This module replays a few of the task's episodes alone, in a simulation that has run a batch."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from pytest_policyeval.rollout.spot_check.replay.logs import EpisodeLog, Signal
from pytest_policyeval.rollout.spot_check.replay.playback import Playback, PlaybackResult
from pytest_policyeval.rollout.spot_check.replay.snapshot import Snapshot
from pytest_policyeval.schema.spot_checks import TASK_BATCHES, TASK_ROWS
from pytest_policyeval.tasks.leak_cures import cures_for
from pytest_policyeval.tasks.open import kind_of
from pytest_policyeval.tasks.protocol import Simulation

from .budget import REPEATS
from .differences import Difference
from .findings import Findings, Leak
from .reuse_check import refuse_unsafe_reuse

_SHARED_GENERATOR = "its episodes share a random generator"


@dataclass
class TaskCheck:
    """This checks that the task keeps no state between batches, and that its rows are independent."""

    playback: Playback
    # How the watched rows went in the batch that counts.
    episode_log: EpisodeLog
    steps: int
    # The task after that batch.
    after: Snapshot
    rebuild: Callable[[], AbstractContextManager[Simulation]]
    findings: Findings
    # The signals that are compared.
    _signals: Collection[Signal] = ()

    @property
    def _can_run_alone(self) -> bool:
        return kind_of(self.playback.task).rows_run_alone

    def run(self) -> None:
        """Make both checks, and add their outcomes to `findings`. A proven leak is an error."""
        alone = self._can_run_alone
        if not alone:
            self.findings.skipped("a TensorTask steps all its rows together", TASK_ROWS)
        with self.findings.skipping_on_error(TASK_BATCHES, TASK_ROWS):
            if alone and self.playback.simulation.setup.reuses_envs:
                self._compare_with_new_environments()
            played = self._play(alone=alone)
            if played.episode_log.difference(self.episode_log) is None:
                self._signals = self._repeatable_differing_signals(played.episode_log)
            if (seen := self._describe(played.episode_log)) is None:
                self.findings.passed(TASK_BATCHES)
                if alone:
                    self.findings.passed(TASK_ROWS)
                return
            try:
                self._explain(seen, played)
            finally:
                self.after.restore()

    def _compare_with_new_environments(self) -> None:
        """Replay without reuse. Used environments all agree where they have kept the same thing."""
        try:
            if seen := self._describe(self._play_fresh(alone=True).episode_log):
                self._refuse_unsafe_reuse(seen, self._clearly_differ)
        finally:
            self.after.restore()

    def run_on_reused_starts(self) -> None:
        """Replay only the starts, in the used environments. A GPU's steps need not repeat, but its resets do."""
        with self.findings.skipping_on_error(TASK_BATCHES):
            if not self._play(alone=self._can_run_alone).episode_log.starts_differently(self.episode_log):
                return
            seen = f"an episode of {self.playback.plan.name} started differently"
            try:
                self._refuse_unsafe_reuse(seen, EpisodeLog.starts_differently)
            finally:
                self.after.restore()
            self._note_randomness(seen)

    def _clearly_differ(self, first: EpisodeLog, second: EpisodeLog) -> bool:
        if difference := first.difference(second):
            return not difference.only_rounding
        return any(first.signal_differs(second, signal) for signal in self._signals)

    def _refuse_unsafe_reuse(self, seen: str, differ: Callable[[EpisodeLog, EpisodeLog], bool]) -> None:
        alone = self._can_run_alone
        refuse_unsafe_reuse(
            seen,
            used=lambda: self._play_used(alone=alone).episode_log,
            fresh=lambda: self._play_fresh(alone=alone).episode_log,
            differ=differ,
        )

    def _repeatable_differing_signals(self, episode_log: EpisodeLog) -> list[Signal]:
        """Return the signals that differ from the batch's, leaving out those that never repeat, such as a clock."""
        other = [signal for signal in episode_log.signals if episode_log.signal_differs(self.episode_log, signal)]
        if not other:
            return []
        again = self._play(alone=self._can_run_alone).episode_log
        return [signal for signal in other if not again.signal_differs(episode_log, signal)]

    def _explain(self, seen: str, alone: PlaybackResult) -> None:
        """Find why a replay differs from the batch. `seen` says how it differs."""
        cures = cures_for(self.playback.task)
        if self.playback.simulation.setup.reuses_envs:
            self._refuse_unsafe_reuse(seen, self._clearly_differ)
        if self._describe(self._play_used().episode_log) is None:
            self.findings.passed(TASK_BATCHES)
            if alone.shares_generator or not alone.episode_log.drew_equally_often(self.episode_log):
                self.findings.skipped(_SHARED_GENERATOR, TASK_ROWS)
                return
            if self._is_proven(self._play_used, lambda: self._play_used(alone=True)):
                raise Leak(
                    f"{seen} when the rest of its batch was not running. Its episodes affect each other.",
                    cures.separate,
                )
        elif self._is_proven(self._play_fresh, self._play_used):
            raise Leak(f"{seen} when it was run again. The task keeps state from one batch to the next.", cures.forget)
        elif (
            alone.shares_generator and self._play_fresh().episode_log.difference(self._play_used().episode_log) is None
        ):
            # In the batch, the policy's draws came between the task's.
            self.findings.passed(TASK_BATCHES)
            self.findings.skipped(_SHARED_GENERATOR, TASK_ROWS)
            return
        self._note_randomness(seen)

    def _note_randomness(self, seen: str) -> None:
        self.findings.task_repeats = False
        self.findings.inconclusive(
            f"Given the same seed and actions again, {seen}. The task may have a random generator that is not seeded. "
            f"{cures_for(self.playback.task).seed}",
            TASK_BATCHES,
            TASK_ROWS,
        )

    def _is_proven(self, without_leak: Callable[[], PlaybackResult], with_leak: Callable[[], PlaybackResult]) -> bool:
        """Say whether the first kind of run always goes as the batch did, and the second clearly never does."""
        for _ in range(REPEATS):
            if self._describe(without_leak().episode_log) is not None:
                return False
            leaked = with_leak().episode_log
            difference = leaked.difference(self.episode_log)
            if self._describe(leaked) is None or (difference and difference.only_rounding):
                return False
        return True

    def _play(self, *, alone: bool) -> PlaybackResult:
        return self.playback.play(self.episode_log.rows, self.steps, alone=alone)

    def _play_used(self, *, alone: bool = False) -> PlaybackResult:
        """Replay in the simulation that ran the batch, as the batch left it."""
        self.after.restore()
        return self._play(alone=alone)

    def _play_fresh(self, *, alone: bool = False) -> PlaybackResult:
        """Replay in a new simulation, with the task as it was before the batch."""
        with self.rebuild() as simulation:
            # After building, which may change the same state.
            self.playback.before.restore()
            return replace(self.playback, simulation=simulation).play(self.episode_log.rows, self.steps, alone=alone)

    def _describe(self, episode_log: EpisodeLog) -> str | None:
        """Return how a replay differs from the batch that counts, or None if it does not."""
        if difference := episode_log.difference(self.episode_log):
            return f"{self._episode(difference.row)} {_how(difference)}"
        for row, name in self._signals:
            if episode_log.signal_differs(self.episode_log, (row, name)):
                return f"{self._episode(row)} had other values of {name!r}"
        return None

    def _episode(self, row: int) -> str:
        plan = self.playback.plan
        return f"episode {self.playback.spec.numbers[row]} of {plan.name}"


def _how(difference: Difference) -> str:
    how = "started differently"
    if difference.step:
        how = f"took another course at step {difference.step}"
    if difference.only_rounding:
        how += ", at first only in its last digits"
    return how
