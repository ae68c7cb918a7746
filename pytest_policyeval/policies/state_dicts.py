"""Finding a model's raw or averaged weights in whatever a training script saved."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..records.errors import PolicyEvalError, choices

# What torch.compile, DistributedDataParallel and AveragedModel put before a model's own names.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_WRAPPED = "module."
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])")
_NOT_THE_POLICY = re.compile(r"optim|schedul|scaler|rng|callbacks|loops|averaging_state|critic|value|target")
_USUAL = (
    "state_dict",
    "model_state_dict",
    "model",
    "policy_state_dict",
    "policy",
    "actor_state_dict",
    "actor",
    "student_state_dict",
)
# Lightning's entries that may hold tensors but never a model.
_SETTINGS = ("callbacks", "hyper_parameters", "datamodule_hyper_parameters")
# Counters that averaging wrappers keep beside the weights.
_BOOKKEEPING = ("n_averaged", "initted", "step")


def select_weights(contents: Any, weights: str, key: str | None) -> dict[str, Any]:
    if isinstance(contents, torch.nn.Module):
        contents = contents.state_dict()
    if not isinstance(contents, Mapping):
        raise PolicyEvalError(f"it holds a {type(contents).__name__}, not a state dict.")
    models = _models(contents)
    if "current_model_state" in models:
        if weights == "ema" and models.get("averaging_state", {}).get("n_averaged") == 0:
            raise PolicyEvalError(
                "it was saved before weight averaging began, so its EMA weights are the untrained ones. "
                "Ask for weights=raw, or use a later checkpoint."
            )
        # Lightning's weight averaging stores the average under the usual name.
        models = {"state_dict": models["current_model_state"], "ema_state_dict": models["state_dict"]}
    kinds = {
        (name, kind): part for name, model in models.items() for kind, part in _raw_and_averaged(name, model).items()
    }
    candidates = {name: part for (name, kind), part in kinds.items() if kind == weights}
    if key is not None:
        if key not in models:
            raise PolicyEvalError(f"it has no state dict under {key!r}. It has: {choices(models)}.")
        candidates = {name: part for name, part in candidates.items() if key in (name, _unaveraged(name))}
    if not candidates:
        if not models:
            raise PolicyEvalError(f"it holds no state dict. Its keys: {choices(contents)}.")
        other = "raw" if weights == "ema" else "ema"
        raise PolicyEvalError(
            f"it has no {'EMA' if weights == 'ema' else 'raw'} weights{f' for {key!r}' if key else ''}, only "
            f"{choices(name or 'one state dict' for name in models)}. Ask for weights={other}."
        )
    if len(candidates) > 1:
        likely = [name for name in candidates if not _NOT_THE_POLICY.search(name)]
        usual = [name for name in likely if _unaveraged(name) in (*_USUAL, "")]
        if len(usual or likely) != 1:
            raise PolicyEvalError(
                f"it holds several state dicts: {choices(candidates)}. Choose one in load, with file.state_dict(key)."
            )
        return _stripped(candidates[(usual or likely)[0]])
    return _stripped(next(iter(candidates.values())))


def _models(contents: Mapping[Any, Any], path: str = "") -> dict[str, Mapping[str, Any]]:
    """Every state dict in the file, by its dotted key."""
    if _is_state_dict(contents):
        return {path: contents}
    found: dict[str, Mapping[str, Any]] = {}
    for key, value in contents.items():
        if isinstance(value, torch.nn.Module):
            value = value.state_dict()
        if isinstance(key, str) and isinstance(value, Mapping) and "param_groups" not in value and key not in _SETTINGS:
            found |= _models(value, f"{path}.{key}" if path else key)
    return found


def _is_state_dict(contents: Mapping[Any, Any]) -> bool:
    values = [value for key, value in contents.items() if not str(key).endswith("_extra_state")]
    return bool(values) and all(isinstance(key, str) for key in contents) and all(map(torch.is_tensor, values))


def _raw_and_averaged(name: str, model: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Sort a state dict into raw and averaged weights. One module may hold both, as `model.*` and `ema_model.*`."""
    tops = {key.partition(".")[0] for key in model if "." in key}
    for top in sorted(top for top in tops if _AVERAGED.search(top.lower())):
        averaged = _stripped(_under(model, top))
        twins = [
            other
            for other in tops
            if not _AVERAGED.search(other.lower()) and _stripped(_under(model, other)).keys() == averaged.keys()
        ]
        if len(twins) == 1:
            # Both kinds get the raw model's names, so that one load function serves both.
            raw = {key: value for key, value in model.items() if not key.startswith(f"{top}.")}
            raw = {key: value for key, value in raw.items() if key not in _BOOKKEEPING}
            own = [key for key in raw if key.startswith(f"{twins[0]}.") and key.partition(".")[2] not in _BOOKKEEPING]
            names = dict(zip(own, _stripped(_under(model, twins[0])), strict=True))
            return {"raw": raw, "ema": {key: averaged[names[key]] if key in names else raw[key] for key in raw}}
    return {"ema" if _AVERAGED.search(name.lower()) or "n_averaged" in model else "raw": model}


def _under(model: Mapping[str, Any], top: str) -> dict[str, Any]:
    return {key[len(top) + 1 :]: value for key, value in model.items() if key.startswith(f"{top}.")}


def _unaveraged(name: str) -> str:
    """`ema_actor` and `actor_ema` -> `actor`."""
    return re.sub(r"_+", "_", _AVERAGED.sub("", name)).strip("_.")


def _stripped(model: Mapping[str, Any]) -> dict[str, Any]:
    plain = {_COMPILED.sub("", key): value for key, value in model.items() if key != "n_averaged"}
    while plain and all(key.startswith(_WRAPPED) for key in plain):
        plain = {key.removeprefix(_WRAPPED): value for key, value in plain.items()}
    return plain
