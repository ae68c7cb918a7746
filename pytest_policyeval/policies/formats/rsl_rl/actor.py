"""An rsl_rl actor in plain torch: groups, normaliser, memory, MLP, distribution and clip, in that order."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pytest_policyeval.arrays.trees import Tree, map_leaves
from pytest_policyeval.base.errors import PolicyEvalError, choices

from .config import Config
from .tensors import OTHER_WAYS, ActorTensors, Tensors

# rsl_rl adds this to the standard deviation, not to the variance, and neither saves it nor lets a config set it.
_EPSILON = 0.01


class Normalizer(nn.Module):
    _mean: Tensor
    _std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("_mean", torch.empty(1, size))
        self.register_buffer("_std", torch.empty(1, size))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self._mean) / (self._std + _EPSILON)


class Actor(nn.Module):
    def __init__(self, tensors: ActorTensors, config: Config, head: nn.Module) -> None:
        super().__init__()
        self._config = config
        self._state: Any = None
        widths = tensors.widths
        self._size = tensors.rnn["weight_ih_l0"].shape[-1] if tensors.rnn else widths[0]
        self.normalizer = _filled(Normalizer(self._size) if tensors.normalizer else nn.Identity(), tensors.normalizer)
        self.rnn = _recurrent(tensors.rnn, self._size, widths[0]) if tensors.rnn else None
        layers = [part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), config.activation())]
        self.mlp = _filled(nn.Sequential(*layers[:-1]), tensors.mlp)
        self.head = head
        self.requires_grad_(False)

    def reset(self) -> None:
        self._state = None

    def forward(self, observation: Tree, deterministic: bool = True) -> Tensor:
        features = self.normalizer(self._inputs(observation))
        if self.rnn is not None:
            (features,), self._state = self.rnn(features[None], self._state)
        actions: Tensor = self.head(self.mlp(features), deterministic)
        if (limit := self._config.clip) is None:
            return actions
        return actions.clamp(-limit, limit)

    def _inputs(self, observation: Tree) -> Tensor:
        if isinstance(observation, Mapping):
            observation = {group: observation[group] for group in self._groups(observation)}
        parts = list(observation.values()) if isinstance(observation, dict) else [observation]
        flat = all(isinstance(part, Tensor) and part.ndim == 2 for part in parts)
        if not flat or sum(part.shape[1] for part in parts) != self._size:
            found = map_leaves(lambda leaf: tuple(leaf.shape[1:]) if isinstance(leaf, Tensor) else "text", observation)
            raise PolicyEvalError(
                f"the policy takes observations of shape {(self._size,)}, but the task gives {found}. "
                "Check that the checkpoint was trained on this task."
            )
        return torch.cat([part.float() for part in parts], dim=1)

    def _groups(self, observation: Mapping[str, Any]) -> tuple[str, ...]:
        config = self._config
        groups = config.groups or tuple(group for group in config.default_groups if group in observation)[:1]
        if not groups or not all(group in observation for group in groups):
            raise PolicyEvalError(
                f"the policy reads the observation groups {choices(groups or config.default_groups[:1])}, but the task "
                f"gives {choices(observation)}. Rename them in the task, or list those used in training, in order, "
                f"under obs_groups.{config.default_groups[0]} in {config.model.path}."
            )
        return groups


def _recurrent(tensors: Tensors, inputs: int, outputs: int) -> nn.Module:
    # A GRU stacks the weights of three gates, and an LSTM those of four.
    stacked = tensors["weight_hh_l0"].shape
    kind = nn.GRU if stacked[0] == 3 * stacked[-1] else nn.LSTM
    return _filled(kind(inputs, outputs, sum(name.startswith("weight_ih") for name in tensors)), tensors)


def _filled(module: nn.Module, tensors: Tensors) -> nn.Module:
    for name, place in module.state_dict().items():
        if tensors[name].shape != place.shape:
            raise PolicyEvalError(
                f"its {type(module).__name__} tensor {name} has shape {tuple(tensors[name].shape)}, "
                f"but the other tensors call for {tuple(place.shape)}. {OTHER_WAYS}"
            )
    module.load_state_dict(tensors)
    return module
