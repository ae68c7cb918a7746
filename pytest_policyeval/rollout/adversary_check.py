"""Whether a task takes any notice of its adversary. If not, a run would claim a robustness that was never tried."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from pytest_policyeval.arrays.trees import Array, Tree, row_bytes, to_host
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.builtin import Noop, Random
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.schema.plan import EvaluationPlan, Shard
from pytest_policyeval.tasks.protocol import Simulation, Task

from .episode import Outcome
from .loop import Heartbeat, batch_seed, repeatable, roll_out

# Most disturbances show at once, so whole episodes are seldom needed.
_FIRST_STEPS = 2


class _Enough(Exception):
    pass


class _Course(Observer):
    """A hash of what a batch went through."""

    def __init__(self) -> None:
        self.hash, self.steps = hashlib.blake2b(), 0

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        self.steps += 1
        observation = batch.observation
        for row in batch.rows:
            self.hash.update(row_bytes(observation, row))
        self.hash.update(to_host(reward)[batch.live].tobytes())

    def ended(self, outcome: Outcome) -> None:
        """Not its digest or its signals: they may hold a disturbance that was applied and moved nothing."""
        evidence = outcome.evidence
        parts = [evidence.trajectory.safety_margins, evidence.trajectory.target_margins]
        if evidence.mj_data is not None and not outcome.problem:
            data = evidence.mj_data()
            parts += [data.qpos, data.qvel, data.mocap_pos, data.mocap_quat]
        self.hash.update(repr((outcome.steps, outcome.held, outcome.total_reward)).encode())
        self.hash.update(b"".join(part.tobytes() for part in parts if part is not None))


def refuse_idle_disturbance(
    plan: EvaluationPlan, sides: Sequence[tuple[str, Driver]], task: Task, simulation: Simulation, heartbeat: Heartbeat
) -> None:
    """Plays the first batch against no disturbance and against a random one, which must differ.

    `sides` are (role, driver). One is enough: another may end its episodes before the disturbance begins.
    """
    space = simulation.disturbances
    assert space is not None

    def course(role: str, driver: Driver, opponent: Noop | Random, most_steps: int | None) -> bytes:
        seen, shard = _Course(), Shard(plan.name, role, 0)

        def beat(_: float) -> None:
            heartbeat(0.0)
            if seen.steps == most_steps:
                raise _Enough

        adversary = Driver(opponent, task, space, chunk=None, sampled=False)
        with suppress(_Enough), repeatable(batch_seed(plan, shard)):
            for episode in roll_out(plan, shard, simulation, driver, beat, [seen], None, adversary):
                seen.ended(episode._outcome)
        return seen.hash.digest()

    if all(
        course(*side, Noop(space), most) == course(*side, Random(space, adversary=True), most)
        for side in sides
        for most in (_FIRST_STEPS, None)
    ):
        raise PolicyEvalError(
            f"the task {plan.task} takes no notice of its adversary: its first batch went exactly the same with a "
            "random disturbance as with none. Check that nothing overwrites what disturb sets before the physics "
            "reads it, as a step that writes ctrl does; a force belongs in qfrc_applied, or in xfrc_applied of a body "
            "that can move."
        )
