"""Puts an episode's conditions into an environment's model for one call of MuJoCo, and takes them out again."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.setup import TaskSetup
from pytest_policyeval.tasks.conditions.batch import BatchConditions
from pytest_policyeval.tasks.conditions.physical.model_changes import (
    LIGHT_COLOURS,
    NO_OFFSET,
    Change,
    headlight_factors,
    model_changes,
    model_field,
)
from pytest_policyeval.tasks.conditions.physical.pushes import scheduled_pushes

# What `mj_setConst` derives from the masses.
_FROM_MASSES = (
    *("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0", "tendon_invweight0", "actuator_acc0"),
    *("flexedge_invweight0", "flexvert_weight0", "flexelem_weight0", "cam_poscom0", "light_poscom0"),
)
# Kept here, because the module's own attribute is replaced while an environment steps.
_SET_CONSTANTS = mujoco.mj_setConst


class _Swap:
    """One array, which holds either the environment's own values or those under the conditions.

    It works on bytes, which is several times faster than numpy for arrays this small.
    """

    def __init__(self, values: Array, change: Callable[[Array], Any]) -> None:
        self._values = values
        self._memory = values.data.cast("B")
        self._change = change
        self._own = b""
        self._changed = b""

    def put_in(self) -> None:
        own = self._memory.tobytes()
        if own != self._own:
            self._own = own
            self._changed = np.asarray(self._change(self._values), self._values.dtype).tobytes()
        self._memory[:] = self._changed

    def take_out(self) -> None:
        self._memory[:] = self._own


class ConditionedModel:
    """The context in which an environment's model and forces have one episode's conditions.

    Outside it, they hold the environment's own values. So whatever the environment writes gets each
    condition exactly once, and nothing is left for the next episode.
    """

    def __init__(self, data: Any, conditions: BatchConditions, setup: TaskSetup) -> None:
        self.data = data
        self._model = data.model
        self._conditions = conditions
        self._dt = setup.dt or math.nan
        self._pushes = [(push, push.steps) for push in scheduled_pushes(conditions, setup)]
        self._force_swaps: list[_Swap] = []
        self._depth = 0
        self.derive()

    @property
    def changes_model(self) -> bool:
        """Whether there is a condition besides pushes."""
        return bool(self._model_swaps)

    @property
    def is_idle(self) -> bool:
        """Whether nothing is changed in this step."""
        return not (self._model_swaps or self._force_swaps)

    def derive(self) -> None:
        """Work out the changes to the model, and to the constants that follow from them."""
        model = self._model
        changes = model_changes(model, self._conditions, model.body_mass)
        headlight = headlight_factors(self._conditions)
        if headlight is not None:
            changes |= {f"vis.headlight.{colour}": Change(headlight, NO_OFFSET) for colour in LIGHT_COLOURS}
        self._model_swaps = [_Swap(model_field(model, name), change.of) for name, change in changes.items()]
        self._mean_inertia = None
        if "body_mass" not in changes:
            return
        # mj_setConst changes more than these fields, such as the extent that the cameras' clipping planes go by.
        scratch = copy.copy(model)
        for name, change in changes.items():
            model_field(scratch, name)[...] = change.of(model_field(model, name))
        _SET_CONSTANTS(scratch, mujoco.MjData(scratch))
        for name in _FROM_MASSES:
            values = model_field(scratch, name).copy()
            if values.size:
                self._model_swaps.append(_Swap(model_field(model, name), partial(_replace, values)))
        self._mean_inertia = scratch.stat.meaninertia

    def set_step(self, step: int) -> None:
        """Set the pushes for a step. The first is 0."""
        self._force_swaps = []
        for push, steps in self._pushes:
            if step in steps:
                force = self.data.xfrc_applied[self._model.body(push.body).id, :3]
                self._force_swaps.append(_Swap(force, partial(np.add, push.forces_during(step)[0])))

    def check_step_seconds(self, seconds: float) -> None:
        """Raise if a pushed step took another time than the task says, which would make the impulse wrong."""
        if self._force_swaps and not math.isclose(seconds, self._dt, rel_tol=1e-3):
            raise PolicyEvalError(
                f"a step of the environment simulated {seconds:.6g} s, but pushes are timed by steps of "
                f"{self._dt:.6g} s. A wrapper may repeat actions. Give GymTask dt={seconds:.6g}."
            )

    def __enter__(self) -> None:
        # A physics callback may call MuJoCo again.
        self._depth += 1
        if self._depth == 1:
            for swap in (*self._model_swaps, *self._force_swaps):
                swap.put_in()
            self._swap_mean_inertia()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            for swap in reversed((*self._model_swaps, *self._force_swaps)):
                swap.take_out()
            self._swap_mean_inertia()

    def _swap_mean_inertia(self) -> None:
        """Exchange the scale of the solver's tolerance, which is a number and no array."""
        if self._mean_inertia is not None:
            statistics = self._model.stat
            statistics.meaninertia, self._mean_inertia = self._mean_inertia, statistics.meaninertia


def _replace(new: Array, old: Array) -> Array:
    return new
