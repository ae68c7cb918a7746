"""From the output of an rsl_rl actor's last layer to actions, for each of its distributions."""

import math

import torch
from torch import Tensor, nn

from pytest_policyeval.base.errors import PolicyEvalError, choices

from .config import Config, Section, as_number
from .tensors import OTHER_WAYS, ActorTensors

Range = tuple[float, float]

_GAUSSIAN = "GaussianDistribution"
_STATE_DEPENDENT = "HeteroscedasticGaussianDistribution"
_SQUASHED = "SquashedGaussianDistribution"
_BETA = "BetaDistribution"
# The tensors that each distribution saves.
_SAVES = {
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
    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        if not deterministic:
            raise PolicyEvalError("it was trained with no action noise to sample. Leave out --policy-actions=sampled.")
        return output


class Gaussian(nn.Module):
    """With no `spread` of its own, the second half of the output is the spread."""

    spread: Tensor | None

    def __init__(self, spread: Tensor | None, logarithmic: bool, std_range: Range) -> None:
        super().__init__()
        self.register_buffer("spread", spread)
        self._logarithmic, self._std_range = logarithmic, std_range

    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        mean, spread = output.chunk(2, dim=1) if self.spread is None else (output, self.spread)
        if deterministic:
            return mean
        std = spread.exp() if self._logarithmic else spread
        return mean + std.clamp(*self._std_range) * torch.randn_like(mean)


class Squashed(nn.Module):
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
    def __init__(self, action_range: Range) -> None:
        super().__init__()
        self._low, self._high = action_range

    def forward(self, output: Tensor, deterministic: bool) -> Tensor:
        alpha, beta = (nn.functional.softplus(output) + 1).chunk(2, dim=1)
        # Unvalidated, so that a NaN ends its own episode and not the run.
        shares = torch.distributions.Beta(alpha, beta, validate_args=False)
        return self._low + (self._high - self._low) * (shares.mean if deterministic else shares.sample())


def choose_head(tensors: ActorTensors, config: Config) -> nn.Module:
    settings = config.model.section("distribution_cfg")
    saved, outputs = tensors.head, tensors.widths[-1]
    kind = _kind(config.model, settings, sorted(saved))
    if kind is None:
        return Plain()
    if kind != _GAUSSIAN and outputs % 2:
        raise PolicyEvalError(
            f"{settings.path} describes an actor with two outputs for each action, but the checkpoint's has {outputs}. "
            "Put the config of the checkpoint's own run there."
        )
    actions = outputs if kind == _GAUSSIAN else outputs // 2
    for name, value in saved.items():
        if value.shape not in ((), (actions,)):
            raise PolicyEvalError(
                f"its {name} has shape {tuple(value.shape)}, but its actions have {(actions,)}. {OTHER_WAYS}"
            )
    if kind == _BETA:
        return Beta(_range(settings, "action_range", _ACTION_RANGE))
    low, high = _range(settings, "std_range", _SQUASHED_STD_RANGE if kind == _SQUASHED else _STD_RANGE)
    std_range = (max(low, _STD_RANGE[0]), high)
    if kind == _SQUASHED:
        return Squashed(saved["scale"], saved["offset"], std_range)
    if kind == _GAUSSIAN:
        ((name, spread),) = saved.items()
        return Gaussian(spread, name == "log_std", std_range)
    section, key = (settings, "std_type") if settings.values else (config.model, "noise_std_type")
    if section.get(key) not in (None, "scalar", "log"):
        raise section.invalid(key, "scalar or log")
    return Gaussian(None, section.get(key) == "log", std_range)


def _kind(model: Section, settings: Section, saved: list[str]) -> str | None:
    """The distribution's name in rsl_rl 5; None for an actor that has none."""
    named = settings.stock_class(_SAVES)
    settings.refuse_others(_SETTINGS)
    if named is not None:
        if saved not in _SAVES[named]:
            raise settings.contradicted("class_name", f"these tensors for its distribution: {choices(saved)}")
        return named
    if saved in _SAVES[_GAUSSIAN]:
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


def _range(settings: Section, key: str, default: Range) -> Range:
    if (bounds := settings.get(key)) is None:
        return default
    numbers = list(map(as_number, bounds)) if isinstance(bounds, list | tuple) else []
    if len(numbers) != 2 or not numbers[0] <= numbers[1]:
        raise settings.invalid(key, "two numbers, the lower first")
    return numbers[0], numbers[1]
