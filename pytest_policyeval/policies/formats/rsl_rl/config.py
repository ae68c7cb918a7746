"""What an rsl_rl checkpoint does not store, from the trainer's config beside it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.safe_yaml import read_yaml
from pytest_policyeval.policies.formats.checkpoint_file import CheckpointFile

from .tensors import OTHER_WAYS, ActorTensors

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
    *("class_name", "activation", "distribution_cfg", "stochastic", "state_dependent_std"),
    *("init_noise_std", "noise_std_type", "teacher_recurrent"),
    *("rnn_type", "rnn_hidden_dim", "rnn_hidden_size", "rnn_num_layers"),
    *(
        role + setting
        for role in ("", "actor_", "critic_", "student_", "teacher_")
        for setting in ("hidden_dims", "obs_normalization")
    ),
}


@dataclass(frozen=True)
class Section:
    """One mapping in the config."""

    path: Path
    #: The keys that lead to it, each followed by a dot.
    prefix: str
    values: Mapping[str, Any]

    def get(self, key: str) -> Any:
        """None where it is not set. Isaac Lab writes a field that was left out as `{}`."""
        value = self.values.get(key)
        return None if value == {} else value

    def section(self, key: str) -> "Section":
        if not isinstance(values := self.get(key), Mapping | None):
            raise self.invalid(key, "a mapping")
        return Section(self.path, f"{self.prefix}{key}.", values or {})

    def says(self, key: str) -> str:
        return f"{self.path} has {self.prefix}{key}: {self.get(key)!r}"

    def invalid(self, key: str, expected: str) -> PolicyEvalError:
        return PolicyEvalError(f"{self.says(key)}, but that must be {expected}. Correct it.")

    def contradicted(self, key: str, found: str) -> PolicyEvalError:
        return PolicyEvalError(
            f"{self.says(key)}, but the checkpoint has {found}. Put the config of the checkpoint's own run there."
        )

    def stock_class(self, known: Collection[str]) -> str | None:
        """A class from elsewhere may compute anything from the same tensors."""
        if (written := self.get("class_name")) is None:
            return None
        *modules, name = str(written).replace(":", ".").split(".")
        if name not in known or modules[:1] not in ([], ["rsl_rl"]):
            raise PolicyEvalError(
                f"{self.says('class_name')}, and only rsl_rl's own {choices(known)} can be rebuilt. "
                f"If it acts exactly as one of those, name that one there. {OTHER_WAYS}"
            )
        return name

    def refuse_others(self, known: Collection[str]) -> None:
        for key, value in self.values.items():
            if key not in known and value is not False and self.get(key) is not None:
                raise PolicyEvalError(
                    f"{self.says(key)}, a setting that cannot be reproduced. "
                    f"If it has no effect on actions, remove it. {OTHER_WAYS}"
                )


@dataclass(frozen=True)
class Config:
    model: Section
    activation: type[nn.Module]
    #: The observation groups to join, in order. Empty where the config names none.
    groups: tuple[str, ...]
    #: Where it names none, the actor reads the first of these that the observation has.
    default_groups: tuple[str, ...]
    #: Isaac Lab and mjlab clamp actions to plus or minus this before the task sees them.
    clip: float | None


def read_config(file: CheckpointFile, tensors: ActorTensors) -> Config:
    name = "policy" if tensors.joint else tensors.role
    path = file.depends_on(_find(file.path, name))
    content = read_yaml(path, "rsl-rl")
    if not isinstance(content, dict):
        raise PolicyEvalError(f"{path} holds no settings. Copy it from the run again.")
    root = Section(path, "", content)
    model = root.section(name)
    root.stock_class(_RUNNERS)
    _check_architecture(model, tensors)
    _check_normalization(root, model, tensors)
    model.refuse_others(_MODEL_SETTINGS)
    defaults = tuple(dict.fromkeys([name, "policy"]))
    return Config(model, _activation(model), _groups(root.section("obs_groups"), name), defaults, _clip(root))


def _find(checkpoint: Path, section: str) -> Path:
    own = checkpoint.with_name(f"{checkpoint.name}.agent.yaml")
    # A link to a checkpoint belongs to the run that it points into.
    runs = [folder / "params" / "agent.yaml" for folder in (checkpoint.resolve().parent, checkpoint.parent)]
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
    if (name := model.get("activation")) is None:
        raise PolicyEvalError(
            f"{model.path} has no {model.prefix}activation, and the checkpoint does not store it. "
            "Add the one used in training (elu, if the trainer was given none)."
        )
    if (activation := _ACTIVATIONS.get(str(name).lower())) is None:
        raise model.invalid("activation", f"one of {choices(_ACTIVATIONS)}")
    return activation


def _groups(sets: Section, name: str) -> tuple[str, ...]:
    if (groups := sets.get(name)) is None:
        return ()
    if not isinstance(groups, list | tuple) or not groups or not all(isinstance(group, str) for group in groups):
        raise sets.invalid(name, "a list of observation names")
    return tuple(groups)


def _clip(root: Section) -> float | None:
    if (limit := root.get("clip_actions")) is None:
        return None
    if not (number := as_number(limit)) > 0:
        raise root.invalid("clip_actions", "a positive number or null")
    return number


def as_number(value: object) -> float:
    """NaN for anything else. PyYAML reads `1e-3` as text."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _check_architecture(model: Section, tensors: ActorTensors) -> None:
    """A config that differs in what can be checked is another run's, and so is its activation."""
    kind = model.stock_class((*_FEEDFORWARD, *_RECURRENT))
    if kind is not None and (kind in _RECURRENT) != bool(tensors.rnn):
        raise model.contradicted("class_name", "a recurrent layer" if tensors.rnn else "no recurrent layer")
    key = f"{tensors.role}_hidden_dims" if tensors.joint else "hidden_dims"
    if (sizes := model.get(key)) is None:
        return
    inputs, *hidden, _ = tensors.widths
    # To rsl_rl, -1 means as wide as the input.
    if not isinstance(sizes, list | tuple) or [inputs if size == -1 else size for size in sizes] != hidden:
        raise model.contradicted(key, f"hidden layers of {hidden}")


def _check_normalization(root: Section, model: Section, tensors: ActorTensors) -> None:
    section, key = model, f"{tensors.role}_obs_normalization" if tensors.joint else "obs_normalization"
    # rsl_rl 3 falls back on the setting of rsl_rl 2 where its own is absent or null, but not where it is `{}`.
    if tensors.joint and model.values.get(key) is None:
        section, key = root, "empirical_normalization"
    if (named := section.get(key)) is not None and bool(named) != bool(tensors.normalizer):
        raise section.contradicted(key, "observation statistics" if tensors.normalizer else "no observation statistics")
