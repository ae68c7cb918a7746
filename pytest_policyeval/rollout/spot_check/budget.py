"""How much the spot check replays. It follows from the plan and the first batch, and never from the clock."""

from dataclasses import dataclass

from pytest_policyeval.schema.plan import EvaluationPlan

# Shares of one side's steps. The policy is replayed twice, and the task once.
_POLICY_SHARE = 0.0125
_TASK_SHARE = 0.02
# State that a batch leaves behind shows in the first step, and rows that affect each other in the second.
_FEWEST_STEPS = 2
_FEWEST_STEPS_OF_ONE_ROW = 32
_MOST_ROWS = 8
# A leak counts as proven after this many runs that have it, and as many that do not. Chance does that once in 512.
REPEATS = 4


@dataclass(frozen=True)
class Budget:
    plan: EvaluationPlan
    # Whether the task's cost grows with each row that runs, as with an environment for each.
    pays_by_row: bool

    @property
    def _episodes(self) -> int:
        # A run that stops early may be far shorter than its plan.
        return min(self.plan.episodes, 2 * self.plan.batch) if self.plan.early_stop else self.plan.episodes

    def policy_steps(self, length: float) -> int:
        """Return the steps for one replay of the policy, where episodes take `length` steps on average."""
        return self._whole_batch_steps(_POLICY_SHARE, length)

    def task_steps(self, length: float) -> int | None:
        """Return the same for the task, or None for whole episodes."""
        if not self.pays_by_row:
            return self._whole_batch_steps(_TASK_SHARE, length)
        if _TASK_SHARE * self._episodes >= 1:
            return None
        return max(_FEWEST_STEPS_OF_ONE_ROW, int(_TASK_SHARE * self._episodes * length))

    def rows(self, running: int) -> list[int]:
        """Return the rows to replay alone. Where episodes share state, the first or the last row's often wins."""
        count = min(max(1, int(_TASK_SHARE * self._episodes)), _MOST_ROWS)
        return list(range(1, running - 1, 2))[:count] or [0]

    def _whole_batch_steps(self, share: float, length: float) -> int:
        return max(_FEWEST_STEPS, int(share * self._episodes / self.plan.batch * length))
