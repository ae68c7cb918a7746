"""Runs mjlab's `ManagerBasedRlEnv`, bare or wrapped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous
from pytest_policyeval.arrays.trees import Tree, row_bytes, to_host
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.mujoco_common.health import complaint
from pytest_policyeval.tasks.vector.adapter import unwrapped

from .lab_env import LabAdapter, diverged_rows

_OVERFLOW = Notice(
    "dropped physics",
    "MuJoCo Warp dropped contacts or constraints that did not fit its buffers, so bodies may have passed through each "
    "other. Raise cfg.sim.nconmax and cfg.sim.njmax. pytest -s shows which buffer was full.",
)


class MjlabAdapter(LabAdapter):
    """Reads mjlab's MuJoCo Warp state for the start's hash, divergence and full buffers.

    Indexing one of its arrays with `[:]` gives a torch tensor.
    """

    final_observation_setting = "cfg.auto_reset = False"

    @staticmethod
    def recognises(env: Any) -> bool:
        return derives_from(unwrapped(env), "mjlab", "ManagerBasedRlEnv")

    def action_space(self) -> ActionSpace:
        # This is mjlab's own Box. rsl_rl's wrapper writes its clip_actions into the bounds.
        box = getattr(self.env, "single_action_space", self.core.single_action_space)
        return Continuous(np.full(box.shape, box.low, np.float32), np.full(box.shape, box.high, np.float32))

    def reset(self, seeds: Sequence[int]) -> Tree:
        # The rows that are in their first episode, and those whose buffers overflowed in it.
        self._running = torch.ones(self.width, dtype=torch.bool, device=self.core.device)
        self._overflowed = ~self._running
        return super().reset(seeds)

    def start_states(self) -> list[bytes]:
        sim = self.core.sim
        # The expanded fields are those that events randomise, such as friction and mass.
        randomised = [getattr(sim.model, name)[:] for name in sorted(sim.expanded_fields)]
        state = to_host((sim.data.qpos[:], sim.data.qvel[:], *randomised))
        return [row_bytes(state, row) for row in range(self.width)]

    def gives_final_observation(self) -> bool:
        return not self.core.cfg.auto_reset

    def finish_step(self, observation: Tree) -> Tree:
        ended = self.core.reset_buf.nonzero()[:, 0]
        if len(ended):
            self.core.reset(env_ids=ended)
        return observation

    def check_physics(self) -> Mapping[str, torch.Tensor]:
        data = self.core.sim.data
        self._overflowed |= self._running & (data.overflow[:] != 0)
        self._running &= ~self.core.reset_buf
        return {
            complaint(f"mjWARN_BAD{name.upper()}"): diverged_rows(getattr(data, name)[:])
            for name in ("qpos", "qvel", "qacc")
        }

    def batch_notices(self) -> list[Notice]:
        if self._overflowed.any():
            return [_OVERFLOW]
        return []
