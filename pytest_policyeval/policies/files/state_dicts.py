"""Finding a model's raw or averaged (EMA) weights in whatever a training script saved."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from pytest_policyeval.base.errors import PolicyEvalError, choices

StateDict = Mapping[str, Any]
# One model's weights under "raw", "ema" or both.
Variants = Mapping[str, StateDict]

# What torch.compile, DistributedDataParallel and AveragedModel put before a model's own names.
_COMPILED_PREFIX = re.compile(r"(?<![^.])_orig_mod\.")
_WRAPPER_PREFIX = "module."
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])")
_NOT_THE_POLICY = re.compile(r"optim|schedul|scaler|rng|callbacks|loops|averaging_state|critic|value|target")
_STATISTICS = re.compile(r"norm|rms|mean_std")
_USUAL_KEYS = (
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
_LIGHTNING_SETTINGS = ("callbacks", "hyper_parameters", "datamodule_hyper_parameters")
# Counters that averaging wrappers keep beside the weights.
_COUNTERS = ("n_averaged", "initted", "step")


def select_weights(contents: Any, weights: str, key: str | None) -> dict[str, Any]:
    """Return one model's state dict, without the prefixes of torch's wrappers.

    Args:
        contents: What the file stores.
        weights: `"raw"` or `"ema"`.
        key: The dotted key of the model, or None for the one that looks like the policy.
    """
    if isinstance(contents, torch.nn.Module):
        contents = contents.state_dict()
    if not isinstance(contents, Mapping):
        raise PolicyEvalError(f"it holds a {type(contents).__name__}, not a state dict.")
    models = _find_state_dicts(contents)
    if "current_model_state" in models:
        models = _lightning_averaging(models, weights)
    if not models:
        raise PolicyEvalError(f"it holds no state dict. Its keys: {choices(contents)}.")
    if key is not None and key not in models:
        raise PolicyEvalError(f"it has no state dict under {key!r}. It has: {choices(models)}.")
    variants = {name: _split_variants(name, model) for name, model in models.items()}

    # The model is chosen before its average, so that a critic's average is never taken for the policy's.
    name = key
    if name is None:
        name = _main_model(variants)
    if weights in variants[name]:
        return strip_prefixes(variants[name][weights])
    if weights == "raw":
        where = f" under {name!r}" if name else ""
        raise PolicyEvalError(f"it has no raw weights{where}. Ask for weights=ema.")

    raw = strip_prefixes(variants[name]["raw"])
    if key is not None and _STATISTICS.search(key):
        return raw
    average = _separate_average(name, raw, variants)
    if average is None:
        raise _no_average_error(name, {**contents, **models})
    # An average may leave out the buffers.
    return raw | average


def strip_prefixes(model: StateDict) -> dict[str, Any]:
    """Remove the `module.` and `_orig_mod.` prefixes, and AveragedModel's counter."""
    plain = {_COMPILED_PREFIX.sub("", key): value for key, value in model.items() if key != "n_averaged"}
    while plain and all(key.startswith(_WRAPPER_PREFIX) for key in plain):
        plain = {key.removeprefix(_WRAPPER_PREFIX): value for key, value in plain.items()}
    return plain


def _lightning_averaging(models: Mapping[str, StateDict], weights: str) -> dict[str, StateDict]:
    """Rename the models of Lightning's weight averaging, which stores the average as `state_dict`."""
    if weights == "ema" and models.get("averaging_state", {}).get("n_averaged") == 0:
        raise PolicyEvalError(
            "it was saved before weight averaging began, so its EMA weights are the untrained ones. "
            "Ask for weights=raw, or use a later checkpoint."
        )
    return {"state_dict": models["current_model_state"], "ema_state_dict": models["state_dict"]}


def _separate_average(name: str, raw: StateDict, variants: Mapping[str, Variants]) -> dict[str, Any] | None:
    """Return the average of the model `name` from another entry, if exactly one entry fits."""
    averages = {}
    for other, model in variants.items():
        if "ema" in model:
            average = strip_prefixes(model["ema"])
            if average.keys() <= raw.keys():
                averages[other] = average
    matches = [other for other in averages if _raw_name(other) == name]
    if not matches:
        # An entry such as "ema" names no model, and so belongs to the main one.
        unnamed = [other for other in averages if _raw_name(other) not in variants]
        unnamed = [other for other in unnamed if not _NOT_THE_POLICY.search(other)]
        if unnamed and name == _main_model(variants):
            matches = unnamed
    if len(matches) != 1:
        return None
    return averages[matches[0]]


