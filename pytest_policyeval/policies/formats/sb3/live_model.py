"""Running a Stable-Baselines3 model in memory, with its training environment's preprocessing."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.schema.setup import Notice, PolicySetup
from pytest_policyeval.tasks.protocol import Simulation

from .policy import Preprocessing, Sb3Policy
from .training_wrappers import PASSIVE_WRAPPERS, TASK_NORMALISES, action_scale_warning, task_normalises, wrapper_names


@dataclass
class _VecWrappers:
    """What the wrappers of the model's vector environment do."""

    has_normaliser: bool = False
    normalise: Callable[[Tree], Tree] | None = None
    frames: int = 1
    normalises_frames: bool = False
    # The names of wrappers whose effect cannot be reproduced.
    unknown: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


def is_live_model(model: object) -> bool:
    """Tell whether an object is a Stable-Baselines3 algorithm, without importing the library."""
    base = sys.modules.get("stable_baselines3.common.base_class")
    return base is not None and isinstance(model, base.BaseAlgorithm)


def open_live_model(model: Any, simulation: Simulation) -> tuple[Sb3Policy, PolicySetup]:
    """Return a policy that uses the model's observation statistics as they are now."""
    missing = _missing_gym_wrappers(model.get_env(), simulation)
    wrappers = _read_vec_wrappers(model.get_env(), simulation)
    missing += wrappers.unknown
    if not wrappers.has_normaliser:
        _refuse_lost_statistics(model, simulation)
    notices = list(wrappers.notices)
    if getattr(model, "_tensor_path", False) and (text := action_scale_warning(model.policy)):
        notices.append(Notice("other action bounds", text))
    hint = ""
    if missing:
        hint = (
            f"The model was trained with the wrapper {choices(missing)}, which the task lacks. If that changes "
            "observations, actions or steps, give the task a wrapper that does the same."
        )
        notices.append(Notice("missing wrapper", hint))
    policy = Sb3Policy(
        _with_separate_noise(model.policy),
        Preprocessing(wrappers.normalise, wrappers.frames, wrappers.normalises_frames),
        getattr(model, "exploration_rate", None),
        hint,
    )
    return policy, PolicySetup("Stable-Baselines3", str(model.device), notices=tuple(notices))


def _read_vec_wrappers(env: Any, simulation: Simulation) -> _VecWrappers:
    from stable_baselines3.common.vec_env import VecFrameStack

    found = _VecWrappers()
    for layer in _layers(env):
        if isinstance(layer, VecFrameStack) and found.frames == 1:
            found.frames = layer.stacked_obs.n_stack
        elif hasattr(type(layer), "normalize_obs") and not found.has_normaliser:
            found.has_normaliser = True
            # A frame stack that was met earlier is further out, and so stacks normalised frames.
            found.normalises_frames = found.frames > 1
            if not getattr(layer, "is_tensor_env", False):
                found.normalise = layer.normalize_obs
            elif task_normalises(simulation):
                found.notices.append(Notice("task normalises", TASK_NORMALISES))
            else:
                found.normalise = partial(_normalise_on_device, layer)
        elif "venv" in vars(layer) and type(layer).__name__ not in PASSIVE_WRAPPERS:
            found.unknown.append(type(layer).__name__)
    return found


def _layers(env: Any) -> list[Any]:
    """Return a vector environment and those inside it, the outermost first."""
    if env is None:
        return []
    return [env, *_layers(vars(env).get("venv"))]


def _missing_gym_wrappers(env: Any, simulation: Simulation) -> list[str]:
    """Name the wrappers of training that can change what the model sees or does, and that the task lacks."""
    import gymnasium

    present = {*wrapper_names(simulation), *PASSIVE_WRAPPERS}
    missing = []
    # The environments of a SubprocVecEnv are in other processes, and cannot be seen.
    inner = next((layer.envs[0] for layer in _layers(env) if "envs" in vars(layer)), None)
    while isinstance(inner, gymnasium.Wrapper):
        only_rewards = isinstance(inner, gymnasium.RewardWrapper | gymnasium.wrappers.NormalizeReward)
        if not only_rewards and type(inner).__name__ not in present:
            missing.append(type(inner).__name__)
        inner = inner.env
    return missing


def _refuse_lost_statistics(model: Any, simulation: Simulation) -> None:
    """Refuse a model that was loaded without the normaliser that it was, or may have been, trained with."""
    if model._last_original_obs is not None and not hasattr(model, "buffer_size"):
        raise PolicyEvalError(
            "the model was trained with VecNormalize, but was loaded without it. "
            "Give the path of its zip instead, or load it with env=VecNormalize.load(...)."
        )
    # Only safety-stable-baselines has this attribute. Its on-policy models on the host are covered above.
    may_hide_statistics = hasattr(model, "_tensor_path") and (model._tensor_path or hasattr(model, "buffer_size"))
    was_loaded = model.num_timesteps > 0 and (model.get_env() is None or model._last_obs is None)
    if may_hide_statistics and was_loaded and not task_normalises(simulation):
        raise PolicyEvalError(
            "the model was loaded from a zip, which does not say whether it was trained with normalize_obs=True. "
            "Give the path of the zip instead, with normalize=PATH for its statistics or with normalize=none."
        )


def _normalise_on_device(layer: Any, observation: Array) -> Array:
    tensor = torch.tensor(observation, device=layer.device).float()
    normalised: Array = layer.normalize_obs(tensor).numpy(force=True)
    return normalised


def _with_separate_noise(network: Any) -> Any:
    """Return a network whose gSDE noise can be redrawn without replacing the noise that training uses."""
    actor = getattr(network, "actor", network)
    if not getattr(actor, "use_sde", False):
        return network
    clone = copy.copy(actor)
    clone.action_dist = copy.copy(actor.action_dist)
    return clone
