"""Reading the trainer's config, which holds the settings that an rsl_rl checkpoint does not store."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.safe_yaml import read_yaml
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .tensors import ALTERNATIVES, ActorTensors

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "crelu": nn.CELU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "identity": nn.Identity,
    "lrelu": nn.LeakyReLU,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
}
_RUNNERS = ("OnPolicyRunner", "OffPolicyRunner", "DistillationRunner")
_FEEDFORWARD = ("ActorCritic", "StudentTeacher", "MLPModel")
_RECURRENT = ("ActorCriticRecurrent", "StudentTeacherRecurrent", "RNNModel")
_MODEL_SETTINGS = {
    "class_name",
    "activation",
    "distribution_cfg",
    "stochastic",
    "state_dependent_std",
    "init_noise_std",
    "noise_std_type",
    "teacher_recurrent",
    "rnn_type",
    "rnn_hidden_dim",
    "rnn_hidden_size",
    "rnn_num_layers",
    "hidden_dims",
    "actor_hidden_dims",
    "critic_hidden_dims",
    "student_hidden_dims",
    "teacher_hidden_dims",
    "obs_normalization",
    "actor_obs_normalization",
    "critic_obs_normalization",
    "student_obs_normalization",
    "teacher_obs_normalization",
}


@dataclass(frozen=True)
class Section:
    """One mapping in the config, which can name its own settings in errors."""

    path: Path
    #: The keys that lead to it, each followed by a dot.
    prefix: str
    values: Mapping[str, Any]

    def get(self, key: str) -> Any:
        """Return a setting, or None if it is unset. Isaac Lab writes a field that was left out as `{}`."""
        value = self.values.get(key)
        if value == {}:
            return None
        return value

    def section(self, key: str) -> "Section":
        """Return the mapping under `key`, which is empty if it is unset."""
        values = self.get(key)
        if not isinstance(values, Mapping | None):
            raise self.invalid(key, "a mapping")
        return Section(self.path, f"{self.prefix}{key}.", values or {})

    def quote(self, key: str) -> str:
        """Return the file, the setting and its value, as the start of an error."""
        return f"{self.path} has {self.prefix}{key}: {self.get(key)!r}"

    def invalid(self, key: str, expected: str) -> PolicyEvalError:
        """Return the error for a setting that has an impossible value."""
        return PolicyEvalError(f"{self.quote(key)}, but that must be {expected}. Correct it.")

    def contradicted(self, key: str, found: str) -> PolicyEvalError:
        """Return the error for a setting that does not match the checkpoint's tensors."""
        return PolicyEvalError(
            f"{self.quote(key)}, but the checkpoint has {found}. Put the config of the checkpoint's own run there."
        )

    def known_class(self, known: Collection[str]) -> str | None:
        """Return the section's `class_name` without its module, or None if it is unset.

        A class that is not one of rsl_rl's `known` ones is refused, as it may compute anything.
        """
        written = self.get("class_name")
        if written is None:
            return None
        *modules, name = str(written).replace(":", ".").split(".")
        is_foreign = bool(modules) and modules[0] != "rsl_rl"
        if name not in known or is_foreign:
            raise PolicyEvalError(
                f"{self.quote('class_name')}, and only rsl_rl's own {choices(known)} can be rebuilt. "
                f"If it acts exactly as one of those, name that one there. {ALTERNATIVES}"
            )
        return name

    def refuse_unknown_settings(self, known: Collection[str]) -> None:
        """Refuse any setting other than the `known` ones, unless it is unset or false."""
        for key, value in self.values.items():
            if key not in known and value is not False and self.get(key) is not None:
                raise PolicyEvalError(
                    f"{self.quote(key)}, a setting that cannot be reproduced. "
                    f"If it has no effect on actions, remove it. {ALTERNATIVES}"
                )


@dataclass(frozen=True)
class Config:
    """The settings of an actor that its tensors do not show."""

    model: Section
    activation: type[nn.Module]
    #: The observation groups to join, in order. Empty where the config names none.
    groups: tuple[str, ...]
    #: If the config names no groups, the actor reads the first of these that is observed.
    default_groups: tuple[str, ...]
    #: Isaac Lab and mjlab clamp actions to plus or minus this before the task sees them.
    clip: float | None


def read_config(file: CheckpointFile, tensors: ActorTensors) -> Config:
    """Find and read the config beside a checkpoint, and check it against the actor's tensors."""
    name = "policy" if tensors.joint else tensors.role
    root = read_root(file.depends_on(_find_config(file.path, name)))
    model = root.section(name)
    root.known_class(_RUNNERS)
    _check_architecture(model, tensors)
    _check_normalization(root, model, tensors)
    model.refuse_unknown_settings(_MODEL_SETTINGS)
    return Config(
        model=model,
        activation=_activation(model),
        groups=listed_groups(root.section("obs_groups"), name),
        default_groups=tuple(dict.fromkeys([name, "policy"])),
        clip=clip_limit(root),
    )


