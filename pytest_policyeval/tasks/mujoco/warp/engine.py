"""Simulates one batch on MuJoCo Warp, and keeps every field that has been read up to date."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp
from mujoco.batch import DATA_FIELDS
from torch import Tensor

from pytest_policyeval.arrays.trees import Array, Mask
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco.engine import Arrays, SubstepWatcher, not_writable
from pytest_policyeval.tasks.mujoco.fields import (
    computed_row,
    ended_row,
    is_fixed,
    normal_force_readings,
    shared_value,
    state_bytes,
)

from . import fields
from .arrays import DeviceArrays
from .rows import copy_rows
from .unsupported import USE_THE_CPU, refuse_lost_writes, refuse_overflow
from .worlds import Worlds

# A shared field with more numbers than this in a row, such as a mesh, is broadcast and not copied.
_MOST_COPIED = 256
# The value of `_stage` while the task has read no computed field.
_NO_STAGE = -1


class _Field:
    """A field whose writes are found through torch's version counter.

    The counter is on the host. Comparing the values instead would wait for the device.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        # This is the same memory with its own count of writes, which only the task raises.
        self.task_view = tensor.data
        self._seen = self.writes

    @property
    def writes(self) -> int:
        return self.task_view._version

    def newly_written(self) -> bool:
        """Return whether the task has written to the field since the last call."""
        previous = self._seen
        self._seen = self.writes
        return self._seen != previous


