"""Finds the `MjData` of an environment, and says when a simulator's state cannot be checked."""

import sys
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np

from pytest_policyeval.base.project_code import is_project_class
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.tasks.objects.graph import CALLABLES, SCALARS, children

# The deepest that is known is 4: gym-aloha's _env._physics._data._ptr.
_MOST_LEVELS = 6
# These bound the search, which runs at each reset, through data sets and large scene graphs.
_MOST_OBJECTS = 5_000
_MOST_CHILDREN = 256
_LEAVES = (*SCALARS, *CALLABLES, np.ndarray)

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


def _levels_below(root: Any) -> Iterator[list[Any]]:
    """Yield the objects that `root` holds, then those that they hold, and so on."""
    seen = {id(root)}
    level = [root]
    for _ in range(_MOST_LEVELS):
        below = []
        for holder in level:
            for value in islice(children(holder), _MOST_CHILDREN):
                if id(value) not in seen and not issubclass(type(value), _LEAVES):
                    seen.add(id(value))
                    below.append(value)
            if len(seen) > _MOST_OBJECTS:
                yield below
                return
        yield below
        level = below


def has_simulator(core: Any) -> bool:
    """Return whether an environment may have a simulator, in which things can go wrong unseen.

    It has none if it is the user's own, and neither imports a physics engine nor holds an object of one.
    """
    cls = type(core)
    if cls.__module__.startswith(_WITHOUT_A_SIMULATOR):
        return False
    if cls.__module__ != "__main__" and cls.__module__ in sys.modules and not is_project_class(cls):
        return True
    used = [value for level in _levels_below(core) for value in level]
    for base in filter(is_project_class, cls.__mro__):
        used += vars(sys.modules[base.__module__]).values()
    return any(_package_of(value) in _PHYSICS_ENGINES for value in used)


def _package_of(value: object) -> str:
    module = type(value).__module__
    if issubclass(type(value), ModuleType):
        module = vars(value).get("__name__", "")
    return str(module).partition(".")[0]
