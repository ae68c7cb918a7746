"""Simulates one batch on `mujoco.batch`, and keeps every field that has been read up to date."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, Batch

from pytest_policyeval.arrays.trees import Array, Mask
from pytest_policyeval.tasks.mujoco.engine import NUMPY, SubstepWatcher
from pytest_policyeval.tasks.mujoco.fields import (
    compute_energy,
    ended_row,
    is_fixed,
    needs_no_solver,
    normal_force_readings,
    refuse_placing_by_model,
    shared_value,
    state_bytes,
)
from pytest_policyeval.tasks.mujoco_common.health import warning_text

_NONE = int(mujoco.mjtStage.mjSTAGE_NONE)
_VEL = int(mujoco.mjtStage.mjSTAGE_VEL)
_ACC = int(mujoco.mjtStage.mjSTAGE_ACC)
_SENSOR = mujoco.mjtSensor


class _OnDemand(NamedTuple):
    """Computes a field that MuJoCo leaves at zero unless the model has one of `sensors`."""

    compute: Callable[[Any, Any], None]
    sensors: tuple[Any, ...] = ()


class _Parameter(NamedTuple):
    """A model field that has a value for each row."""

    values: Array
    # The values from which the model's constants were last derived.
    applied: Array


class _FinalState(NamedTuple):
    state: Array
    parameters: dict[str, Array]


_BODY_FORCES = _OnDemand(
    mujoco.mj_rnePostConstraint,
    (_SENSOR.mjSENS_ACCELEROMETER, _SENSOR.mjSENS_FORCE, _SENSOR.mjSENS_TORQUE),
)
_SUBTREE_MOTION = _OnDemand(mujoco.mj_subtreeVel, (_SENSOR.mjSENS_SUBTREELINVEL, _SENSOR.mjSENS_SUBTREEANGMOM))
_ON_DEMAND = {
    "cacc": _BODY_FORCES,
    "cfrc_int": _BODY_FORCES,
    "cfrc_ext": _BODY_FORCES,
    "subtree_linvel": _SUBTREE_MOTION,
    "subtree_angmom": _SUBTREE_MOTION,
    "energy": _OnDemand(compute_energy),
    "qfrc_inverse": _OnDemand(mujoco.mj_inverse),
}


class CpuEngine:
    """The `Engine` for the CPU.

    A task holds plain arrays, so its writes are found by comparing the arrays with the values
    that the outputs were last computed from.

    Args:
        model: the `MjModel` that every row starts from.
        width: the number of rows.
        threads: the most threads to use.
        keyframe: the index of the keyframe to start from, or -1.
        added_sensors: how many of the model's last sensors are ours, and so hidden from the task.
    """

    arrays = NUMPY

    def __init__(self, model: Any, width: int, threads: int, keyframe: int, added_sensors: int) -> None:
        self._task_sensors = model.nsensor - added_sensors
        self._task_readings = model.nsensordata
        self._peak_force: Array | None = None
        if added_sensors:
            self._normals = normal_force_readings(model, self._task_sensors)
            self._task_readings = self._normals.start
            self._peak_force = np.zeros(width)
        self._watcher: SubstepWatcher | None = None
        self.model_writes = 0
        self._model = model
        # Without persistence, a field that a call did not compute holds another row's value.
        self._batch = Batch(model, width, min(threads, width), persistent=True)
        self._batch.reset(keyframe=keyframe, stage=_NONE)
        # The fields that are read at every substep.
        self._recorded: dict[str, Array] = {}
        if added_sensors:
            self._recorded["sensordata"] = self._batch.bind("sensordata")
        self.state: Array = self._batch.state
        self._no_warnings = bytes(self._batch.warning.nbytes)
        self.width = width
        # The rows that are computed, or None for all.
        self._ids: Array | None = None
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}
        self._parameters: dict[str, _Parameter] = {}
        # Those of them that have been handed out, and so may be written at any time.
        self._handed_out: dict[str, _Parameter] = {}
        self._written: set[str] = set()
        self._on_demand: dict[str, Array] = {}
        # The last stage of MuJoCo's pipeline that a field in `_outputs` needs.
        self._stage = _NONE
        self._computed_from = b""
        self._ended: dict[int, _FinalState] = {}

    def field(self, name: str) -> Array:
        if name not in self._inputs and name not in self._outputs:
            if name in DATA_FIELDS:
                self._bind(name)
            else:
                self._expand(name)
        if name in self._inputs:
            if name in self._parameters:
                self._handed_out[name] = self._parameters[name]
                self._apply_model_writes()
            return self._inputs[name]
        self.refresh()
        return self._outputs[name]

    def select(self, live: Mask) -> None:
        """From now on, compute only these rows."""
        if live.all():
            self._ids = None
        else:
            self._ids = np.flatnonzero(live).astype(np.int32)

    def refresh(self) -> None:
        self._apply_model_writes()
        if self._stage != _NONE and self._computed_from != self.state.tobytes():
            self._batch.forward(self._ids, stage=self._stage)
            self._after_computing()

    def step(self, count: int) -> None:
        self._apply_model_writes()
        if self._peak_force is None:
            self._batch.step(self._ids, count, stage=self._stage)
        else:
            self._step_reading_forces(self._peak_force, count)
        if self._stage != _NONE:
            self._after_computing()

    def _step_reading_forces(self, peak: Array, count: int) -> None:
        """Step, and read the forces of every substep.

        An impact can peak and pass within one action.
        """
        if self._watcher is not None:
            self._watcher.before_steps()
        # Only step() reuses the stages that are already computed, which saves a tenth of the time.
        self._batch.step(self._ids)
        self._read_steps(peak, {name: values[:, None].copy() for name, values in self._recorded.items()})
        if count > 1:
            rest = self._batch.rollout(count - 1, record=tuple(self._recorded), ids=self._ids)
            self._read_steps(peak, {name: self._with_all_rows(values) for name, values in rest.items()})
        if self._stage != _NONE:
            self._batch.forward(self._ids, stage=self._stage)

    def _read_steps(self, peak: Array, readings: dict[str, Array]) -> None:
        np.maximum(peak, np.abs(readings["sensordata"][:, :, self._normals]).max(axis=(1, 2)), out=peak)
        if self._watcher is not None:
            self._watcher.after_steps(readings)

    def _with_all_rows(self, values: Array) -> Array:
        """Return the values of the selected rows, with zeros for the others."""
        if self._ids is None:
            return values
        padded = np.zeros((self.width, *values.shape[1:]))
        padded[self._ids] = values
        return padded

    def watch(self, watcher: SubstepWatcher) -> None:
        self._watcher = watcher
        self._recorded = {name: self._batch.bind(name) for name in watcher.fields}
        # A field is zero until the call after it is first bound.
        self._batch.bind("xpos")
        self._computed_from = b""

    def body_position(self, body: int) -> Array:
        # Reading the field instead would make the engine compute the poses after every substep.
        self.refresh()
        if self._stage == _NONE:
            self._batch.forward(self._ids, stage=_VEL)
        positions: Array = self._batch.bind("xpos")[:, body]
        return positions

    def parameter(self, name: str) -> Array | None:
        if name in self._parameters:
            return self._parameters[name].values
        return None

    def take_peak_force(self) -> Array:
        assert self._peak_force is not None
        peak = self._peak_force
        self._peak_force = np.zeros(self.width)
        return peak

    def selected(self) -> list[int]:
        if self._ids is None:
            return list(range(self.width))
        rows: list[int] = self._ids.tolist()
        return rows

    def scene(self, row: int) -> tuple[Any, Any]:
        model, data = self._scratch
        if self._parameters:
            self._batch.get_model(row, model)
        return model, self._batch.get_data(row, data)

    def write_parameters(self, values: Mapping[str, Array], new_masses: Mask) -> None:
        for name, new in values.items():
            if name not in self._parameters:
                self._expand(name)
            self._parameters[name].values[...] = new
        if new_masses.any():
            self._batch.set_const(new_masses)
        self._note_model_writes()

    def problems(self, live: Mask) -> dict[int, str]:
        """Return a description for each live row that MuJoCo has warned about."""
        if self._batch.warning.tobytes() == self._no_warnings:
            return {}
        counts = self._batch.warning[:, :, 1]
        return {int(row): warning_text(counts[row]) for row in np.flatnonzero(counts.any(axis=1) & live)}

    def end(self, row: int) -> None:
        """Save the row as it is now, because the task goes on writing to the whole batch."""
        parameters = {name: values[row].copy() for name, values in self.parameters().items()}
        self._ended[row] = _FinalState(self.state[row].copy(), parameters)

    def ended_data(self, row: int) -> Any:
        return ended_row(self._model, *self._ended[row])

    def row_bytes(self, row: int) -> bytes:
        """Return the row's state, for hashing."""
        return state_bytes(self._model, self.state, self.parameters(), row)

    def parameters(self) -> dict[str, Array]:
        return {name: parameter.values for name, parameter in self._parameters.items()}

    def written_fields(self) -> set[str]:
        return self._written

    def _bind(self, name: str) -> None:
        """Start to use a data field."""
        values = self._batch.bind(name)
        if values.flags.writeable:
            self._inputs[name] = values
            return
        if name in _ON_DEMAND and not self._has_sensor(_ON_DEMAND[name].sensors):
            self._on_demand[name] = np.zeros_like(values)
            values = self._on_demand[name].view()
            values.flags.writeable = False
        if name == "sensordata":
            values = values[:, : self._task_readings]
        self._outputs[name] = values
        if needs_no_solver(name, self._model, self._task_sensors):
            self._stage = max(self._stage, _VEL)
        else:
            self._stage = _ACC
        self._computed_from = b""

    def _has_sensor(self, kinds: tuple[Any, ...]) -> bool:
        """Return whether MuJoCo reads a sensor of one of these kinds at every step."""
        model = self._model
        if model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_SENSOR):
            return False
        every_step = (model.sensor_delay == 0) & (model.sensor_interval[:, 0] == 0)
        return bool(np.isin(model.sensor_type[every_step], [int(kind) for kind in kinds]).any())

    def _expand(self, name: str) -> None:
        """Start to use a model field, and give it a value for each row if it may vary."""
        if is_fixed(self._model, name):
            shared = shared_value(self._model, name)
            self._inputs[name] = np.broadcast_to(shared, (self.width, *shared.shape))
            return
        values = self._batch.expand(name)
        self._inputs[name] = values
        self._parameters[name] = _Parameter(values, values.copy())

    def _apply_model_writes(self) -> None:
        """Derive the model's constants again in the rows whose model fields the task has changed."""
        names = [name for name, (new, old) in self._handed_out.items() if new.tobytes() != old.tobytes()]
        if not names:
            return
        self._written.update(names)
        self.model_writes += 1
        for name in ("body_pos", "body_quat"):
            if name in self._parameters:
                moved = np.not_equal(*self._parameters[name]).any(axis=(0, 2))
                refuse_placing_by_model(self._model, name, np.flatnonzero(moved).tolist())
        # Deriving the constants again may change their last bit, so unchanged rows are left out.
        changed = np.zeros(self.width, bool)
        for name in names:
            values, applied = self._parameters[name]
            changed |= (values != applied).reshape(self.width, -1).any(axis=1)
        changed[list(self._ended)] = False
        self._batch.set_const(changed)
        self._note_model_writes()

    def _note_model_writes(self) -> None:
        for values, applied in self._parameters.values():
            applied[...] = values
        self._computed_from = b""

    def _after_computing(self) -> None:
        """Note the state that the outputs now describe, and compute the on-demand fields."""
        self._computed_from = self.state.tobytes()
        if not self._on_demand:
            return
        for row in self.selected():
            model, data = self.scene(row)
            for compute in dict.fromkeys(_ON_DEMAND[name].compute for name in self._on_demand):
                compute(model, data)
            for name, values in self._on_demand.items():
                values[row] = getattr(data, name)

    @cached_property
    def _scratch(self) -> tuple[Any, Any]:
        return copy.copy(self._model), mujoco.MjData(self._model)