class WarpEngine:
    """The `Engine` for MuJoCo Warp.

    An ordinary step never waits for the device. The first use of a field does, and so does every
    method that returns numpy arrays.

    Args:
        model: the `MjModel` that every row starts from.
        worlds: Warp's arrays and graphs. They are reset, which ends any earlier engine on them.
        arrays: the array operations for the device.
        keyframe: the index of the keyframe to start from, or -1.
        added_sensors: how many of the model's last sensors are ours, and so hidden from the task.
    """

    def __init__(self, model: Any, worlds: Worlds, arrays: DeviceArrays, keyframe: int, added_sensors: int) -> None:
        self.width = worlds.width
        self.arrays: Arrays = arrays
        self._model = model
        self._device = arrays.device
        self._worlds = worlds
        self._warp_model = worlds.model
        self._warp_data = worlds.data
        self.rows = worlds.rows
        worlds.reset()
        self._init_state(keyframe)
        self._init_outputs(added_sensors)
        self.rows.begin()

    def _init_state(self, keyframe: int) -> None:
        self._template = mujoco.MjData(self._model)
        if keyframe >= 0:
            mujoco.mj_resetDataKeyframe(self._model, self._template, keyframe)
        self._state = {name: _Field(self._data_tensor(name)) for name in fields.STATE}
        for name, field in self._state.items():
            field.tensor[:] = self.arrays.adopt(getattr(self._template, name))
        # Summed in float32, time would drift by whole steps.
        self._clock = torch.full((self.width,), self._template.time, dtype=torch.float64, device=self._device)
        self._clock_writes = 0
        self._parameters: dict[str, _Field] = {}
        self.model_writes = 0
        # The model's own value of each parameter, as it is rounded on the device.
        self._first_values: dict[str, Tensor] = {}
        # Each ended row's model fields, as they were when it ended.
        self._kept_parameters: dict[str, Tensor] = {}

    def _init_outputs(self, added_sensors: int) -> None:
        self._read_only: dict[str, _Field] = {}
        # For each output that Warp lacks, the function that computes it from Warp's fields.
        self._converted: dict[str, Callable[[], Tensor]] = {}
        self._stage = _NO_STAGE
        self._on_demand: dict[fields.Work, None] = {}
        self._is_current = False
        self._task_sensors = self._model.nsensor - added_sensors
        self._task_readings = self._model.nsensordata
        self._forces: Tensor | None = None
        if added_sensors:
            normals = normal_force_readings(self._model, self._task_sensors)
            self._task_readings = normals.start
            self._forces = self._data_tensor("sensordata")[:, normals]
        self._watcher: SubstepWatcher | None = None
        self._watched: dict[str, Tensor] = {}
        self._peak_force = torch.zeros(self.width, device=self._device)

    def field(self, name: str) -> Tensor:
        if name in self._state:
            return self._state[name].task_view
        if name not in self._parameters and name not in self._read_only:
            if name in DATA_FIELDS:
                self._bind(name)
            else:
                self._expand(name)
        if name in self._parameters:
            self._apply_model_writes()
            return self._parameters[name].task_view
        if name in DATA_FIELDS:
            self.refresh()
        return self._read_only[name].task_view

    def select(self, live: Tensor) -> None:
        """From now on, only these rows count."""
        self.rows.live.copy_(live)

    def refresh(self) -> None:
        self._apply_model_writes()
        watched: Iterable[str] = self._state
        if self._stage == fields.POSES_STAGE:
            # Poses do not depend on velocities or controls, which tasks write before every step.
            watched = ("qpos", "mocap_pos", "mocap_quat")
        written = [self._state[name].newly_written() for name in watched]
        if self._stage == _NO_STAGE or (self._is_current and not any(written)):
            return
        self._worlds.run((fields.STAGES[self._stage], *self._on_demand))
        for name, convert in self._converted.items():
            self._read_only[name].tensor.copy_(convert())
        self._is_current = True

    def step(self, count: int) -> None:
        self._apply_model_writes()
        self.rows.park()
        time = self._state["time"]
        if time.writes != self._clock_writes:
            # The task has set the time, so the clock follows it in those rows.
            self._clock_writes = time.writes
            copy_rows(time.tensor != self._clock.float(), time.tensor.double(), self._clock)
        if self._forces is None:
            self._worlds.run((mjw.step,), count)
        else:
            self._step_reading_forces(self._forces, count)
        self._clock += count * float(self._model.opt.timestep)
        time.tensor.copy_(self._clock)
        self._is_current = False
        self.refresh()

    def _step_reading_forces(self, forces: Tensor, count: int) -> None:
        if self._watcher is not None:
            self._watcher.before_steps()
        readings: dict[str, list[Tensor]] = {name: [] for name in self._watched}
        for _ in range(count):
            self._worlds.run((mjw.step,))
            # An impact can peak and pass within one action, so every substep is read.
            largest = torch.linalg.vector_norm(forces, torch.inf, dim=1)
            self._peak_force = torch.maximum(self._peak_force, largest)
            for name, values in self._watched.items():
                readings[name].append(values.clone())
        if self._watcher is not None:
            self._watcher.after_steps({name: torch.stack(steps, dim=1) for name, steps in readings.items()})

    def watch(self, watcher: SubstepWatcher) -> None:
        self._watcher = watcher
        self._watched = {name: self._data_tensor(name) for name in watcher.fields}

    def body_position(self, body: int) -> Tensor:
        return self.field("xpos")[:, body]

    def parameter(self, name: str) -> Tensor | None:
        if name in self._parameters:
            return self._parameters[name].tensor
        return None

    def take_peak_force(self) -> Tensor:
        peak = self._peak_force
        self._peak_force = torch.zeros_like(peak)
        return peak

    def end(self, rows: Tensor) -> None:
        """Save these rows as they are now, because Warp and the task go on writing to the whole batch."""
        self.rows.end(rows)
        for name, field in self._parameters.items():
            if field.writes:
                copy_rows(rows, field.tensor, self._kept_parameters[name])

    def selected(self) -> list[int]:
        return (self.rows.live & ~self.rows.ended).nonzero()[:, 0].tolist()

    def scene(self, row: int) -> tuple[Any, Any]:
        return computed_row(self._model, *self._row_on_host(row))

    def ended_data(self, row: int) -> Any:
        # A rule may keep its episode, and by then the device holds a later batch.
        state, parameters = self._checked
        return ended_row(self._model, state[row], {name: values[row] for name, values in parameters.items()})

    def write_parameters(self, values: Mapping[str, Tensor], new_masses: Mask) -> None:
        targets = {name: self.field(name) for name in values}
        for name, target in targets.items():
            target[...] = values[name]
        # Warp can derive the constants only for all rows, so the others get theirs back.
        derived = fields.derived_tensors(self._warp_model, self._warp_data)
        before = [tensor.clone() for tensor in derived]
        self._apply_model_writes()
        others = self.arrays.constant(~new_masses)
        for old, new in zip(before, derived, strict=True):
            if len(new) == self.width:
                copy_rows(others, old, new)

    def parameters(self) -> Mapping[str, Array]:
        if not self.written_fields():
            return {}
        _, parameters = self._rows_on_host(slice(None))
        return parameters

    def written_fields(self) -> list[str]:
        return [name for name, field in self._parameters.items() if field.writes]

    def checked_states(self) -> list[bytes]:
        """Return each row's state for hashing, and keep it for `ended_data`.

        Raise if Warp dropped physics in a row that counts.
        """
        refuse_overflow(self.rows.overflows(), self._worlds.sizes)
        state, parameters = self._rows_on_host(slice(None))
        refuse_lost_writes(self._model, self._warp_model, parameters)
        self._checked = state, parameters
        return [state_bytes(self._model, state, parameters, row) for row in range(self.width)]

    def _rows_on_host(self, rows: slice) -> tuple[Array, Mapping[str, Array]]:
        """Return the states and written model fields of some rows, as they are now or as they ended."""
        parameters = {}
        for name, field in self._parameters.items():
            if field.writes:
                on_device = field.tensor[rows].clone()
                copy_rows(self.rows.ended[rows], self._kept_parameters[name][rows], on_device)
                values = on_device.numpy(force=True)
                # An entry that the task left alone is the model's own number, and not its rounding
                # to float32.
                left_alone = values == self._first_values[name].numpy(force=True)
                parameters[name] = np.where(left_alone, shared_value(self._model, name), values)
        return self.rows.states(rows).numpy(force=True).astype(np.float64), parameters

    def _row_on_host(self, row: int) -> tuple[Array, Mapping[str, Array]]:
        state, parameters = self._rows_on_host(slice(row, row + 1))
        return state[0], {name: values[0] for name, values in parameters.items()}

    def _data_tensor(self, name: str) -> Tensor:
        return fields.as_tensor(getattr(self._warp_data, name), np.shape(getattr(self._template, name)))

    def _bind(self, name: str) -> None:
        """Start to use a data field."""
        if name in fields.MATRICES:
            self._converted[name] = partial(fields.rotation_matrices, self._data_tensor(fields.MATRICES[name]))
        elif name == "ncon":
            self._converted[name] = fields.ContactCounter(self._warp_data)
        elif not self._warp_has(name):
            raise PolicyEvalError(f"MuJoCo Warp has no {name}. Read another field, or {USE_THE_CPU}.")
        if name in self._converted:
            values = self._converted[name]()
        else:
            values = self._data_tensor(name)
        if name == "sensordata":
            values = values[:, : self._task_readings]
        self._read_only[name] = _Field(values)
        self._stage = max(self._stage, fields.stage_for(name, self._model, self._task_sensors))
        self._on_demand |= dict.fromkeys(fields.ON_DEMAND.get(name, ()))
        self._is_current = False

    def _warp_has(self, name: str) -> bool:
        array = getattr(self._warp_data, name, None)
        if not isinstance(array, wp.array) or name.startswith(fields.NOT_COMPARABLE):
            return False
        return bool(wp.to_torch(array).numel() == self.width * np.size(getattr(self._template, name)))

    def _expand(self, name: str) -> None:
        """Start to use a model field, and give it a value for each row if it may vary."""
        shared = shared_value(self._model, name)
        if is_fixed(self._model, name) or not shared.size or not (name in fields.BATCHED or fields.is_cosmetic(name)):
            values = self.arrays.constant(shared).expand(self.width, *shared.shape)
            if shared.size <= _MOST_COPIED:
                values = values.clone()
            self._read_only[name] = _Field(values)
            return
        if name in fields.BATCHED:
            for constant in fields.CONSTANTS:
                self._worlds.widen(constant)
            values = fields.as_tensor(self._worlds.widen(name), shared.shape)
        else:
            values = self.arrays.constant(shared).expand(self.width, *shared.shape).clone()
        self._parameters[name] = _Field(values)
        self._first_values[name] = self.arrays.constant(shared)
        self._kept_parameters[name] = values.clone()

    def _apply_model_writes(self) -> None:
        """Refuse writes to read-only fields, and derive the model's constants again after other writes."""
        for name, field in self._read_only.items():
            if field.writes and field.tensor.numel():
                if name in DATA_FIELDS or is_fixed(self._model, name):
                    raise not_writable(name)
                raise PolicyEvalError(
                    f"MuJoCo Warp has one {name} for all episodes. Set it in the model, or {USE_THE_CPU}."
                )
        written = [name for name, field in self._parameters.items() if field.newly_written() and name in fields.BATCHED]
        if any(not name.startswith("opt.") for name in written):
            self._worlds.run((fields.set_constants,))
        if written:
            self._is_current = False
            self.model_writes += 1
