"""Puts an episode's conditions into an environment's model for one call of MuJoCo, and takes them out again."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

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

from .swaps import Entries, Swap, model_swaps

# What `mj_setConst` derives from the masses.
_FROM_MASSES = (
    *("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0", "tendon_invweight0", "actuator_acc0"),
    *("flexedge_invweight0", "flexvert_weight0", "flexelem_weight0", "cam_poscom0", "light_poscom0"),
)
# Kept here, because the module's own attribute is replaced while an environment steps.
_SET_CONSTANTS = mujoco.mj_setConst


class ConditionedModel:
    """The context in which an environment's model and forces have one episode's conditions.

    Outside it, they hold the environment's own values. So whatever the environment writes gets each
    condition exactly once, and nothing is left for the next episode.
    """

    def __init__(self, data: Any, conditions: BatchConditions, setup: TaskSetup) -> None:
        self.data = data
        self.model = data.model
        #: Whether a push acts in this step.
        self.is_pushed = False
        #: Whether this step has advanced the physics under the conditions.
        self.has_stepped = False
        self._statistics = self.model.stat
        self._conditions = conditions
        self._dt = setup.dt or math.nan
        self._pushes = [(push, push.steps) for push in scheduled_pushes(conditions, setup)]
        self._pushed_steps = {step for _, steps in self._pushes for step in steps}
        self._force_swaps: list[Swap] = []
        # The model's changes are in while this is above 0. A physics callback may call MuJoCo again.
        self._model_depth = 0
        self._force_depth = 0
        self._started = data.time
        self.derive()

    @property
    def changes_model(self) -> bool:
        """Whether there is a condition besides pushes."""
        return bool(self._model_swaps)

    def derive(self) -> None:
        """Work out the changes to the model, and to the constants that follow from them."""
        model = self.model
        changes = model_changes(model, self._conditions, model.body_mass)
        headlight = headlight_factors(self._conditions)
        if headlight is not None:
            dimmed = Change(np.repeat(headlight, 3), np.full(3, NO_OFFSET))
            changes |= {f"vis.headlight.{colour}": dimmed for colour in LIGHT_COLOURS}
        entries = {name: Entries.changed(model_field(model, name), *change) for name, change in changes.items()}
        # The scale of the solver's tolerance is a number, and no array.
        self._own_inertia = self._statistics.meaninertia
        self._changed_inertia = None
        if "body_mass" in changes:
            loaded = _with_constants(model, changes)
            for name in _FROM_MASSES:
                entries[name] = Entries.replaced(model_field(model, name), model_field(loaded, name))
            self._changed_inertia = loaded.stat.meaninertia
        self._model_swaps = model_swaps(entries)

    def is_idle(self, step: int) -> bool:
        """Return whether a step's calls of MuJoCo need nothing put in."""
        if self.is_pushed or step in self._pushed_steps:
            return False
        return self._model_depth > 0 or not self._model_swaps

    def begin_step(self, step: int) -> None:
        """Set the pushes for a step. The first is 0."""
        self.has_stepped = False
        self._started = self.data.time
        if not self.is_pushed and step not in self._pushed_steps:
            return
        self._force_swaps = []
        for push, steps in self._pushes:
            if step in steps:
                force = self.data.xfrc_applied[self.model.body(push.body).id, :3]
                pushed = Entries(force, places=np.arange(3), factors=np.ones(3), offsets=push.forces_during(step)[0])
                self._force_swaps.append(Swap([pushed]))
        self.is_pushed = bool(self._force_swaps)

    def refuse_unseen_step(self) -> None:
        """Raise if the physics has advanced without the conditions since the step began."""
        if not self.has_stepped and (self.is_pushed or self.changes_model) and self.data.time > self._started:
            raise PolicyEvalError(
                "the environment stepped MuJoCo in a way that the conditions cannot reach, such as through a stored "
                "reference to mj_step. Call it as mujoco.mj_step(model, data), or declare a vary.Real and apply it in "
                "GymTask's configure."
            )

    def check_step_seconds(self) -> None:
        """Raise if this step took another time than the task says, which would make a push's impulse wrong."""
        seconds = self.data.time - self._started
        if not math.isclose(seconds, self._dt, rel_tol=1e-3):
            raise PolicyEvalError(
                f"a step of the environment simulated {seconds:.6g} s, but pushes are timed by steps of "
                f"{self._dt:.6g} s. A wrapper may repeat actions. Give GymTask dt={seconds:.6g}."
            )

    def change_model(self) -> None:
        """Put the conditions into the model, until the matching call of `restore_model`."""
        self._model_depth += 1
        if self._model_depth == 1:
            for swap in self._model_swaps:
                swap.put_in()
            if self._changed_inertia is not None:
                self._statistics.meaninertia = self._changed_inertia

    def restore_model(self) -> None:
        self._model_depth -= 1
        if self._model_depth == 0:
            for swap in self._model_swaps:
                swap.take_out()
            if self._changed_inertia is not None:
                self._statistics.meaninertia = self._own_inertia

    def __enter__(self) -> None:
        self.change_model()
        self._force_depth += 1
        if self.is_pushed and self._force_depth == 1:
            for swap in self._force_swaps:
                swap.put_in()

    def __exit__(self, *error: object) -> None:
        self._force_depth -= 1
        if self.is_pushed and self._force_depth == 0:
            # Two pushes may be on one body.
            for swap in reversed(self._force_swaps):
                swap.take_out()
        self.restore_model()


def _with_constants(model: Any, changes: Mapping[str, Change]) -> Any:
    """Return a changed copy of a model, with the constants that follow from the changes."""
    # mj_setConst changes more than is wanted, such as the extent that the cameras' clipping planes go by.
    changed = copy.copy(model)
    for name, change in changes.items():
        model_field(changed, name)[...] = change.of(model_field(model, name))
    _SET_CONSTANTS(changed, mujoco.MjData(changed))
    return changed
