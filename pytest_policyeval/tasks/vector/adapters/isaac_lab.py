"""Runs Isaac Lab's `ManagerBasedRLEnv` and `DirectRLEnv`, bare or wrapped."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Tree, leaves, map_leaves, row_bytes, to_host
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.env_common.classes import derives_from
from pytest_policyeval.tasks.vector.adapter import unwrapped
from pytest_policyeval.tasks.vector.backend import where_rows
from pytest_policyeval.tasks.vector.task import TensorOptions

from .lab_env import LabAdapter, diverged_rows
from .spaces import declared_actions

_DIVERGED = "the scene had a huge or non-finite position or velocity"
_UNCHECKED = Notice(
    "physics not checked",
    "Isaac Lab shows the positions and velocities of the scene's assets, and only those are checked. Contacts that "
    "its physics engine dropped go unnoticed, and randomised masses and frictions are not in an episode's start hash.",
)
# The modules of wrappers that change what reset() and step() mean. skrl's resets only once.
_OTHER_TRAINERS = ("skrl.", "isaaclab_rl.sb3", "isaaclab_rl.rl_games", "isaaclab_rl.torchrl")


class IsaacLabAdapter(LabAdapter):
    """Reads the state of Isaac Lab's scene for the start's hash and for divergence."""

    one_per_process = True
    final_observation_setting = "cfg.compute_final_obs = True"

    def __init__(self, env: Any, width: int, options: TensorOptions) -> None:
        if any(cls.__module__.startswith(_OTHER_TRAINERS) for cls in type(env).__mro__):
            raise PolicyEvalError(
                f"{type(env).__name__} changes how the environment is reset and stepped. Return the environment "
                "without it. Of the trainers' wrappers, only rsl_rl's can stay."
            )
        super().__init__(env, width, options)
        # An environment's first reset can differ from all later ones: Isaac Lab 3.0 leaves out the joints' random
        # velocities. It is spent here, unless rsl_rl's wrapper or the factory has already done so.
        if not getattr(self.core, "obs_buf", None):
            self.core.reset()

    @staticmethod
    def recognises(env: Any) -> bool:
        return derives_from(unwrapped(env), "isaaclab", "ManagerBasedRLEnv", "DirectRLEnv")

    def action_space(self) -> ActionSpace:
        # rsl_rl's wrapper writes its clip_actions into the bounds of the environment inside it.
        return declared_actions(self.env)

    def _scene_state(self) -> tuple[torch.Tensor, ...]:
        """Return the poses and velocities of the scene's assets."""
        state = leaves(self.core.scene.get_state())
        # An asset that all rows share belongs to no episode.
        return tuple(values for values in state if values.shape[:1] == (self.width,))

    def start_states(self) -> list[bytes]:
        state = to_host(self._scene_state())
        return [row_bytes(state, row) for row in range(self.width)]

    def gives_final_observation(self) -> bool:
        # Isaac Lab 2 has no such setting.
        return bool(getattr(self.core.cfg, "compute_final_obs", False))

    def final_observation_fits(self, observation: Tree) -> bool:
        # No wrapper sees the last observation. Those that change nothing pass on the environment's own tensors.
        if _addresses(observation) == _addresses(self.core.obs_buf):
            return True
        if self.options.margins or self.options.signals:
            raise PolicyEvalError(
                "a wrapper changes the observations, but not an ended row's last one, so margins and signals would "
                "get that in another form. Move the change to the checkpoint's observe function, or read the state "
                "with measure."
            )
        return False

    def finish_step(self, observation: Tree) -> Tree:
        # It is there once any row has been reset, and stays until another is.
        final = self.core.extras.get("final_obs")
        if final is None:
            return observation
        return where_rows(self.core.reset_buf, final, observation)

    def check_physics(self) -> Mapping[str, torch.Tensor]:
        diverged = torch.zeros(self.width, dtype=torch.bool, device=self.core.device)
        for values in self._scene_state():
            diverged |= diverged_rows(values)
        return {_DIVERGED: diverged}

    def notices(self, random_action: Callable[[], Tree]) -> list[Notice]:
        return [*super().notices(random_action), _UNCHECKED]


def _addresses(observation: Tree) -> object:
    """Return the observation with the address of each tensor's memory in its place."""
    return map_leaves(lambda leaf: torch.is_tensor(leaf) and leaf.data_ptr(), observation)
