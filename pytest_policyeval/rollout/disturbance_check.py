"""Whether a task takes any notice of its adversary. If not, a run would claim a robustness that was never tried."""

import hashlib
from contextlib import suppress

from ..policies.controls import Noop, Random
from ..policies.driver import Driver
from ..records.errors import PolicyEvalError
from ..records.plan import EvaluationPlan, Shard
from ..tasks.simulation import Simulation, Task
from ..tasks.trees import Array, Tree, row_bytes, to_host
from .batch import Batch, Observer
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
        seen = (batch.observation, to_host(reward))
        for row in batch.live.nonzero()[0].tolist():
            self.hash.update(row_bytes(seen, row))


def refuse_idle_disturbance(
    plan: EvaluationPlan, shard: Shard, task: Task, simulation: Simulation, driver: Driver, heartbeat: Heartbeat
) -> None:
    """Plays a batch against no disturbance and against a random one, which must differ."""
    space = simulation.disturbances
    assert space is not None

    def course(opponent: Noop | Random, most_steps: int | None) -> bytes:
        seen = _Course()

        def beat(_: float) -> None:
            heartbeat(0.0)
            if seen.steps == most_steps:
                raise _Enough

        adversary = Driver(opponent, task, space, chunk=None, sampled=False)
        with suppress(_Enough), repeatable(batch_seed(plan, shard)):
            for episode in roll_out(plan, shard, simulation, driver, beat, [seen], None, adversary):
                # Not the signals: one of them may only repeat the disturbance.
                trajectory = episode._outcome.evidence.trajectory
                margins = [each for each in (trajectory.safety_margins, trajectory.target_margins) if each is not None]
                seen.hash.update(b"".join([episode._outcome.digest.encode(), *(each.tobytes() for each in margins)]))
        return seen.hash.digest()

    if all(course(Noop(space), most) == course(Random(space, adversary=True), most) for most in (_FIRST_STEPS, None)):
        raise PolicyEvalError(
            f"the task {plan.task} takes no notice of its adversary: its first batch went exactly the same with a "
            "random disturbance as with none. Check that nothing overwrites what disturb sets before the physics "
            "reads it, as a step that writes ctrl does; a force belongs in qfrc_applied or xfrc_applied."
        )
