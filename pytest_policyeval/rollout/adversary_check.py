"""This module checks that an adversary has an effect on the task.

If it had none, a run would claim a robustness that was never tested.
"""

from collections.abc import Mapping

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.builtin import Noop, Random
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.tasks.protocol import Simulation, Task

from .loop import Heartbeat
from .rollout_hash import hash_rollout

# Most disturbances show at once, so whole episodes are seldom needed.
_FIRST_STEPS = 2


def refuse_ignored_adversary(
    plan: EvaluationPlan, sides: Mapping[str, Driver], task: Task, simulation: Simulation, heartbeat: Heartbeat
) -> None:
    """Raise unless the first batch goes differently with a random disturbance than with none.

    A difference on one side is enough: the other may end its episodes before the disturbance begins.

    Args:
        plan: The plan of the evaluation.
        sides: The drivers of the policy and the baseline, by role.
        task: The task.
        simulation: The task's simulation, which must take disturbances.
        heartbeat: What to call on every step.
    """
    space = simulation.disturbances
    assert space is not None

    def hash_of_rollout(role: str, disturbance: Noop | Random, most_steps: int | None) -> bytes:
        spec = plan.batch_spec(role, 0)
        adversary = Driver(disturbance, task, space, chunk=None, sampled=False)
        observer = hash_rollout(
            plan, spec, simulation, sides[role], heartbeat, adversary=adversary, most_steps=most_steps
        )
        return observer.hash.digest()

    for role in sides:
        for most_steps in (_FIRST_STEPS, None):
            undisturbed = hash_of_rollout(role, Noop(space), most_steps)
            disturbed = hash_of_rollout(role, Random(space, adversary=True), most_steps)
            if undisturbed != disturbed:
                return
    raise PolicyEvalError(
        f"the task {plan.task} takes no notice of its adversary: its first batch went exactly the same with a "
        "random disturbance as with none. Check that nothing overwrites what disturb sets before the physics "
        "reads it, as a step that writes ctrl does; a force belongs in qfrc_applied, or in xfrc_applied of a body "
        "that can move."
    )
