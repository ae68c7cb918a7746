"""The changes that conditions make to the fields of a MuJoCo model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.schema.conditions.built_in import CameraShift, Friction, Lighting, MotorStrength, Payload
from pytest_policyeval.tasks.conditions.batch import Applied, BatchConditions

# Adding this changes no bit of any number. Adding 0.0 would turn -0.0 into 0.0.
NO_OFFSET = -0.0
# The colours of a light, and of the headlight.
LIGHT_COLOURS = ("ambient", "diffuse", "specular")
# A muscle's peak force is the first of these parameters or, if that is negative, follows from the second.
_MUSCLE_FORCE = slice(2, 4)
# The force of the other actuators is linear in these parameters.
_AFFINE_TERMS = slice(0, 3)


class Change(NamedTuple):
    """What conditions do to one field. Both arrays have the field's shape, behind an axis of rows."""

    factor: Any
    offset: Any

    def of(self, values: Any) -> Any:
        """Return the changed values. A nominal row keeps every bit."""
        return values * self.factor + self.offset


class _Changes(dict[str, Change]):
    """The changes by field. A field starts with the change that does nothing."""

    def __init__(self, model: Any, rows: int) -> None:
        self._model = model
        self._rows = rows

    def __missing__(self, name: str) -> Change:
        shape = (self._rows, *model_field(self._model, name).shape)
        self[name] = Change(np.ones(shape), np.full(shape, NO_OFFSET))
        return self[name]

    def scale(self, name: str, factors: Array, entries: Any = ...) -> None:
        """Multiply some entries of a field by a factor for each row."""
        # Older releases of MuJoCo lack some fields.
        if model_field(self._model, name).size:
            rows_last = np.moveaxis(self[name].factor, 0, -1)
            rows_last[(*np.index_exp[entries], slice(None))] *= factors


def model_field(model: Any, name: str) -> Array:
    """Return a model's live field, such as `body_mass` or `opt.o_friction`. It is empty if there is none."""
    *path, attribute = name.split(".")
    for part in path:
        model = getattr(model, part)
    return np.asarray(getattr(model, attribute, ()))


def model_changes(model: Any, conditions: BatchConditions, masses: Array) -> dict[str, Change]:
    """Return the change to each field that some row's conditions change.

    Args:
        model: The `MjModel`.
        conditions: The batch's conditions.
        masses: The mass of each body without payloads, with or without an axis of rows.
    """
    changes = _Changes(model, len(conditions.seeds))
    for friction in conditions.applied(Friction):
        for name, entries in _sliding_friction(model):
            changes.scale(name, friction.values, entries)
    for strength in conditions.applied(MotorStrength):
        for name, entries in _actuator_forces(model):
            changes.scale(name, strength.values, entries)
    for lighting in conditions.applied(Lighting):
        for quantity in (*LIGHT_COLOURS, "intensity"):
            changes.scale(f"light_{quantity}", lighting.values)
    for payload in conditions.applied(Payload):
        changes["body_mass"].offset[:, model.body(payload.condition.body).id] += payload.values
    for shift in conditions.applied(CameraShift):
        camera = model.camera(shift.condition.camera).id
        for name, offsets in _camera_offsets(model, camera, _displacements(shift)):
            changes[name].offset[:, camera] += offsets
    for change in changes.values():
        change.offset[change.offset == 0] = NO_OFFSET
    if "body_mass" in changes and model.body_gravcomp.any():
        # MuJoCo compensates a share of the body's mass, which would make the payload weightless.
        added = changes["body_mass"].offset
        np.divide(masses, masses + added, out=changes["body_gravcomp"].factor, where=added > 0)
    return dict(changes)


def headlight_factors(conditions: BatchConditions) -> Array | None:
    """Return each row's factor on the headlight, which is no field of the model, or None if all are 1."""
    factors = [lighting.values for lighting in conditions.applied(Lighting)]
    if not factors:
        return None
    return np.asarray(np.prod(factors, axis=0))


def _sliding_friction(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield every field and entries from which a contact may take its sliding friction."""
    # A contact mixes the values of its two sides, so all must change together.
    yield "geom_friction", np.s_[:, 0]
    yield "flex_friction", np.s_[:, 0]
    yield "pair_friction", np.s_[:, :2]
    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE):
        yield "opt.o_friction", np.s_[:2]


def _actuator_forces(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields and entries that the actuators' forces and their limits are proportional to."""
    is_muscle = model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_MUSCLE)
    yield "actuator_gainprm", (is_muscle, _MUSCLE_FORCE)
    yield "actuator_gainprm", (~is_muscle, _AFFINE_TERMS)
    # A servo's stiffness is in its gain and in its bias. Scaling the gain alone would move its target.
    is_muscle = model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_MUSCLE)
    yield "actuator_biasprm", (is_muscle, _MUSCLE_FORCE)
    yield "actuator_biasprm", (~is_muscle, _AFFINE_TERMS)
    for limit in ("actuator_forcerange", "jnt_actfrcrange", "tendon_actfrcrange"):
        yield limit, ...


def _camera_offsets(model: Any, camera: int, displacements: Array) -> Iterator[tuple[str, Array]]:
    """Yield the fields that place a camera, with what a displacement in its body's frame adds to each."""
    yield "cam_pos", displacements
    # A tracking camera goes by these, which are in the world's frame at the model's initial pose.
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    in_the_world = displacements @ data.xmat[model.cam_bodyid[camera]].reshape(3, 3).T
    yield "cam_pos0", in_the_world
    yield "cam_poscom0", in_the_world


def _displacements(shift: Applied[CameraShift]) -> Array:
    """Return each row's displacement. Every direction is equally likely."""
    directions = np.array([shift.generator(row).normal(size=3) for row in range(len(shift.values))])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return np.asarray(shift.values[:, None] * directions)
