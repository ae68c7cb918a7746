"""Turning the output of an rsl_rl actor's last layer into actions, for each of its distributions."""

import math

import torch
from torch import Tensor, nn

from pytest_policyeval.base.errors import PolicyEvalError, choices

from .config import Config, Section, as_number
from .tensors import ALTERNATIVES, ActorTensors

Range = tuple[float, float]

_GAUSSIAN = "GaussianDistribution"
_STATE_DEPENDENT = "HeteroscedasticGaussianDistribution"
_SQUASHED = "SquashedGaussianDistribution"
_BETA = "BetaDistribution"
# For each distribution, the sets of tensors that it may save.
_SAVED_TENSORS = {
    _GAUSSIAN: (["std"], ["log_std"]),
    _STATE_DEPENDENT: ([],),
    _SQUASHED: (["offset", "scale"],),
    _BETA: ([],),
}
_SETTINGS = ("class_name", "init_std", "learn_std", "std_type", "std_range", "action_range")
# rsl_rl's defaults. Releases that have no std_range fail on a negative deviation, and agree otherwise.
_STD_RANGE = (1e-6, 1e6)
_SQUASHED_STD_RANGE = (math.exp(-5), math.exp(2))
_ACTION_RANGE = (-1.0, 1.0)


class Plain(nn.Module):
    """The head of an actor without a distribution, whose output is the action."""

    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        if not deterministic:
            raise PolicyEvalError("it was trained with no action noise to sample. Leave out --policy-actions=sampled.")
        return output


class Gaussian(nn.Module):
    """A normal distribution around the output.

    Args:
        spread: The learned standard deviation. If None, the second half of the output is used.
        logarithmic: Whether the spread is the logarithm of the standard deviation.
        std_range: The limits of the standard deviation.
    """

    spread: Tensor | None

    def __init__(self, spread: Tensor | None, logarithmic: bool, std_range: Range) -> None:
        super().__init__()
        self.register_buffer("spread", spread)
        self._logarithmic = logarithmic
        self._std_range = std_range

    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        if self.spread is None:
            mean, spread = output.chunk(2, dim=1)
        else:
            mean, spread = output, self.spread
        if deterministic:
            return mean
        std = spread.exp() if self._logarithmic else spread
        return mean + std.clamp(*self._std_range) * torch.randn_like(mean)


class Squashed(nn.Module):
    """A normal distribution that is passed through tanh, and then scaled to the action range."""

    scale: Tensor
    offset: Tensor

    def __init__(self, scale: Tensor, offset: Tensor, std_range: Range) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("offset", offset)
        self._log_low, self._log_high = map(math.log, std_range)

    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        unbounded, spread = output.chunk(2, dim=1)
        if not deterministic:
            log_std = self._log_low + (self._log_high - self._log_low) * (spread.tanh() + 1) / 2
            unbounded = unbounded + log_std.exp() * torch.randn_like(unbounded)
        return self.offset + self.scale * unbounded.tanh()


class Beta(nn.Module):
    """A beta distribution that is scaled to the action range."""

    def __init__(self, action_range: Range) -> None:
        super().__init__()
        self._low, self._high = action_range

    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        alpha, beta = (nn.functional.softplus(output) + 1).chunk(2, dim=1)
        # Arguments are not validated, so that a NaN ends its own episode and not the run.
        distribution = torch.distributions.Beta(alpha, beta, validate_args=False)
        fraction = distribution.mean if deterministic else distribution.sample()
        return self._low + (self._high - self._low) * fraction


def choose_head(tensors: ActorTensors, config: Config) -> nn.Module:
    """Return the module for the distribution that the actor was trained with."""
    settings = config.model.section("distribution_cfg")
    saved = tensors.head
    kind = _distribution_name(config.model, settings, sorted(saved))
    if kind is None:
        return Plain()
    _check_shapes(kind, tensors, settings)
    if kind == _BETA:
        return Beta(_range(settings, "action_range", _ACTION_RANGE))
    if kind == _SQUASHED:
        std_range = _std_range(settings, _SQUASHED_STD_RANGE)
        return Squashed(saved["scale"], saved["offset"], std_range)
    std_range = _std_range(settings, _STD_RANGE)
    if kind == _GAUSSIAN:
        ((name, spread),) = saved.items()
        return Gaussian(spread, name == "log_std", std_range)
    return Gaussian(None, _outputs_log_std(config.model, settings), std_range)


def _check_shapes(kind: str, tensors: ActorTensors, settings: Section) -> None:
    outputs = tensors.widths[-1]
    if kind == _GAUSSIAN:
        actions = outputs
    elif outputs % 2 == 0:
        actions = outputs // 2
    else:
        raise PolicyEvalError(
            f"{settings.path} describes an actor with two outputs for each action, but the checkpoint's has {outputs}. "
            "Put the config of the checkpoint's own run there."
        )
    for name, value in tensors.head.items():
        if value.shape not in ((), (actions,)):
            raise PolicyEvalError(
                f"its {name} has shape {tuple(value.shape)}, but its actions have {(actions,)}. {ALTERNATIVES}"
            )


def _outputs_log_std(model: Section, settings: Section) -> bool:
    """Tell whether a state-dependent standard deviation comes out of the MLP as its logarithm."""
    if settings.values:
        section, key = settings, "std_type"
    else:
        section, key = model, "noise_std_type"
    if section.get(key) not in (None, "scalar", "log"):
        raise section.invalid(key, "scalar or log")
    return bool(section.get(key) == "log")


def _distribution_name(model: Section, settings: Section, saved: list[str]) -> str | None:
    """Return the distribution's name in rsl_rl 5, or None for an actor that has none."""
    named = settings.known_class(_SAVED_TENSORS)
    settings.refuse_unknown_settings(_SETTINGS)
    if named is not None:
        if saved not in _SAVED_TENSORS[named]:
            raise settings.contradicted("class_name", f"these tensors for its distribution: {choices(saved)}")
        return named
    if saved in _SAVED_TENSORS[_GAUSSIAN]:
        return _GAUSSIAN
    if not saved and not settings.values:
        if model.get("state_dependent_std") is True:
            return _STATE_DEPENDENT
        if model.get("stochastic") is False or model.values.get("distribution_cfg", {}) is None:
            return None
    raise PolicyEvalError(
        f"its tensors do not tell how the last layer's outputs become actions, and nor does {model.path}. Add what "
        f"training used: {model.prefix}distribution_cfg with its class_name (from rsl_rl 5; null for none), or "
        f"{model.prefix}state_dependent_std and noise_std_type (rsl_rl 3 and 4)."
    )


def _std_range(settings: Section, default: Range) -> Range:
    low, high = _range(settings, "std_range", default)
    return max(low, _STD_RANGE[0]), high


def _range(settings: Section, key: str, default: Range) -> Range:
    bounds = settings.get(key)
    if bounds is None:
        return default
    numbers = []
    if isinstance(bounds, list | tuple):
        numbers = [as_number(bound) for bound in bounds]
    if len(numbers) != 2 or not numbers[0] <= numbers[1]:
        raise settings.invalid(key, "two numbers, the lower first")
    return numbers[0], numbers[1]
