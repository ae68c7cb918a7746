"""Converts Gymnasium's action spaces to ours."""

from typing import Any

import numpy as np
from gymnasium import spaces

from pytest_policyeval.arrays.action_spaces import ActionSpace, Continuous, Discrete, Named
from pytest_policyeval.base.errors import PolicyEvalError


def action_space(space: Any) -> ActionSpace:
    """Return our equivalent of a Gymnasium space."""
    if isinstance(space, spaces.Box):
        if space.low.dtype.kind == "f":
            return Continuous(space.low, space.high)
        return Discrete(space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return Discrete(np.asarray(space.start), np.asarray(space.start + space.n - 1))
    if isinstance(space, spaces.MultiDiscrete):
        return Discrete(space.start, space.start + space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return Discrete(np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
    if isinstance(space, spaces.Dict):
        return Named({key: action_space(part) for key, part in space.spaces.items()})
    raise PolicyEvalError(
        f"the action space {space} is not supported. Wrap the environment so that it takes a Box, Discrete, "
        "MultiDiscrete, MultiBinary or a Dict of these."
    )
