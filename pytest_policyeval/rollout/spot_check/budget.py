"""This module decides how much the spot check replays.

That follows from the plan and the first batch, and never from the clock.
"""

from dataclasses import dataclass

from pytest_policyeval.schema.plan import BASELINE, EvaluationPlan

# Shares of one side's steps. The policy is replayed twice, and the task once.
_POLICY_SHARE = 0.0125
_TASK_SHARE = 0.02
# State that a batch leaves behind shows in the first step, and rows that affect each other in the second.
_MIN_STEPS = 2
_MIN_STEPS_OF_ONE_ROW = 32
_MAX_ROWS = 8
# A leak counts as proven after this many runs that have it, and as many that do not. Chance does that once in 256.
REPEATS = 4


@dataclass(frozen=True)
class Budget:
    """A budget says how many steps and rows the spot check of one side may replay."""

    plan: EvaluationPlan
    # Whether the task's cost grows with each row that runs, as with an environment for each.
    pays_by_row: bool

    @property
    def _episodes(self) -> int:
        if self.plan.early_stop:
            # A run that stops early may be far shorter than its plan.
            return min(self.plan.episodes, 2 * self.plan.batch)
        return self.plan.episodes

    def policy_steps(self, length: float) -> int:
        """Return the steps for one replay of the policy, where episodes take `length` steps on average."""
        return self._whole_batch_steps(_POLICY_SHARE, length)

    def task_steps(self, length: float) -> int | None:
        """Return the steps for one replay of the task, or None for whole episodes."""
        if not self.pays_by_row:
            return self._whole_batch_steps(_TASK_SHARE, length)
        # A comparison is called paired on this evidence, and a draw that is not seeded may act late.
        if _TASK_SHARE * self._episodes >= 1 or BASELINE in self.plan.checkpoints:
            return None
        return max(_MIN_STEPS_OF_ONE_ROW, int(_TASK_SHARE * self._episodes * length))

    def rows(self, running: int) -> list[int]:
        """Return the rows to replay alone.

        They avoid the first row and the last. Where episodes share state, those two often get
        their own values, and so would look the same alone.
        """
        count = min(max(1, int(_TASK_SHARE * self._episodes)), _MAX_ROWS)
        odd_inner_rows = list(range(1, running - 1, 2))
        return odd_inner_rows[:count] or [0]

    def _whole_batch_steps(self, share: float, length: float) -> int:
        return max(_MIN_STEPS, int(share * self._episodes / self.plan.batch * length))
