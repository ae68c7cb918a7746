"""Reads what a GymTask is from its built environment, for stamps, the cache and reports."""

import dataclasses
import enum
import inspect
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pytest_policyeval.base.project_code import is_project_class
from pytest_policyeval.tasks.fingerprint.code import CodeReader
from pytest_policyeval.tasks.protocol import TaskDefinition

from .adapters.base import EnvAdapter
from .task import GymOptions

_PASSIVE_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor", "RecordEpisodeStatistics")
_BASE_MODULES = ("builtins", "typing", "abc", "gymnasium.core", "gymnasium.utils", "gymnasium.envs.mujoco.mujoco_env")
_NOT_SETTINGS = (
    "spec",
    "_cached_spec",
    "render_",
    "_ezpickle",
    "_np_random",
    "_saved_kwargs",
    "width",
    "height",
    "camera_",
)
# These lead from a wrapper or a part to the environment, or say only how it is shown.
_LINKS = ("env", "_env", "metadata", "_metadata", "render_mode")
_DEEPEST_SETTING = 6


def source_of(options: GymOptions, core: Any) -> str:
    """Return the environment's name and keywords, as reports show them."""
    if isinstance(options.env, str):
        name = options.env
    else:
        name = f"{type(core).__module__}.{type(core).__qualname__}"
    if not options.env_kwargs:
        return name
    keywords = [f"{key}={CodeReader().describe(value)}" for key, value in options.env_kwargs.items()]
    return f"{name}({', '.join(keywords)})"


def definition_of(options: GymOptions, env: EnvAdapter, max_steps: int | None, model: Any) -> TaskDefinition:
    """Read the definition from the built environment, so that it does not matter how that was made."""
    core = env.core
    active_wrappers = [wrapper for wrapper in env.wrappers() if type(wrapper).__name__ not in _PASSIVE_WRAPPERS]

    own = [core]
    if env.task_object() is not core:
        own.append(env.task_object())

    code: list[Any] = []
    for layer in (*active_wrappers, *own):
        code += [cls for cls in type(layer).__mro__ if not cls.__module__.startswith(_BASE_MODULES)]
    code += filter(None, (options.reset, options.endings, options.margins, options.disturb, options.configure))

    # A wrapper of another library than Gymnasium.
    if not env.wrappers() and env.engine != "gymnasium" and env.env is not core:
        code.append(type(env.env))

    parameters = {}
    configuration = {"its registered keywords": _settings_in(getattr(getattr(core, "spec", None), "kwargs", {}))}
    for layer in (*own, *active_wrappers):
        for name, value in vars(layer).items():
            if name.startswith(_NOT_SETTINGS):
                continue
            if _is_setting(value):
                parameters[name] = value
            elif name not in _LINKS and (settings := _settings_in(value)):
                configuration[name] = settings
    parameters["max_steps"] = max_steps
    parameters["observations"] = str(env.observation_space())
    parameters["actions"] = str(env.action_space())
    return TaskDefinition(code, parameters, model, configuration)


def _settings_in(value: object, depth: int = _DEEPEST_SETTING) -> dict[str, object]:
    """Return a copy of the settings in a dict, a list, or an object of the project's."""
    members: Iterable[tuple[object, object]] = ()
    if isinstance(value, Mapping):
        members = value.items()
    elif isinstance(value, list | tuple):
        members = enumerate(value)
    elif is_project_class(type(value)) or type(value).__name__.endswith("Namespace"):
        members = getattr(value, "__dict__", {}).items()
    found: dict[str, object] = {}
    for key, member in members:
        if not isinstance(key, str | int | enum.Enum) or key in _LINKS:
            continue
        if isinstance(member, np.ndarray):
            found[str(key)] = member.copy()
        elif _is_setting(member) or isinstance(member, enum.Enum):
            found[str(key)] = member
        elif depth > 1 and (inner := _settings_in(member, depth - 1)):
            found[str(key)] = inner
    return found


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    plain = isinstance(value, numbers.Number | str | np.ndarray)
    return plain or inspect.isfunction(value) or dataclasses.is_dataclass(value)