def read_root(path: Path) -> Section:
    """Return the top level of a config."""
    content = read_yaml(path, "rsl-rl")
    if not isinstance(content, dict):
        raise PolicyEvalError(f"{path} holds no settings. Copy it from the run again.")
    return Section(path, "", content)


def config_paths(checkpoint: Path) -> list[Path]:
    """Return the places where a checkpoint's config may be, in the order in which they count."""
    own = checkpoint.with_name(f"{checkpoint.name}.agent.yaml")
    # A link to a checkpoint belongs to the run that it points into.
    runs = [folder / "params" / "agent.yaml" for folder in (checkpoint.resolve().parent, checkpoint.parent)]
    return [own, *runs]


def _find_config(checkpoint: Path, section: str) -> Path:
    own, *runs = config_paths(checkpoint)
    for path in (own, *runs):
        if path.is_file():
            return path
    raise PolicyEvalError(
        f"it is an rsl_rl checkpoint, which does not store its activation, and there is no {runs[-1]} to tell it. "
        f"Copy the run's params/agent.yaml there or to {own}, or write either file with the values used in training:\n"
        f"    {section}:\n"
        "      activation: NAME  # such as elu, relu or tanh\n"
        "    clip_actions: null  # or the limit, if training clipped actions"
    )


def _activation(model: Section) -> type[nn.Module]:
    name = model.get("activation")
    if name is None:
        raise PolicyEvalError(
            f"{model.path} has no {model.prefix}activation, and the checkpoint does not store it. "
            "Add the one used in training (elu, if the trainer was given none)."
        )
    activation = _ACTIVATIONS.get(str(name).lower())
    if activation is None:
        raise model.invalid("activation", f"one of {choices(_ACTIVATIONS)}")
    return activation


def listed_groups(sets: Section, name: str) -> tuple[str, ...]:
    """Return the observation groups that `obs_groups` lists for a model, if any."""
    groups = sets.get(name)
    if groups is None:
        return ()
    if not isinstance(groups, list | tuple) or not groups or not all(isinstance(group, str) for group in groups):
        raise sets.invalid(name, "a list of observation names")
    return tuple(groups)


def clip_limit(root: Section) -> float | None:
    """Return the run's `clip_actions`, or None if it did not clip."""
    limit = root.get("clip_actions")
    if limit is None:
        return None
    number = as_number(limit)
    if math.isnan(number) or number <= 0:
        raise root.invalid("clip_actions", "a positive number or null")
    return number


def as_number(value: object) -> float:
    """Return a number, or NaN for anything else. Text counts, because PyYAML reads `1e-3` as text."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _check_architecture(model: Section, tensors: ActorTensors) -> None:
    """Refuse a config whose layers differ from the tensors. It is another run's, as is its activation."""
    kind = model.known_class((*_FEEDFORWARD, *_RECURRENT))
    if kind is not None and (kind in _RECURRENT) != bool(tensors.rnn):
        raise model.contradicted("class_name", "a recurrent layer" if tensors.rnn else "no recurrent layer")
    key = _actor_setting(tensors, "hidden_dims")
    sizes = model.get(key)
    if sizes is None:
        return
    inputs, *hidden, _ = tensors.widths
    # To rsl_rl, -1 means as wide as the input.
    if not isinstance(sizes, list | tuple) or [inputs if size == -1 else size for size in sizes] != hidden:
        raise model.contradicted(key, f"hidden layers of {hidden}")


def _check_normalization(root: Section, model: Section, tensors: ActorTensors) -> None:
    section = model
    key = _actor_setting(tensors, "obs_normalization")
    # rsl_rl 3 falls back on the setting of rsl_rl 2 where its own is absent or null, but not where it is `{}`.
    if tensors.joint and model.values.get(key) is None:
        section, key = root, "empirical_normalization"
    normalises = section.get(key)
    if normalises is None:
        return
    if tensors.normalizer and not normalises:
        raise section.contradicted(key, "observation statistics")
    if normalises and not tensors.normalizer:
        raise section.contradicted(key, "no observation statistics")


def _actor_setting(tensors: ActorTensors, name: str) -> str:
    """Return the key of a setting. Up to rsl_rl 3, it starts with `actor_` or `student_`."""
    if tensors.joint:
        return f"{tensors.role}_{name}"
    return name
