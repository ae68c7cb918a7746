"""Finding the acting network's tensors in each of rsl_rl's layouts. Every other tensor must be a known bystander."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_policyeval.base.errors import PolicyEvalError, choices, some_choices
from pytest_policyeval.policies.files.state_dicts import strip_prefixes

Tensors = dict[str, torch.Tensor]

OTHER_WAYS = (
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
    #: `actor` or `student`.
    role: str
    #: Whether it is the layout of rsl_rl 2 and 3.
    joint: bool
    #: Under the names of `torch.nn.Sequential`, with an activation at each odd index.
    mlp: Tensors
    #: Under the names of `torch.nn.LSTM` and `GRU`. Empty where there is no memory.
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
    return (
        isinstance(contents, Mapping)
        and {"iter", "infos"} <= contents.keys()
        and any(isinstance(contents.get(entry), Mapping) for entry in _MODELS)
    )


def actor_tensors(contents: Mapping[str, Any]) -> ActorTensors:
    entry = next(entry for entry in _MODELS if isinstance(contents.get(entry), Mapping))
    left = strip_prefixes(contents[entry])
    joint = entry == _JOINT
    if joint:
        role = "student" if "student.0.weight" in left else "actor"
        mlp_at, rnn_at, normalizer_at = role, f"memory_{role[0]}.rnn", f"{role}_obs_normalizer"
        left = {name: value for name, value in left.items() if not _TRAINING_TENSOR.match(name)}
    else:
        role = entry.removesuffix("_state_dict")
        mlp_at, rnn_at, normalizer_at = "mlp", "rnn.rnn", "obs_normalizer"
    used = {entry}
    if joint and isinstance(outer := contents.get(_OUTER_NORMALIZER), Mapping):
        used.add(normalizer_at := _OUTER_NORMALIZER)
        left |= {f"{normalizer_at}.{name}": value for name, value in outer.items()}

    mlp: Tensors = {}
    while f"{mlp_at}.{len(mlp)}.weight" in left and left[f"{mlp_at}.{len(mlp)}.weight"].ndim == 2:
        mlp |= _take(left, mlp_at, [f"{len(mlp)}.weight", f"{len(mlp)}.bias"])
    rnn: Tensors = {}
    while f"{rnn_at}.weight_ih_l{(layer := len(rnn) // len(_RNN_PARTS))}" in left:
        rnn |= _take(left, rnn_at, [f"{part}_l{layer}" for part in _RNN_PARTS])
    normalizer: Tensors = {}
    if any(f"{normalizer_at}.{name}" in left for name in _STATISTICS):
        normalizer = _take(left, normalizer_at, ["_mean", "_std"])
        left = {
            name: value for name, value in left.items() if name.removeprefix(f"{normalizer_at}.") not in _STATISTICS
        }
    head = {short: left.pop(name).float() for name, short in _HEAD_NAMES.items() if name in left}

    _refuse_unknown([*left, *(key for key, value in contents.items() if key not in used and _may_act(key, value))])
    if not mlp:
        raise PolicyEvalError(f"it is laid out as by rsl_rl, but {entry} holds no {mlp_at}.0.weight. {OTHER_WAYS}")
    return ActorTensors(role, joint, mlp, rnn, normalizer, head)


def _take(left: dict[str, Any], prefix: str, names: Sequence[str]) -> Tensors:
    if missing := [f"{prefix}.{name}" for name in names if f"{prefix}.{name}" not in left]:
        raise PolicyEvalError(f"it lacks {choices(missing)}, which rsl_rl always saves. {OTHER_WAYS}")
    return {name: left.pop(f"{prefix}.{name}").float() for name in names}


def _may_act(key: object, value: object) -> bool:
    """Forks keep encoders and estimators in entries of their own. Counters and names are harmless."""
    return not (isinstance(value, int | float | str | None) or _TRAINING_ENTRY.fullmatch(str(key)))


def _refuse_unknown(names: Sequence[str]) -> None:
    if not names:
        return
    shown = some_choices(names)
    part = "a CNN" if any("cnn" in str(name) for name in names) else "something other than a plain MLP, LSTM or GRU"
    raise PolicyEvalError(
        f"it is an rsl_rl checkpoint with {part} ({shown}), and leaving that out could change the actions. {OTHER_WAYS}"
    )
