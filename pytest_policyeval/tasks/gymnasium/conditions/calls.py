"""Runs environments' calls of MuJoCo under their episodes' conditions.

An environment writes its forces and steps its physics inside one `step`. The call of MuJoCo is the
only place between the two, so MuJoCo's functions are replaced for that time.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import mujoco

from .model import ConditionedModel

_Function = Callable[..., Any]

_STEPPING = ("mj_step", "mj_step2")
# Each of these takes the model and the data first, and reads something that conditions change.
_READING = (
    *("mj_step1", "mj_forward", "mj_forwardSkip", "mj_inverse", "mj_fwdPosition", "mj_comPos", "mj_camlight"),
    *("mj_collision", "mj_subtreeVel", "mj_energyPos", "mjv_updateScene"),
)
# This reads the applied forces. It takes the masses and the contacts from the data, which has the conditions.
_READING_FORCES = "mj_rnePostConstraint"


class _Patch(NamedTuple):
    """The functions of MuJoCo that one module holds, and their replacements, by name."""

    namespace: dict[str, Any]
    real: dict[str, _Function]
    replacements: dict[str, _Function]


class ConditionedCalls:
    """The context in which MuJoCo's functions apply each episode's conditions to its `MjData`, and to no other."""

    def __init__(self, cores: Iterable[Any], models: Iterable[ConditionedModel]) -> None:
        self._models = list(models)
        # Those that calls are run under, by the id of their data.
        self._by_data = {id(each.data): each for each in self._models}
        self._patches: list[_Patch] = []
        wrappers = dict.fromkeys(_READING, self._reading) | dict.fromkeys(_STEPPING, self._stepping)
        wrappers |= {_READING_FORCES: self._reading_forces, "mj_setConst": self._setting_constants}
        # The environments' own modules may have imported the functions by name.
        modules = [sys.modules.get(cls.__module__, mujoco) for core in cores for cls in type(core).__mro__]
        for namespace in map(vars, dict.fromkeys([mujoco, *modules])):
            real = {name: namespace[name] for name in wrappers if namespace.get(name) is getattr(mujoco, name)}
            if real:
                replacements = {name: wrappers[name](function) for name, function in real.items()}
                self._patches.append(_Patch(namespace, real, replacements))

    def for_step(self, step: int) -> AbstractContextManager[None]:
        """Return the context of one step, which leaves out the episodes that need nothing in it. The first is 0."""
        self._by_data = {id(each.data): each for each in self._models if not each.is_idle(step)}
        if not self._by_data:
            return nullcontext()
        return self

    def __enter__(self) -> None:
        for patch in self._patches:
            patch.namespace.update(patch.replacements)

    def __exit__(self, *error: object) -> None:
        for patch in self._patches:
            patch.namespace.update(patch.real)

    # The replacements name their first parameters as MuJoCo does, since callers may give them as keywords.

    def _reading(self, function: _Function) -> _Function:
        def read(m: Any, d: Any, *arguments: Any, **keywords: Any) -> Any:
            conditioned = self._by_data.get(id(d))
            if conditioned is None:
                return function(m, d, *arguments, **keywords)
            with conditioned:
                return function(m, d, *arguments, **keywords)

        return read

    def _stepping(self, function: _Function) -> _Function:
        def step(m: Any, d: Any, *arguments: Any, **keywords: Any) -> Any:
            conditioned = self._by_data.get(id(d))
            if conditioned is None:
                return function(m, d, *arguments, **keywords)
            conditioned.has_stepped = True
            with conditioned:
                return function(m, d, *arguments, **keywords)

        return step

    def _reading_forces(self, function: _Function) -> _Function:
        def read(m: Any, d: Any) -> Any:
            conditioned = self._by_data.get(id(d))
            if conditioned is None or not conditioned.is_pushed:
                return function(m, d)
            with conditioned:
                return function(m, d)

        return read

    def _setting_constants(self, function: _Function) -> _Function:
        def set_constants(m: Any, d: Any) -> None:
            function(m, d)
            # It may be given any data, because it overwrites the positions.
            for conditioned in self._models:
                if conditioned.model is m:
                    conditioned.derive()

        return set_constants
