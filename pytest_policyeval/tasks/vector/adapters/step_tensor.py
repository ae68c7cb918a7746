"""Runs an environment with safety-stable-baselines' `step_tensor`, which returns the margins."""

from collections.abc import Sequence
from typing import Any

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.trees import Tree
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.env_common.contract import checked_step_tensor, is_reset_result
from pytest_policyeval.tasks.vector.adapter import VectorAdapter, VectorStep
from pytest_policyeval.tasks.vector.backend import where_rows
from pytest_policyeval.tasks.vector.task import TensorOptions

from .spaces import declared_actions


class StepTensorAdapter(VectorAdapter):
    """Adapts `reset()` and `step_tensor(action) -> (observation, g, dones, timeouts, l)`."""

    has_margins = True

    def __init__(self, env: Any, width: int, options: TensorOptions) -> None:
        super().__init__(env, width, options)
        self.check_width(getattr(env, "num_envs", width))
        if options.margins or options.signals:
            raise PolicyEvalError(
                "step_tensor gives the margins itself, and never an episode's last observation. "
                "Leave out TensorTask's margins and signals."
            )
        if options.measure:
            raise PolicyEvalError(
                "step_tensor has already reset an ended row when it returns, so measure would read the next episode. "
                "Leave out TensorTask's measure."
            )
        if options.reuse and not callable(getattr(env, "seed", None)):
            raise PolicyEvalError(
                "with reuse=True the environment must be seeded again for each batch, but it has no seed() method. "
                "Give it a seed(seed) that seeds the next reset(), or leave out reuse=True."
            )

    @staticmethod
    def recognises(env: Any) -> bool:
        return hasattr(env, "step_tensor")

    def action_space(self) -> ActionSpace:
        return declared_actions(self.env)

    def reset(self, seeds: Sequence[int]) -> Tree:
        # A new environment has the seed from its factory.
        if self.options.reuse:
            self.env.seed(seeds[0])
        first = self.env.reset()
        if is_reset_result(first):
            first = first[0]
        self._observation: Tree = self.copy_observation(first)
        return self._observation

    def step(self, action: Tree) -> VectorStep:
        observation, safety, dones, timeouts, target = checked_step_tensor(self.env, action)
        observation = self.copy_observation(observation)
        # The safety margin is also the reward.
        safety = self.column(safety, "reward")
        dones = self.flags(dones)
        truncated = self.flags(timeouts)
        done = dones | truncated
        self._observation = where_rows(done, self._observation, observation)
        if target is not None:
            target = self.column(target, "l")
        return VectorStep(
            observation=self._observation,
            reward=safety,
            terminated=dones & ~truncated,
            truncated=truncated,
            unseen=done,
            margins=(safety, target),
        )
