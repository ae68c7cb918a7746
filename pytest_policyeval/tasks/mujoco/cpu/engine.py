"""One batch on `mujoco.batch`, with every field that has been read kept current."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, Batch

from pytest_policyeval.arrays.trees import Array, Mask
from pytest_policyeval.tasks.mujoco.engine import NUMPY
from pytest_policyeval.tasks.mujoco.fields import (
    compute_energy,
    ended_row,
    is_fixed,
    needs_no_solver,
    refuse_placing_by_model,
    shared_value,
    state_bytes,
    varied_entries,
)
from pytest_policyeval.tasks.mujoco_common.health import warning_text

_NONE, _VEL, _ACC = (int(getattr(mujoco.mjtStage, f"mjSTAGE_{name}")) for name in ("NONE", "VEL", "ACC"))
_SENSOR = mujoco.mjtSensor

# MuJoCo leaves these at zero unless the model has one of the sensors. Field -> (what computes it, the sensors).
_ON_DEMAND: dict[str, tuple[Callable[[Any, Any], None], tuple[Any, ...]]] = {
    **dict.fromkeys(
        ("cacc", "cfrc_int", "cfrc_ext"),
        (mujoco.mj_rnePostConstraint, (_SENSOR.mjSENS_ACCELEROMETER, _SENSOR.mjSENS_FORCE, _SENSOR.mjSENS_TORQUE)),
    ),
    **dict.fromkeys(
        ("subtree_linvel", "subtree_angmom"),
        (mujoco.mj_subtreeVel, (_SENSOR.mjSENS_SUBTREELINVEL, _SENSOR.mjSENS_SUBTREEANGMOM)),
    ),
    "energy": (compute_energy, ()),
    "qfrc_inverse": (mujoco.mj_inverse, ()),
}


class CpuEngine:
    """Writes are found by comparing with what was last computed from, since a task holds plain arrays."""

    arrays = NUMPY

    def __init__(self, model: Any, width: int, threads: int, keyframe: int, contact_sensor: bool) -> None:
        """With `contact_sensor`, the model's last sensor is ours, and the task does not see it."""
        self._own_sensors = model.nsensor - contact_sensor
        self._own_readings = model.sensor_adr[-1] if contact_sensor else model.nsensordata
        self._peak_force = np.zeros(width) if contact_sensor else None
        self._model = model
        # Without persistence, a field that a call did not compute holds another row's value.
        self._batch = Batch(model, width, min(threads, width), persistent=True)
        self._batch.reset(keyframe=keyframe, stage=_NONE)
        self.state: Array = self._batch.state
        self._no_warnings = bytes(self._batch.warning.nbytes)
        self.width = width
        self._ids: Array | None = None
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}
        # Model field -> (its values, those that the constants were last derived from).
        self._parameters: dict[str, tuple[Array, Array]] = {}
        self._written: set[str] = set()
        self._on_demand: dict[str, Array] = {}
        self._stage = _NONE
        self._computed_from = b""
        self._ended: dict[int, tuple[Array, dict[str, Array]]] = {}

    def field(self, name: str) -> Array:
        if name not in self._inputs and name not in self._outputs:
            (self._bind if name in DATA_FIELDS else self._expand)(name)
        if name in self._inputs:
            if name in self._parameters:
                self._apply_model_writes()
            return self._inputs[name]
        self.refresh()
        return self._outputs[name]

    def select(self, live: Mask) -> None:
        """From now on, compute only these rows."""
        self._ids = None if live.all() else np.flatnonzero(live).astype(np.int32)

    def refresh(self) -> None:
        self._apply_model_writes()
        if self._stage != _NONE and self._computed_from != self.state.tobytes():
            self._batch.forward(self._ids, stage=self._stage)
            self._computed()

    def step(self, count: int) -> None:
        self._apply_model_writes()
        if self._peak_force is None:
            self._batch.step(self._ids, count, stage=self._stage)
        else:
            self._step_reading_forces(self._peak_force, count)
        if self._stage != _NONE:
            self._computed()

    def _step_reading_forces(self, peak: Array, count: int) -> None:
        """An impact can peak and pass within one action, so every substep is read."""
        rows, normals = slice(None) if self._ids is None else self._ids, slice(self._own_readings, None, 3)
        readings = self._batch.bind("sensordata")
        # Only step() goes on from the stages that are already computed, which saves a tenth of the time.
        self._batch.step(self._ids)
        largest = np.abs(readings[rows, normals]).max(axis=1)
        if count > 1:
            rest = self._batch.rollout(count - 1, record=("sensordata",), ids=self._ids)["sensordata"]
            np.maximum(largest, np.abs(rest[:, :, normals]).max(axis=(1, 2)), out=largest)
        peak[rows] = np.maximum(peak[rows], largest)
        if self._stage != _NONE:
            self._batch.forward(self._ids, stage=self._stage)

    def take_peak_force(self) -> Array:
        assert self._peak_force is not None
        peak, self._peak_force = self._peak_force, np.zeros(self.width)
        return peak

    def selected(self) -> list[int]:
        return list(range(self.width)) if self._ids is None else self._ids.tolist()

    def scene(self, row: int) -> tuple[Any, Any]:
        model, data = self._scratch
        if self._parameters:
            self._batch.get_model(row, model)
        return model, self._batch.get_data(row, data)

    def varied_parameters(self) -> dict[str, Array]:
        return varied_entries(self._model, self.parameters())

    def problems(self, live: Mask) -> dict[int, str]:
        if self._batch.warning.tobytes() == self._no_warnings:
            return {}
        counts = self._batch.warning[:, :, 1]
        return {int(row): warning_text(counts[row]) for row in np.flatnonzero(counts.any(axis=1) & live)}

    def end(self, row: int) -> None:
        """Keep the row as it is now: the task goes on writing to the whole batch."""
        parameters = {name: values[row].copy() for name, (values, _) in self._parameters.items()}
        self._ended[row] = (self.state[row].copy(), parameters)

    def ended_data(self, row: int) -> Any:
        return ended_row(self._model, *self._ended[row])

    def row_bytes(self, row: int) -> bytes:
        return state_bytes(self._model, self.state, self.parameters(), row)

    def parameters(self) -> dict[str, Array]:
        return {name: values for name, (values, _) in self._parameters.items()}

    def written_fields(self) -> set[str]:
        return self._written

    def _bind(self, name: str) -> None:
        values = self._batch.bind(name)
        if values.flags.writeable:
            self._inputs[name] = values
            return
        if name in _ON_DEMAND and not self._has_sensor(_ON_DEMAND[name][1]):
            self._on_demand[name] = np.zeros_like(values)
            values = self._on_demand[name].view()
            values.flags.writeable = False
        self._outputs[name] = values[:, : self._own_readings] if name == "sensordata" else values
        kinematic = needs_no_solver(name, self._model, self._own_sensors)
        self._stage = max(self._stage, _VEL if kinematic else _ACC)
        self._computed_from = b""

    def _has_sensor(self, kinds: tuple[Any, ...]) -> bool:
        model = self._model
        if model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_SENSOR):
            return False
        every_step = (model.sensor_delay == 0) & (model.sensor_interval[:, 0] == 0)
        return bool(np.isin(model.sensor_type[every_step], [int(kind) for kind in kinds]).any())

    def _expand(self, name: str) -> None:
        if is_fixed(self._model, name):
            shared = shared_value(self._model, name)
            self._inputs[name] = np.broadcast_to(shared, (self.width, *shared.shape))
            return
        values = self._inputs[name] = self._batch.expand(name)
        self._parameters[name] = (values, values.copy())

    def _apply_model_writes(self) -> None:
        names = [name for name, (new, old) in self._parameters.items() if new.tobytes() != old.tobytes()]
        if not names:
            return
        self._written.update(names)
        written = [self._parameters[name] for name in names]
        for name in ("body_pos", "body_quat"):
            if name in self._parameters:
                moved = np.not_equal(*self._parameters[name]).any(axis=(0, 2))
                refuse_placing_by_model(self._model, name, np.flatnonzero(moved).tolist())
        # Only the rows that changed: deriving constants again may move their last bit.
        changed = np.logical_or.reduce([(new != old).reshape(self.width, -1).any(axis=1) for new, old in written])
        changed[list(self._ended)] = False
        self._batch.set_const(changed)
        for values, applied in self._parameters.values():
            applied[...] = values
        self._computed_from = b""

    def _computed(self) -> None:
        self._computed_from = self.state.tobytes()
        if not self._on_demand:
            return
        for row in self.selected():
            model, data = self.scene(row)
            for compute in dict.fromkeys(_ON_DEMAND[name][0] for name in self._on_demand):
                compute(model, data)
            for name, values in self._on_demand.items():
                values[row] = getattr(data, name)

    @cached_property
    def _scratch(self) -> tuple[Any, Any]:
        return copy.copy(self._model), mujoco.MjData(self._model)
