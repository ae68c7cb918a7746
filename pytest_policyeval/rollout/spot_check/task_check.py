"""Replays a few of the task's episodes alone, in a simulation that has run a batch."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from pytest_policyeval.rollout.spot_check.replay.playback import Playback, Played
from pytest_policyeval.rollout.spot_check.replay.snapshot import Snapshot
from pytest_policyeval.rollout.spot_check.replay.tape import Course, Signal
from pytest_policyeval.schema.spot_checks import TASK_BATCHES, TASK_ROWS
from pytest_policyeval.tasks.leak_cures import cures_for
from pytest_policyeval.tasks.protocol import Simulation
from pytest_policyeval.tasks.vector.task import TensorTask

from .budget import REPEATS
from .differences import Difference
from .findings import Findings, Leak


@dataclass
class TaskCheck:
    playback: Playback
    # How the watched rows went in the batch that counts.
    course: Course
    steps: int
    # The task after that batch.
    after: Snapshot
    rebuild: Callable[[], AbstractContextManager[Simulation]]
    findings: Findings
    # The signals that are compared.
    _signals: Collection[Signal] = ()

    @property
    def _can_run_alone(self) -> bool:
        return not isinstance(self.playback.task, TensorTask)

    def run(self) -> None:
        alone = self._can_run_alone
        if not alone:
            self.findings.not_made("a TensorTask steps all its rows, from one seed", TASK_ROWS)
        with self.findings.trying(TASK_BATCHES, TASK_ROWS):
            played = self._play(alone=alone)
            if played.course.difference(self.course) is None:
                self._signals = self._steady_signals(played.course)
            if (seen := self._describe(played.course)) is None:
                self.findings.held(TASK_BATCHES)
                if alone:
                    self.findings.held(TASK_ROWS)
                return
            try:
                self._explain(seen, played)
            finally:
                self.after.restore()

    def _steady_signals(self, course: Course) -> list[Signal]:
        """Return the signals that differ from the batch's, leaving out those that never repeat, such as a clock."""
        other = [signal for signal in course.signals if course.signal_differs(self.course, signal)]
        if not other:
            return []
        again = self._play(alone=self._can_run_alone).course
        return [signal for signal in other if not again.signal_differs(course, signal)]

    def _explain(self, seen: str, alone: Played) -> None:
        cures = cures_for(self.playback.task)
        if self._describe(self._used().course) is None:
            self.findings.held(TASK_BATCHES)
            if alone.shares_generator or not alone.course.drew_alike(self.course):
                return self.findings.not_made("its episodes share a random generator", TASK_ROWS)
            if self._is_proven(self._used, lambda: self._used(alone=True)):
                raise Leak(
                    f"{seen} when the rest of its batch was not running. Its episodes affect each other.",
                    cures.separate,
                )
        elif self._is_proven(self._fresh, self._used):
            raise Leak(f"{seen} when it was run again. The task keeps state from one batch to the next.", cures.forget)
        elif alone.shares_generator and self._fresh().course.difference(self._used().course) is None:
            # In the batch, the policy's draws came between the task's.
            self.findings.held(TASK_BATCHES)
            return self.findings.not_made("its episodes share a random generator", TASK_ROWS)
        self.findings.unproven(
            f"Given the same seed and actions again, {seen}. The task may have a random generator that is not seeded. "
            f"{cures.seed}",
            TASK_BATCHES,
            TASK_ROWS,
        )

    def _is_proven(self, without_leak: Callable[[], Played], with_leak: Callable[[], Played]) -> bool:
        """Say whether the first kind of run always goes as the batch did, and the second clearly never does."""
        for _ in range(REPEATS):
            if self._describe(without_leak().course) is not None:
                return False
            leaked = with_leak().course
            difference = leaked.difference(self.course)
            if self._describe(leaked) is None or (difference and difference.slight):
                return False
        return True

    def _play(self, *, alone: bool) -> Played:
        return self.playback.play(self.course.rows, self.steps, alone=alone)

    def _used(self, *, alone: bool = False) -> Played:
        self.after.restore()
        return self._play(alone=alone)

    def _fresh(self) -> Played:
        with self.rebuild() as simulation:
            # After building, which may change the same state.
            self.playback.before.restore()
            return replace(self.playback, simulation=simulation).play(self.course.rows, self.steps, alone=False)

    def _describe(self, course: Course) -> str | None:
        """Return how a replay differs from the batch that counts, or None if it does not."""
        if difference := course.difference(self.course):
            return f"{self._episode(difference.row)} {_how(difference)}"
        for row, name in self._signals:
            if course.signal_differs(self.course, (row, name)):
                return f"{self._episode(row)} had other values of {name!r}"
        return None

    def _episode(self, row: int) -> str:
        plan = self.playback.plan
        return f"episode {self.playback.spec.numbers[row]} of {plan.name}"


def _how(difference: Difference) -> str:
    how = f"took another course at step {difference.step}" if difference.step else "started differently"
    return f"{how}, at first only in its last digits" if difference.slight else how
