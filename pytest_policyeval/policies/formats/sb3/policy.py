"""Running a Stable-Baselines3 policy network as its model would."""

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
    """A policy network of Stable-Baselines3 or sb3-contrib.

    Args:
        network: The model's `policy`.
        preprocessing: What training did to observations.
        epsilon: The exploration rate of a Q-learning agent, or None for any other.
        hint: The advice that ends the error for observations of the wrong shape.
    """

    def __init__(self, network: Any, preprocessing: Preprocessing, epsilon: float | None, hint: str = "") -> None:
        kinds = {cls.__name__ for cls in type(network).__mro__}
        if "MaskableActorCriticPolicy" in kinds:
            raise PolicyEvalError(
                "MaskablePPO acts on masks from its environment, and without them would choose actions that it never "
                "does. Put the mask in the observation, and write a policy that passes it to predict()."
            )
        self.samples = not kinds & {"TD3Policy", "ARSPolicy"}
        self._network = network
        self._epsilon = epsilon
        self._hint = hint or "Give the task the wrappers that it was trained with."
        self._normalise = preprocessing.normalise
        self._frame_stack = None
        if preprocessing.frames > 1:
            each_frame = None
            if preprocessing.normalises_frames:
                each_frame = preprocessing.normalise
                self._normalise = None
            self._frame_stack = FrameStack(preprocessing.frames, network.observation_space, each_frame)
        self._expected = _shapes(network.observation_space)

    def reset(self, seeds: Sequence[int]) -> None:
        self._hidden_state = None
        self._checked = False
        self._forget_frames()
        actor = getattr(self._network, "actor", self._network)
        if not self.deterministic and getattr(actor, "use_sde", False):
            actor.reset_noise(len(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        inputs = self._preprocess(observation, live)
        action, self._hidden_state = self._network.predict(inputs, self._hidden_state, None, self.deterministic)
        if self._epsilon and not self.deterministic:
            explores = np.random.random(len(live)) < self._epsilon
            random_action = np.random.randint(self._network.action_space.n, size=len(live))
            action = np.where(explores, random_action, action)
        space = self._network.action_space
        if action.dtype.kind == "f" and not self._network.squash_output:
            # predict() has clipped already, which would hide it from the report.
            at_bound = (action <= space.low) | (action >= space.high)
            self.clipped = at_bound.reshape(len(live), -1).any(axis=1)
        return action

    def value(self, observation: Tree, live: Mask) -> Any:
        """Return the critic's V, or its Q of the deterministic action. Of two critics, the lower counts."""
        network = self._network
        was_training = network.training
        network.set_training_mode(False)
        try:
            inputs = network.obs_to_tensor(self._preprocess(observation, live))[0]
            return to_numpy(_critic_value(network, inputs, len(live)))
        finally:
            network.set_training_mode(was_training)
            self._forget_frames()

    def _forget_frames(self) -> None:
        if self._frame_stack is not None:
            self._frame_stack.reset()

    def _preprocess(self, observation: Tree, live: Mask) -> Tree:
        if self._frame_stack is not None:
            observation = self._frame_stack(observation, live)
        if not self._checked:
            self._check_shapes(observation)
        if self._normalise is None:
            return map_leaves(np.copy, observation)
        return self._normalise(observation)

    def _check_shapes(self, observation: Tree) -> None:
        if not isinstance(observation, dict):
            observation = {"": observation}
        found = {key: values.shape[1:] for key, values in observation.items()}
        if found.keys() != self._expected.keys() or not all(fits(found[key], self._expected[key]) for key in found):
            raise PolicyEvalError(
                f"it was trained on observations of shape {self._expected.get('', self._expected)}, but the task's "
                f"are {found.get('', found)}. {self._hint}"
            )
        self._checked = True


def _critic_value(network: Any, observation: Any, width: int) -> Any:
    """Return each row's value from whichever kind of critic the network has, or None without one."""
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
    values = network.critic(observation, network._predict(observation, deterministic=True))
    if isinstance(values, tuple):
        return torch.cat(values, dim=1).amin(dim=1)
    # TQC's critics give quantiles, in one tensor.
    return values.mean(dim=2).amin(dim=1)


def _shapes(space: Any) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a Dict space by key. Any other space has one shape, under an empty key."""
    parts = getattr(space, "spaces", {"": space})
    return {key: tuple(part.shape) for key, part in parts.items()}
