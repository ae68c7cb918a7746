"""Runs an environment's calls of MuJoCo under an episode's conditions.

An environment writes its forces and steps its physics inside one `step`. The call of MuJoCo is the
only place between the two, so MuJoCo's functions are replaced for that time.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mujoco

from pytest_policyeval.base.errors import PolicyEvalError

from .model import ConditionedModel

_STEPPING = ("mj_step", "mj_step2")
# Each of these takes the model and the data first, and reads something that conditions change.
_READING = (
    *("mj_step1", "mj_forward", "mj_forwardSkip", "mj_inverse", "mj_fwdPosition", "mj_comPos", "mj_camlight"),
    *("mj_collision", "mj_rnePostConstraint", "mj_subtreeVel", "mj_energyPos", "mjv_updateScene"),
)


class ConditionedCalls:
    """The context in which MuJoCo's functions apply the conditions to one `MjData`, and to no other."""

    def __init__(self, core: Any, model: ConditionedModel) -> None:
        self.model = model
        self._has_stepped = False
        # Each holds a module's namespace, with its real functions and then their replacements, by name.
        self._patches: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        wrappers = dict.fromkeys(_READING, self._read) | dict.fromkeys(_STEPPING, self._step)
        wrappers["mj_setConst"] = self._set_constants
        # The environment's own modules may have imported the functions by name.
        modules = [sys.modules.get(cls.__module__, mujoco) for cls in type(core).__mro__]
        for namespace in map(vars, dict.fromkeys([mujoco, *modules])):
            real = {name: namespace[name] for name in wrappers if namespace.get(name) is getattr(mujoco, name)}
            if real:
                self._patches.append((namespace, real, {name: partial(wrappers[name], real[name]) for name in real}))

    def __enter__(self) -> None:
        self._has_stepped = False
        self._time = self.model.data.time
        for namespace, _, replacements in self._patches:
            namespace.update(replacements)

    def __exit__(self, error_type: object, *error: object) -> None:
        for namespace, real, _ in self._patches:
            namespace.update(real)
        if error_type is None and not self._has_stepped and self.model.data.time > self._time:
            raise PolicyEvalError(
                "the environment stepped MuJoCo in a way that the conditions cannot reach, such as through a stored "
                "reference to mj_step. Call it as mujoco.mj_step(model, data), or declare a vary.Real and apply it in "
                "GymTask's configure."
            )

    def _is_ours(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        if len(arguments) > 1:
            return arguments[1] is self.model.data
        return keywords.get("d") is self.model.data

    def _read(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_ours(arguments, keywords):
            return function(*arguments, **keywords)
        with self.model:
            return function(*arguments, **keywords)

    def _step(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        self._has_stepped |= self._is_ours(arguments, keywords)
        self._read(function, *arguments, **keywords)

    def _set_constants(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        function(*arguments, **keywords)
        # It may be given any data, because it overwrites the positions.
        self.model.derive()
