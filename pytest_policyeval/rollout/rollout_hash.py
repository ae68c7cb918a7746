"""This module hashes how a batch went, to tell whether a change made any difference."""

import hashlib
from collections.abc import Sequence

from pytest_policyeval.arrays.trees import Array, Tree, row_bytes, to_host
from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.rollout.batch.base import Batch, Observer
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.tasks.protocol import Simulation

from .episode import Outcome
from .loop import Heartbeat, batch_seed, repeatable, roll_out


class RolloutHash(Observer):
    """This observer hashes the observations, rewards and endings of a batch."""

    def __init__(self) -> None:
        self.hash = hashlib.blake2b()

    def started(self, batch: Batch) -> None:
        self.conditions = batch.conditions
        self._add_observation(batch)

    def stepped(self, batch: Batch, action: Tree, disturbance: Tree | None, reward: Array) -> None:
        self._add_observation(batch)
        self.hash.update(to_host(reward)[batch.live].tobytes())

    def _add_observation(self, batch: Batch) -> None:
        observation = batch.seen
        for row in batch.rows:
            self.hash.update(row_bytes(observation, row))

    def ended(self, outcome: Outcome) -> None:
        """Add how an episode ended.

        Its digest and its signals are left out, as they may hold a disturbance or a condition that moved nothing.
        """
        evidence = outcome.evidence
        parts = [evidence.trajectory.safety_margins, evidence.trajectory.target_margins]
        if evidence.mj_data is not None and not outcome.problem:
            data = evidence.mj_data()
            parts += [data.qpos, data.qvel, data.mocap_pos, data.mocap_quat]
        self.hash.update(repr((outcome.steps, outcome.held, outcome.total_reward)).encode())
        self.hash.update(b"".join(part.tobytes() for part in parts if part is not None))


def hash_rollout(
    plan: EvaluationPlan,
    spec: BatchSpec,
    simulation: Simulation,
    driver: Driver,
    heartbeat: Heartbeat,
    *,
    only: Sequence[int] | None = None,
    adversary: Driver | None,
    most_steps: int | None,
) -> RolloutHash:
    """Run a batch as `roll_out` does, as a trial that counts as no progress, and return what hashed it."""
    observer = RolloutHash()
    with repeatable(batch_seed(spec)):
        episodes = roll_out(
            plan, spec, simulation, driver, lambda _: heartbeat(0.0), [observer], only, adversary, most_steps
        )
        for episode in episodes:
            observer.ended(episode._outcome)
    return observer
