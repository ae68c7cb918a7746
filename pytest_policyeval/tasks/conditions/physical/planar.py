"""Finds the pushed bodies that can move along only one horizontal line, as those of a planar robot can."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.built_in import Push

# In any one pose, an arm may be stretched, and then its hand moves along one line too.
_POSES = 8
_NEGLIGIBLE = 1e-9


def planar_axes(conditions: Mapping[str, Condition], model: Any) -> dict[str, tuple[float, float]]:
    """Return the `(x, y)` direction of each pushed body that has only one. Its joints would absorb any other push."""
    bodies = [each.body for each in conditions.values() if isinstance(each, Push) and each.direction is None]
    return {body: axis for body in bodies if (axis := _only_axis(model, model.body(body).id))}


def _only_axis(model: Any, body: int) -> tuple[float, float] | None:
    data = mujoco.MjData(model)
    rng = np.random.default_rng(0)
    jacobian = np.zeros((3, model.nv))
    motions = []
    for _ in range(_POSES):
        mujoco.mj_integratePos(model, data.qpos, rng.normal(size=model.nv), 1.0)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_jacBodyCom(model, data, jacobian, None, body)
        motions.append(jacobian[:2].copy())
    directions, sizes, _ = np.linalg.svd(np.hstack(motions), full_matrices=False)
    if not sizes[1] < _NEGLIGIBLE * sizes[0]:
        return None
    # Rounding makes the axis the same on every machine. Adding 0.0 turns -0.0 into 0.0.
    x, y = np.round(directions[:, 0], 9).tolist()
    return x + 0.0, y + 0.0