def _no_average_error(name: str, entries: Mapping[Any, Any]) -> PolicyEvalError:
    problem = "it has no EMA weights"
    if name:
        problem += f" for {name!r}"
    averaged = [str(key) for key in entries if _is_averaged(_first_part(str(key)))]
    if not averaged:
        return PolicyEvalError(f"{problem}. Ask for weights=raw.")
    return PolicyEvalError(
        f"{problem} that can be told from {choices(averaged[:3])}. Read them in load, by file.weights."
    )


def _main_model(variants: Mapping[str, Variants]) -> str:
    """Return the key of the state dict that looks like the policy."""
    names = [name for name in variants if not _is_averaged(name) and "raw" in variants[name]]
    if not names:
        names = list(variants)
    if len(names) == 1:
        return names[0]
    likely = [name for name in names if not (_NOT_THE_POLICY.search(name) or _STATISTICS.search(name))]
    usual = [name for name in likely if _raw_name(name) in (*_USUAL_KEYS, "")]
    candidates = usual or likely
    if len(candidates) != 1:
        raise PolicyEvalError(
            f"it holds several state dicts: {choices(names)}. Choose one in load, with file.state_dict(key=...)."
        )
    return candidates[0]


def _find_state_dicts(contents: Mapping[Any, Any], path: str = "") -> dict[str, StateDict]:
    """Return every state dict in the file, by its dotted key."""
    if _is_state_dict(contents):
        return {path: contents}
    prefix = f"{path}." if path else ""
    found: dict[str, StateDict] = {}
    for key, value in contents.items():
        if isinstance(value, torch.nn.Module):
            value = value.state_dict()
        if not isinstance(key, str) or not isinstance(value, Mapping):
            continue
        is_optimizer = "param_groups" in value
        if not is_optimizer and key not in _LIGHTNING_SETTINGS:
            found |= _find_state_dicts(value, f"{prefix}{key}")
    return found


def _is_state_dict(contents: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str) for key in contents):
        return False
    values = [value for key, value in contents.items() if not key.endswith("_extra_state")]
    return bool(values) and all(torch.is_tensor(value) for value in values)


def _split_variants(name: str, model: StateDict) -> Variants:
    """Split a state dict into raw and averaged weights. It may hold both, as `model.*` and `ema_model.*`."""
    children = {_first_part(key) for key in model if "." in key}
    if "ema_model" in children and children <= {"ema_model", "online_model"}:
        # This is the layout of ema-pytorch.
        parts = {"raw": _child(model, "online_model"), "ema": _child(model, "ema_model")}
        return {kind: part for kind, part in parts.items() if part}

    # Maps each averaged child to the child that it is the average of.
    originals = {}
    for child in sorted(filter(_is_averaged, children)):
        original = _original_of(child, model, children)
        if original:
            originals[child] = original
    if not originals:
        if _is_averaged(name) or "n_averaged" in model:
            return {"ema": model}
        return {"raw": model}

    raw = {key: value for key, value in model.items() if _first_part(key) not in (*originals, *_COUNTERS)}
    averages_no_policy = all(_NOT_THE_POLICY.search(original) for original in originals.values())
    has_several_averages = len(set(originals.values())) < len(originals)
    if averages_no_policy or has_several_averages:
        return {"raw": raw}
    # Both variants get the raw model's names, so that one load function serves both.
    averaged = dict(raw)
    for child, original in originals.items():
        values = strip_prefixes(_child(model, child))
        original_weights = _child(model, original)
        for key, plain_key in zip(original_weights, strip_prefixes(original_weights), strict=True):
            averaged[f"{original}.{key}"] = values[plain_key]
    return {"raw": raw, "ema": averaged}


def _original_of(average: str, model: StateDict, children: set[str]) -> str | None:
    """Return the child module that the child `average` is the average of."""
    keys = strip_prefixes(_child(model, average)).keys()
    raw_children = [child for child in children if not _is_averaged(child)]
    matches = [child for child in raw_children if strip_prefixes(_child(model, child)).keys() == keys]
    namesake = _raw_name(average)
    if namesake in matches:
        return namesake
    if namesake in children or _NOT_THE_POLICY.search(average):
        return None
    if len(matches) > 1:
        matches = [child for child in matches if not _NOT_THE_POLICY.search(child)]
    if len(matches) != 1:
        return None
    return matches[0]


def _child(model: StateDict, name: str) -> dict[str, Any]:
    """Return the state dict of one child module."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in model.items() if key.startswith(prefix)}


def _first_part(key: str) -> str:
    return key.partition(".")[0]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_averaged(name: str) -> bool:
    return _AVERAGED.search(_snake_case(name)) is not None


def _raw_name(name: str) -> str:
    """Drop the word for averaging: `ema_actor` and `actor_ema` both become `actor`."""
    without_word = _AVERAGED.sub("", _snake_case(name))
    return re.sub(r"_+", "_", without_word).strip("_.")
