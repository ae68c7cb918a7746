"""Acting as a Stable-Baselines3 model does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import Mask, Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.policies.calling.protocol import RowPolicy
from pytest_policyeval.policies.calling.torch_modules import to_numpy

from .frame_stack import FrameStack, fits


@dataclass(frozen=True)
class Preprocessing:
    """What training's vector environment did to observations."""

    normalise: Callable[[Tree], Tree] | None = None
    # How many frames were stacked.
    frames: int = 1
    # Whether each frame was normalised before the stacking, rather than the stack after it.
    normalises_frames: bool = False


class Sb3Policy(RowPolicy):
    def __init__(self, network: Any, inputs: Preprocessing, epsilon: float | None, hint: str = "") -> None:
        """`epsilon` is the exploration rate of a Q-learning agent, and `hint` ends the error for a misfit."""
        kinds = {cls.__name__ for cls in type(network).__mro__}
        if "MaskableActorCriticPolicy" in kinds:
            raise PolicyEvalError(
                "MaskablePPO acts on masks from its environment, and without them would choose actions that it never "
                "does. Put the mask in the observation, and write a policy that passes it to predict()."
            )
        self.samples = not kinds & {"TD3Policy", "ARSPolicy"}
        self._network, self._normalise, self._epsilon, self._hint = network, inputs.normalise, epsilon, hint
        self._stack = None
        if inputs.frames > 1 and inputs.normalises_frames:
            self._stack = FrameStack(inputs.frames, network.observation_space, inputs.normalise)
            self._normalise = None
        elif inputs.frames > 1:
            self._stack = FrameStack(inputs.frames, network.observation_space, None)
        self._expected = _shapes(network.observation_space)

    def reset(self, seeds: Sequence[int]) -> None:
        self._memory = None
        self._checked = False
        self._forget_frames()
        actor = getattr(self._network, "actor", self._network)
        if not self.deterministic and getattr(actor, "use_sde", False):
            actor.reset_noise(len(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        seen = self._seen(observation, live)
        action, self._memory = self._network.predict(seen, self._memory, None, self.deterministic)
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
            seen = network.obs_to_tensor(self._seen(observation, live))[0]
            return to_numpy(_critic_value(network, seen, len(live)))
        finally:
            network.set_training_mode(was_training)
            self._forget_frames()

    def _forget_frames(self) -> None:
        if self._stack is not None:
            self._stack.reset()

    def _seen(self, observation: Tree, live: Mask) -> Tree:
        if self._stack is not None:
            observation = self._stack(observation, live)
        if not self._checked:
            self._check(observation)
        return map_leaves(np.copy, observation) if self._normalise is None else self._normalise(observation)

    def _check(self, observation: Tree) -> None:
        found = (
            {k: v.shape[1:] for k, v in observation.items()}
            if isinstance(observation, dict)
            else {"": observation.shape[1:]}
        )
        if found.keys() != self._expected.keys() or not all(fits(found[key], self._expected[key]) for key in found):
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
