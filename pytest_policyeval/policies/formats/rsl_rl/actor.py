"""An rsl_rl actor in plain torch."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError, choices

from .config import Config
from .tensors import ALTERNATIVES, ActorTensors, Tensors

# rsl_rl adds this to the standard deviation, not to the variance, and neither saves it nor lets a config set it.
_EPSILON = 0.01


class Normalizer(nn.Module):
    """The frozen form of rsl_rl's `EmpiricalNormalization`."""

    _mean: Tensor
    _std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("_mean", torch.empty(1, size))
        self.register_buffer("_std", torch.empty(1, size))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self._mean) / (self._std + _EPSILON)


class Actor(nn.Module):
    """Joins the observation groups, and applies the normaliser, RNN, MLP, distribution and clip in turn.

    Args:
        tensors: The actor's weights.
        config: The settings that the weights do not show.
        head: The distribution, which turns the MLP's output into actions.
    """

    def __init__(self, tensors: ActorTensors, config: Config, head: nn.Module) -> None:
        super().__init__()
        self._config = config
        self._state: Any = None
        self._input_size = tensors.widths[0]
        if tensors.rnn:
            self._input_size = tensors.rnn["weight_ih_l0"].shape[-1]
        self.normalizer: nn.Module = nn.Identity()
        if tensors.normalizer:
            self.normalizer = _with_weights(Normalizer(self._input_size), tensors.normalizer)
        self.rnn = None
        if tensors.rnn:
            self.rnn = _recurrent(tensors.rnn, self._input_size, tensors.widths[0])
        self.mlp = _mlp(tensors, config.activation)
        self.head = head
        self.requires_grad_(False)

    def reset(self) -> None:
        """Forget the RNN's hidden state."""
        self._state = None

    def forward(self, observation: Tree, deterministic: bool = True) -> Tensor:
        features = self.normalizer(self._inputs(observation))
        if self.rnn is not None:
            (features,), self._state = self.rnn(features[None], self._state)
        actions: Tensor = self.head(self.mlp(features), deterministic)
        limit = self._config.clip
        if limit is None:
            return actions
        return actions.clamp(-limit, limit)

    def _inputs(self, observation: Tree) -> Tensor:
        parts = [observation]
        if isinstance(observation, Mapping):
            observation = {group: observation[group] for group in self._groups(observation)}
            parts = list(observation.values())
        flat = all(isinstance(part, Tensor) and part.ndim == 2 for part in parts)
        if not flat or sum(part.shape[1] for part in parts) != self._input_size:
            found = map_leaves(_shape_or_text, observation)
            raise PolicyEvalError(
                f"the policy takes observations of shape {(self._input_size,)}, but the task gives {found}. "
                "Check that the checkpoint was trained on this task."
            )
        return torch.cat([part.float() for part in parts], dim=1)

    def _groups(self, observation: Mapping[str, Any]) -> tuple[str, ...]:
        config = self._config
        groups = config.groups
        if not groups:
            present = [group for group in config.default_groups if group in observation]
            groups = tuple(present[:1])
        if not groups or not all(group in observation for group in groups):
            raise PolicyEvalError(
                f"the policy reads the observation groups {choices(groups or config.default_groups[:1])}, but the task "
                f"gives {choices(observation)}. Rename them in the task, or list those used in training, in order, "
                f"under obs_groups.{config.default_groups[0]} in {config.model.path}."
            )
        return groups


def _shape_or_text(leaf: Any) -> tuple[int, ...] | str:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape[1:])
    return "text"


def _mlp(tensors: ActorTensors, activation: type[nn.Module]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(tensors.widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    # The last layer has no activation.
    return _with_weights(nn.Sequential(*layers[:-1]), tensors.mlp)


def _recurrent(tensors: Tensors, inputs: int, outputs: int) -> nn.Module:
    layers = sum(name.startswith("weight_ih") for name in tensors)
    # A GRU stacks the weights of three gates, and an LSTM those of four.
    stacked = tensors["weight_hh_l0"].shape
    if stacked[0] == 3 * stacked[-1]:
        return _with_weights(nn.GRU(inputs, outputs, layers), tensors)
    return _with_weights(nn.LSTM(inputs, outputs, layers), tensors)


def _with_weights(module: nn.Module, tensors: Tensors) -> nn.Module:
    for name, expected in module.state_dict().items():
        if tensors[name].shape != expected.shape:
            raise PolicyEvalError(
                f"its {type(module).__name__} tensor {name} has shape {tuple(tensors[name].shape)}, "
                f"but the other tensors call for {tuple(expected.shape)}. {ALTERNATIVES}"
            )
    module.load_state_dict(tensors)
    return module
