"""This module hashes how a batch went, to tell whether a change made any difference."""

import hashlib

from pytest_policyeval.arrays.trees import Array, Tree, row_bytes, to_host
from pytest_policyeval.rollout.batch.base import Batch, Observer

from .episode import Outcome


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
