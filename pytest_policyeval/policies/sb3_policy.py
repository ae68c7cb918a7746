"""Acting as a Stable-Baselines3 model does."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..records.errors import PolicyEvalError
from ..tasks.trees import Mask, Tree, map_leaves
from .per_episode import RowPolicy
from .torch_policy import to_numpy


class Sb3Policy(RowPolicy):
    def __init__(
        self, network: Any, normalise: Callable[[Tree], Tree] | None, epsilon: float | None, hint: str = ""
    ) -> None:
        """`epsilon` is the exploration rate of a Q-learning agent, and `hint` ends the error for a misfit."""
        kinds = {cls.__name__ for cls in type(network).__mro__}
        if "MaskableActorCriticPolicy" in kinds:
            raise PolicyEvalError(
                "MaskablePPO acts on masks from its environment, and without them would choose actions that it never "
                "does. Put the mask in the observation, and write a policy that passes it to predict()."
            )
        self.samples = not kinds & {"TD3Policy", "ARSPolicy"}
        self._network, self._normalise, self._epsilon, self._hint = network, normalise, epsilon, hint
        self._expected = _shapes(network.observation_space)

    def reset(self, seeds: Sequence[int]) -> None:
        self._memory = None
        self._checked = False
        actor = getattr(self._network, "actor", self._network)
        if not self.deterministic and getattr(actor, "use_sde", False):
            actor.reset_noise(len(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        action, self._memory = self._network.predict(self._seen(observation), self._memory, None, self.deterministic)
        if self._epsilon and not self.deterministic:
            explores = np.random.random(len(live)) < self._epsilon
            action = np.where(explores, np.random.randint(self._network.action_space.n, size=len(live)), action)
        space = self._network.action_space
        if action.dtype.kind == "f" and not self._network.squash_output:
            # predict() has clipped already, which would hide it from the report.
            self.clipped = ((action <= space.low) | (action >= space.high)).reshape(len(live), -1).any(axis=1)
        return action

    def value(self, observation: Tree, live: Mask) -> Any:
        """The critic's V, or its Q of the deterministic action. Of twin critics, the lower."""
        network = self._network
        was_training = network.training
        network.set_training_mode(False)
        try:
            return to_numpy(_critic_value(network, network.obs_to_tensor(self._seen(observation))[0], len(live)))
        finally:
            network.set_training_mode(was_training)

    def _seen(self, observation: Tree) -> Tree:
        if not self._checked:
            self._check(observation)
        return map_leaves(np.copy, observation) if self._normalise is None else self._normalise(observation)

    def _check(self, observation: Tree) -> None:
        def channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
            return (shape[2], *shape[:2]) if len(shape) == 3 else shape

        found = (
            {k: v.shape[1:] for k, v in observation.items()}
            if isinstance(observation, dict)
            else {"": observation.shape[1:]}
        )
        if found.keys() != self._expected.keys() or any(
            self._expected[key] not in (shape, channels_first(shape)) for key, shape in found.items()
        ):
            raise PolicyEvalError(
                f"it was trained on observations of shape {self._expected.get('', self._expected)}, but the task's "
                f"are {found.get('', found)}. {self._hint or 'Give the task the wrappers that it was trained with.'}"
            )
        self._checked = True


def _critic_value(network: Any, observation: Any, width: int) -> Any:
    if hasattr(network, "lstm_hidden_state_shape"):
        layers, _, size = network.lstm_hidden_state_shape
        memory = torch.zeros(layers, width, size, device=network.device)
        return network.predict_values(observation, (memory, memory), torch.ones(width, device=network.device))
    if hasattr(network, "predict_values"):
        return network.predict_values(observation)
    if hasattr(network, "q_net"):
        return network.q_net(observation).amax(dim=1)
    if hasattr(network, "quantile_net"):
        return network.quantile_net(observation).mean(dim=1).amax(dim=1)
    if not hasattr(network, "critic"):
        return None
    answers = network.critic(observation, network._predict(observation, deterministic=True))
    # TQC's critics give quantiles, in one tensor.
    return (torch.cat(answers, dim=1) if isinstance(answers, tuple) else answers.mean(dim=2)).amin(dim=1)


def _shapes(space: Any) -> dict[str, tuple[int, ...]]:
    parts = space.spaces if hasattr(space, "spaces") else {"": space}
    return {key: tuple(part.shape) for key, part in parts.items()}


def from_live_model(model: object) -> Sb3Policy | None:
    """For a model in memory, with its VecNormalize's statistics as they are now. None for anything else."""
    base = sys.modules.get("stable_baselines3.common.base_class")
    if base is None or not isinstance(model, base.BaseAlgorithm):
        return None
    wrapper = model.get_vec_normalize_env()
    if wrapper is None and model._last_original_obs is not None and not hasattr(model, "buffer_size"):
        raise PolicyEvalError(
            "the model was trained with VecNormalize, but was loaded without it. "
            "Give the path of its zip instead, or load it with env=VecNormalize.load(...)."
        )
    return Sb3Policy(
        _without_noise_of_its_own(model.policy),
        wrapper and wrapper.normalize_obs,
        getattr(model, "exploration_rate", None),
    )


def _without_noise_of_its_own(network: Any) -> Any:
    """Sampling with gSDE draws new exploration noise, which must not replace the noise that training is using."""
    actor = getattr(network, "actor", network)
    if not getattr(actor, "use_sde", False):
        return network
    twin = copy.copy(actor)
    twin.action_dist = copy.copy(actor.action_dist)
    return twin
