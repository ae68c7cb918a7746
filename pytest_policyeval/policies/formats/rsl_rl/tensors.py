"""Finding the actor's tensors in each of rsl_rl's layouts.

Every other tensor in the file must be known to serve only training.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_policyeval.base.errors import PolicyEvalError, choices, some_choices
from pytest_policyeval.policies.files.state_dicts import strip_prefixes

Tensors = dict[str, torch.Tensor]

ALTERNATIVES = (
    "Evaluate a TorchScript export of the policy (from rsl_rl 4, runner.export_policy_to_jit), "
    "or give the marker a load function."
)

# Up to rsl_rl 3, one state dict holds the actor and its critic, or the student and its teacher.
_JOINT = "model_state_dict"
_MODELS = (_JOINT, "actor_state_dict", "student_state_dict")
# rsl_rl 2 keeps the normaliser outside the model.
_OUTER_NORMALIZER = "obs_norm_state_dict"
_TRAINING_ENTRY = re.compile(
    r"infos|log_alpha|max_abs_return|(\w+_)?optimizer_state_dict"
    r"|(critic|target_critic|teacher|rnd|return_normalizer|critic_obs_norm|privileged_obs_norm)_state_dict"
)
_TRAINING_TENSOR = re.compile(r"((critic|teacher)(_obs_normalizer)?|memory_[ct])\.")
_STATISTICS = ("_mean", "_std", "_var", "count")
_RNN_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_HEAD_NAMES = {
    "std": "std",
    "log_std": "log_std",
    "distribution.std_param": "std",
    "distribution.log_std_param": "log_std",
    "distribution.range_scale": "scale",
    "distribution.range_offset": "offset",
}


@dataclass(frozen=True)
class ActorTensors:
    """The tensors of the network that acts, sorted by the part that they belong to."""

    #: `actor` or `student`.
    role: str
    #: Whether actor and critic share one state dict, as in rsl_rl 2 and 3.
    joint: bool
    #: Under the names of `torch.nn.Sequential`, with an activation at each odd index.
    mlp: Tensors
    #: Under the names of `torch.nn.LSTM` and `GRU`. Empty if the actor is not recurrent.
    rnn: Tensors
    #: `_mean` and `_std`, or empty.
    normalizer: Tensors
    #: `std`, `log_std`, or `scale` and `offset`, or empty.
    head: Tensors

    @property
    def widths(self) -> list[int]:
        """The MLP's input size, and then each layer's output size."""
        weights = [self.mlp[f"{index}.weight"] for index in range(0, len(self.mlp), 2)]
        return [weights[0].shape[1], *map(len, weights)]


def is_runner_file(contents: Any) -> bool:
    """Tell whether a file's contents are what rsl_rl's runners save."""
    return (
        isinstance(contents, Mapping)
        and {"iter", "infos"} <= contents.keys()
        and any(isinstance(contents.get(entry), Mapping) for entry in _MODELS)
    )


def actor_tensors(contents: Mapping[str, Any]) -> ActorTensors:
    """Pick out the actor's tensors, and refuse a file with others that may affect actions."""
    entry = next(entry for entry in _MODELS if isinstance(contents.get(entry), Mapping))
    # Tensors are removed from this as they are recognised.
    remaining = strip_prefixes(contents[entry])
    used_entries = {entry}
    joint = entry == _JOINT
    if joint:
        role = "student" if "student.0.weight" in remaining else "actor"
        mlp_prefix = role
        rnn_prefix = f"memory_{role[0]}.rnn"
        normalizer_prefix = f"{role}_obs_normalizer"
        remaining = {name: value for name, value in remaining.items() if not _TRAINING_TENSOR.match(name)}
        if isinstance(contents.get(_OUTER_NORMALIZER), Mapping):
            normalizer_prefix = _OUTER_NORMALIZER
            used_entries.add(_OUTER_NORMALIZER)
            for name, value in contents[_OUTER_NORMALIZER].items():
                remaining[f"{normalizer_prefix}.{name}"] = value
    else:
        role = entry.removesuffix("_state_dict")
        mlp_prefix = "mlp"
        rnn_prefix = "rnn.rnn"
        normalizer_prefix = "obs_normalizer"

    mlp = _take_mlp(remaining, mlp_prefix)
    rnn = _take_rnn(remaining, rnn_prefix)
    normalizer = _take_normalizer(remaining, normalizer_prefix)
    head = {short: remaining.pop(name).float() for name, short in _HEAD_NAMES.items() if name in remaining}

    unknown = list(remaining)
    for key, value in contents.items():
        if key not in used_entries and _may_affect_actions(key, value):
            unknown.append(key)
    _refuse_unknown(unknown)
    if not mlp:
        raise PolicyEvalError(
            f"it is laid out as by rsl_rl, but {entry} holds no {mlp_prefix}.0.weight. {ALTERNATIVES}"
        )
    return ActorTensors(role, joint, mlp, rnn, normalizer, head)


def _take_mlp(remaining: dict[str, Any], prefix: str) -> Tensors:
    mlp: Tensors = {}
    # The odd indices are activations, which have no tensors.
    for index in itertools.count(step=2):
        weight = f"{prefix}.{index}.weight"
        if weight not in remaining or remaining[weight].ndim != 2:
            break
        mlp |= _take(remaining, prefix, [f"{index}.weight", f"{index}.bias"])
    return mlp


def _take_rnn(remaining: dict[str, Any], prefix: str) -> Tensors:
    rnn: Tensors = {}
    layer = 0
    while f"{prefix}.weight_ih_l{layer}" in remaining:
        rnn |= _take(remaining, prefix, [f"{part}_l{layer}" for part in _RNN_PARTS])
        layer += 1
    return rnn


def _take_normalizer(remaining: dict[str, Any], prefix: str) -> Tensors:
    if not any(f"{prefix}.{name}" in remaining for name in _STATISTICS):
        return {}
    normalizer = _take(remaining, prefix, ["_mean", "_std"])
    # Only training needs the variance and the count.
    for name in list(remaining):
        if name.removeprefix(f"{prefix}.") in _STATISTICS:
            del remaining[name]
    return normalizer


def _take(remaining: dict[str, Any], prefix: str, names: Sequence[str]) -> Tensors:
    """Remove the named tensors from `remaining`, and return them as float32 without their prefix."""
    missing = [f"{prefix}.{name}" for name in names if f"{prefix}.{name}" not in remaining]
    if missing:
        raise PolicyEvalError(f"it lacks {choices(missing)}, which rsl_rl always saves. {ALTERNATIVES}")
    return {name: remaining.pop(f"{prefix}.{name}").float() for name in names}


def _may_affect_actions(key: object, value: object) -> bool:
    """Tell a fork's own entry, such as an encoder, from a counter, a name or a known training entry."""
    return not (isinstance(value, int | float | str | None) or _TRAINING_ENTRY.fullmatch(str(key)))


def _refuse_unknown(names: Sequence[str]) -> None:
    if not names:
        return
    shown = some_choices(names)
    part = "something other than a plain MLP, LSTM or GRU"
    if any("cnn" in str(name) for name in names):
        part = "a CNN"
    raise PolicyEvalError(
        f"it is an rsl_rl checkpoint with {part} ({shown}), "
        f"and leaving that out could change the actions. {ALTERNATIVES}"
    )
