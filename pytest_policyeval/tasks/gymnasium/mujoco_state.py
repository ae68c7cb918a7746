"""Finds the `MjData` of an environment, and says when a simulator's state cannot be checked."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pytest_policyeval.base.project_code import is_project_file
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.objects.graph import CALLABLES, SCALARS, named_globals, slot_values

# The deepest that is known is 4: gym-aloha's _env._physics._data._ptr.
_MOST_LEVELS = 6
# These bound the search, which runs at each reset, through data sets and large scene graphs.
_MOST_OBJECTS = 5_000
_MOST_CHILDREN = 256
_LEAVES = (*SCALARS, *CALLABLES, np.ndarray)
# These are noted, and not looked into.
_CODE = (type, ModuleType)

_PHYSICS_ENGINES = frozenset(
    ("Box2D", "brax", "dm_control", "genesis", "mujoco", "mujoco_py", "pybullet", "pydrake", "pymunk", "sapien")
)
# These environments are a few equations, and observe their whole state.
_WITHOUT_A_SIMULATOR = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.")

NO_STATE = Notice(
    "state not checked",
    "No MuJoCo state that the environment steps was found in it. So a simulation that diverges is caught only if an "
    "observation or a reward is not finite, episodes are told apart only by their observations and rewards, and "
    "recordings have no 3D scene.",
)


def mujoco_data(core: Any) -> Any:
    """Return the unwrapped environment's `MjData`, however it is nested, or None."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        return None
    for value in (getattr(core, "data", None), *vars(core).values()):
        if isinstance(value, mujoco.MjData):
            return value
    for level in _levels_below(core):
        found = [value for value in level if type(value) is mujoco.MjData]
        if found:
            # A controller may hold a model of the robot alone, for its kinematics.
            return max(found, key=lambda data: data.model.ngeom)
    return None


def other_mujoco_data(core: Any, main: Any) -> list[Any]:
    """Return every `MjData` that the environment holds besides `main`. Any of them may be what it steps."""
    held = chain.from_iterable(_levels_below(core))
    return [value for value in held if type(value) is type(main) and value is not main]


def _levels_below(root: Any) -> Iterator[list[Any]]:
    """Yield the objects that `root` holds, then those that they hold, and so on."""
    seen = {id(root)}
    level = [root]
    for _ in range(_MOST_LEVELS):
        below = []
        for holder in level:
            for value in islice(_held_by(holder), _MOST_CHILDREN):
                if id(value) not in seen and not issubclass(type(value), _LEAVES):
                    seen.add(id(value))
                    below.append(value)
            if len(seen) > _MOST_OBJECTS:
                yield below
                return
        yield below
        level = below


def _held_by(holder: Any) -> Iterator[Any]:
    """Yield an object's attributes and items. Simulators' objects often compute attributes, so none is asked for."""
    kind = type(holder)
    if issubclass(kind, _CODE):
        return
    if issubclass(kind, dict):
        yield from dict.values(holder)
    elif kind in (list, tuple):
        yield from holder
    with suppress(AttributeError):
        yield from object.__getattribute__(holder, "__dict__").values()
    yield from slot_values(holder).values()


def has_simulator(core: Any) -> bool:
    """Return whether an environment may have a simulator, in which things can go wrong unseen.

    It has none if it is the user's own, its methods name no physics engine, and it holds no object of one.
    """
    cls = type(core)
    if cls.__module__.startswith(_WITHOUT_A_SIMULATOR):
        return False
    module_file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if module_file is not None and not is_project_file(module_file):
        return True
    used = list(chain.from_iterable(_levels_below(core)))
    for base in cls.__mro__:
        for method in vars(base).values():
            if isinstance(method, FunctionType):
                used += named_globals(method)
    return any(_package_of(value) in _PHYSICS_ENGINES for value in used)


def _package_of(value: object) -> str:
    module = type(value).__module__
    if issubclass(type(value), ModuleType):
        module = vars(value).get("__name__", "")
    return str(module).partition(".")[0]
