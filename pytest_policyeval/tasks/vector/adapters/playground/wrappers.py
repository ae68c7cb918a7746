"""Takes Brax's training wrappers off an environment. Their auto-reset hides an episode's last state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.env_common.classes import derives_from

_TRAINING = {
    "brax": ("AutoResetWrapper", "EpisodeWrapper", "EvalWrapper", "VmapWrapper"),
    "mujoco_playground": ("BraxAutoResetWrapper",),
}
_RANDOMISING = {
    "brax": ("DomainRandomizationVmapWrapper",),
    "mujoco_playground": ("BraxDomainRandomizationVmapWrapper",),
}


class SingleEnv(NamedTuple):
    """An environment of one row that never resets itself, with the settings of its episodes."""

    env: Any
    # In steps of `env`, of which each action takes `action_repeat`. None if nothing says.
    episode_length: int | None
    action_repeat: int


def single_env(env: Any) -> SingleEnv:
    """Return what the training wrappers hold. Their settings come before those of the environment's config."""
    if derives_from(env, "mujoco_playground", "RSLRLBraxWrapper"):
        raise PolicyEvalError(
            "RSLRLBraxWrapper starts every batch from the same keys, and hides an episode's last state. Return the "
            "environment that you gave it. It clipped actions to 1, so write clip_actions: 1 in the checkpoint's "
            "agent.yaml."
        )
    config = getattr(env.unwrapped, "_config", None)
    episode_length = getattr(config, "episode_length", None)
    action_repeat = getattr(config, "action_repeat", 1)
    # A subclass may do more than the wrapper that it extends, so only the libraries' own are dropped.
    while type(env).__name__ in _TRAINING.get(type(env).__module__.partition(".")[0], ()):
        if type(env).__name__ == "EpisodeWrapper":
            episode_length, action_repeat = env.episode_length, env.action_repeat
        env = env.env
    _refuse_inner_wrappers(env)
    return SingleEnv(env, episode_length, action_repeat)


def _refuse_inner_wrappers(env: Any) -> None:
    layer = env
    while layer is not None:
        if _is_among(layer, _RANDOMISING):
            raise PolicyEvalError(
                f"{type(layer).__name__} gives each row a model that does not come from its episode's seed. "
                "Leave out randomization_fn, and make a task for each setting that you want to test."
            )
        if _is_among(layer, _TRAINING):
            raise PolicyEvalError(
                f"Brax's training wrappers cannot be taken off from under {type(env).__name__}, and they hide an "
                "episode's last state. Put your own wrappers directly around the environment, and leave Brax's out."
            )
        layer = vars(layer).get("env")


def _is_among(layer: Any, classes: Mapping[str, tuple[str, ...]]) -> bool:
    return any(derives_from(layer, package, *names) for package, names in classes.items())
