"""Finding a model's raw or averaged weights in whatever a training script saved."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from pytest_policyeval.base.errors import PolicyEvalError, choices

# What torch.compile, DistributedDataParallel and AveragedModel put before a model's own names.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_WRAPPED = "module."
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])")
_NOT_THE_POLICY = re.compile(r"optim|schedul|scaler|rng|callbacks|loops|averaging_state|critic|value|target")
_STATISTICS = re.compile(r"norm|rms|mean_std")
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
    if not models:
        raise PolicyEvalError(f"it holds no state dict. Its keys: {choices(contents)}.")
    if key is not None and key not in models:
        raise PolicyEvalError(f"it has no state dict under {key!r}. It has: {choices(models)}.")
    kinds = {name: _raw_and_averaged(name, model) for name, model in models.items()}
    # The model is chosen first, and then its own average, so that a critic's average never stands in for the policy's.
    name = _main_model(kinds) if key is None else key
    if weights in kinds[name]:
        return _stripped(kinds[name][weights])
    if weights == "raw":
        raise PolicyEvalError(f"it has no raw weights{f' under {name!r}' if name else ''}. Ask for weights=ema.")
    raw = _stripped(kinds[name]["raw"])
    if key is not None and _STATISTICS.search(key):
        return raw
    averages = {
        other: average
        for other, parts in kinds.items()
        if "ema" in parts and (average := _stripped(parts["ema"])).keys() <= raw.keys()
    }
    own = [other for other in averages if _unaveraged(other) == name] or [
        other
        for other in averages
        if _unaveraged(other) not in models and not _NOT_THE_POLICY.search(other) and name == _main_model(kinds)
    ]
    if len(own) == 1:
        # An average may leave out the buffers.
        return raw | averages[own[0]]
    seen = [str(each) for each in {**contents, **models} if _is_averaged(str(each).partition(".")[0])]
    raise PolicyEvalError(
        f"it has no EMA weights{f' for {name!r}' if name else ''}"
        + (
            f" that can be told from {choices(seen[:3])}. Read them in load, by file.weights."
            if seen
            else ". Ask for weights=raw."
        )
    )


def _main_model(kinds: Mapping[str, Mapping[str, Any]]) -> str:
    names = [name for name in kinds if not _is_averaged(name) and "raw" in kinds[name]] or list(kinds)
    likely = [name for name in names if not (_NOT_THE_POLICY.search(name) or _STATISTICS.search(name))]
    usual = [name for name in likely if _unaveraged(name) in (*_USUAL, "")]
    if len(names) > 1 and len(usual or likely) != 1:
        raise PolicyEvalError(
            f"it holds several state dicts: {choices(names)}. Choose one in load, with file.state_dict(key=...)."
        )
    return (usual or likely or names)[0]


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
    if "ema_model" in tops and tops <= {"ema_model", "online_model"}:
        # The layout of ema-pytorch.
        parts = {"raw": _under(model, "online_model"), "ema": _under(model, "ema_model")}
        return {kind: part for kind, part in parts.items() if part}
    twins = {top: twin for top in sorted(filter(_is_averaged, tops)) if (twin := _twin(model, top, tops))}
    if not twins:
        return {"ema" if _is_averaged(name) or "n_averaged" in model else "raw": model}
    raw = {key: value for key, value in model.items() if key.partition(".")[0] not in (*twins, *_BOOKKEEPING)}
    policies = {top: twin for top, twin in twins.items() if not _NOT_THE_POLICY.search(twin)}
    if not policies or len(set(twins.values())) < len(twins):
        return {"raw": raw}
    # Both kinds get the raw model's names, so that one load function serves both.
    averaged = dict(raw)
    for top, twin in twins.items():
        values = _stripped(_under(model, top))
        names = zip(_under(model, twin), _stripped(_under(model, twin)), strict=True)
        averaged |= {f"{twin}.{full}": values[plain] for full, plain in names}
    return {"raw": raw, "ema": averaged}


def _twin(model: Mapping[str, Any], top: str, tops: set[str]) -> str | None:
    """The part of the module that `top` is the average of."""
    keys = _stripped(_under(model, top)).keys()
    alike = [other for other in tops if not _is_averaged(other) and _stripped(_under(model, other)).keys() == keys]
    if _unaveraged(top) in tops:
        return _unaveraged(top) if _unaveraged(top) in alike else None
    alike = alike if len(alike) == 1 else [other for other in alike if not _NOT_THE_POLICY.search(other)]
    return alike[0] if len(alike) == 1 and not _NOT_THE_POLICY.search(top) else None


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_averaged(name: str) -> bool:
    return _AVERAGED.search(_snake_case(name)) is not None


def _under(model: Mapping[str, Any], top: str) -> dict[str, Any]:
    return {key[len(top) + 1 :]: value for key, value in model.items() if key.startswith(f"{top}.")}


def _unaveraged(name: str) -> str:
    """`ema_actor` and `actor_ema` -> `actor`."""
    return re.sub(r"_+", "_", _AVERAGED.sub("", _snake_case(name))).strip("_.")


def _stripped(model: Mapping[str, Any]) -> dict[str, Any]:
    plain = {_COMPILED.sub("", key): value for key, value in model.items() if key != "n_averaged"}
    while plain and all(key.startswith(_WRAPPED) for key in plain):
        plain = {key.removeprefix(_WRAPPED): value for key, value in plain.items()}
    return plain
