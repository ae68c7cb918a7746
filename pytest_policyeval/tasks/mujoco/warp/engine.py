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
    control_range,
    ended_row,
    is_fixed,
    normal_force_readings,
    shared_value,
    state_bytes,
)
from pytest_policyeval.tasks.mujoco_common.health import complaint

from . import fields
from .arrays import DeviceArrays
from .runtime import Graphs, building_on
from .unsupported import USE_THE_CPU, put_model, refuse_lost_writes, refuse_overflow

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
        width: the number of rows.
        arrays: the array operations for the device.
        keyframe: the index of the keyframe to start from, or -1.
        added_sensors: how many of the model's last sensors are ours, and so hidden from the task.
        sizes: each row's `nconmax` and `njmax`.
    """

    def __init__(
        self, model: Any, width: int, arrays: DeviceArrays, keyframe: int, added_sensors: int, sizes: dict[str, int]
    ) -> None:
        self.width = width
        self.arrays: Arrays = arrays
        self._model = model
        self._sizes = sizes
        self._device = arrays.device
        with building_on(self._device):
            self._warp_model = put_model(model)
            self._warp_data = mjw.make_data(model, nworld=width, **sizes)
        self._warp_model.opt.warn_overflow = False
        # Recordings are replays, which must come out as the judged episode did.
        self._warp_model.opt.deterministic = True
        self._graphs = Graphs(self._device)
        self._init_state(keyframe)
        self._init_outputs(added_sensors)
        self._init_rows()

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

    def _init_rows(self) -> None:
        """Set up the record of which rows are live, have diverged or have ended."""
        self._flags: Tensor = wp.to_torch(self._warp_data.overflow)
        self._live = torch.ones(self.width, dtype=torch.bool, device=self._device)
        self._ended = ~self._live
        non_empty = {name: field.tensor for name, field in self._state.items() if field.tensor.numel()}
        # For each of these fields, the rows in which it has been huge or not finite.
        self._bad: dict[str, Tensor] = {name: ~self._live for name in ("qpos", "qvel", "ctrl") if name in non_empty}
        self._control_range = [self.arrays.constant(bound) for bound in control_range(self._model)]
        # The state at which idle rows are held. See `park_at_start`.
        self._parked = {name: tensor.clone() for name, tensor in non_empty.items() if name != "time"}
        # Each ended row's state, flags and model fields, as they were when it ended.
        self._kept_state = self._state_rows()
        self._kept_flags = self._flags.clone()
        self._kept_parameters: dict[str, Tensor] = {}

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
        self._live = live

    def park_at_start(self) -> None:
        """Choose each row's present pose as the one at which it is held after it ends.

        Warp steps every row, and all rows share one list of contacts. A row that was left to
        fall over could fill that list.
        """
        healthy = ~(_is_bad(self._state["qpos"].tensor) | _is_bad(self._state["qvel"].tensor))
        for name in ("qpos", "qvel", "mocap_pos", "mocap_quat") & self._parked.keys():
            _copy_rows(healthy, self._state[name].tensor, self._parked[name])

    def refresh(self) -> None:
        self._apply_model_writes()
        watched: Iterable[str] = self._state
        if self._stage == fields.POSES_STAGE:
            # Poses do not depend on velocities or controls, which tasks write before every step.
            watched = ("qpos", "mocap_pos", "mocap_quat")
        written = [self._state[name].newly_written() for name in watched]
        if self._stage == _NO_STAGE or (self._is_current and not any(written)):
            return
        works = (fields.STAGES[self._stage], *self._on_demand)
        self._graphs.run(works, partial(self._run_all, works))
        for name, convert in self._converted.items():
            self._read_only[name].tensor.copy_(convert())
        self._is_current = True

    def _run_all(self, works: Iterable[fields.Work]) -> None:
        for work in works:
            work(self._warp_model, self._warp_data)

    def step(self, count: int) -> None:
        self._apply_model_writes()
        self._park()
        time = self._state["time"]
        if time.writes != self._clock_writes:
            # The task has set the time, so the clock follows it in those rows.
            self._clock_writes = time.writes
            _copy_rows(time.tensor != self._clock.float(), time.tensor.double(), self._clock)
        self._step_reading_forces(count)
        self._clock += count * float(self._model.opt.timestep)
        time.tensor.copy_(self._clock)
        self._is_current = False
        self.refresh()

    def _step_reading_forces(self, count: int) -> None:
        if self._watcher is not None:
            self._watcher.before_steps()
        readings: dict[str, list[Tensor]] = {name: [] for name in self._watched}
        for _ in range(count):
            self._graphs.run(mjw.step, partial(mjw.step, self._warp_model, self._warp_data))
            # An impact can peak and pass within one action, so every substep is read.
            if self._forces is not None:
                self._peak_force = torch.maximum(self._peak_force, self._forces.abs().amax(dim=1))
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

    def problems(self) -> dict[str, Tensor]:
        """Return each warning that MuJoCo would have given, with a mask of the rows that it is about."""
        found = {**self._bad, "qacc": (self._flags & int(mjw.OverflowType.BADQACC)).bool()}
        return {complaint(f"mjWARN_BAD{name.upper()}"): rows for name, rows in found.items()}

    def end(self, rows: Tensor) -> None:
        """Save these rows as they are now, because Warp and the task go on writing to the whole batch."""
        _copy_rows(rows, self._state_rows(), self._kept_state)
        _copy_rows(rows, self._flags, self._kept_flags)
        for name, field in self._parameters.items():
            if field.writes:
                _copy_rows(rows, field.tensor, self._kept_parameters[name])
        self._ended = self._ended | rows

    def selected(self) -> list[int]:
        return (self._live & ~self._ended).nonzero()[:, 0].tolist()

    def scene(self, row: int) -> tuple[Any, Any]:
        return computed_row(self._model, *self._row_on_host(row))

    def ended_data(self, row: int) -> Any:
        return ended_row(self._model, *self._row_on_host(row))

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
                _copy_rows(others, old, new)

    def parameters(self) -> Mapping[str, Array]:
        if not self.written_fields():
            return {}
        _, parameters = self._rows_on_host(slice(None))
        return parameters

    def written_fields(self) -> list[str]:
        return [name for name, field in self._parameters.items() if field.writes]

    def checked_states(self) -> list[bytes]:
        """Return each row's state for hashing.

        Raise if Warp dropped physics in a row that counts.
        """
        flags = torch.where(self._ended, self._kept_flags, self._flags * self._live)
        refuse_overflow(int(np.bitwise_or.reduce(flags.numpy(force=True))), self._sizes)
        state, parameters = self._rows_on_host(slice(None))
        refuse_lost_writes(self._model, self._warp_model, parameters)
        return [state_bytes(self._model, state, parameters, row) for row in range(self.width)]

    def _rows_on_host(self, rows: slice) -> tuple[Array, Mapping[str, Array]]:
        """Return the states and written model fields of some rows, as they are now or as they ended."""

        def chosen(now: Tensor, kept: Tensor) -> Array:
            values = now[rows].clone()
            _copy_rows(self._ended[rows], kept[rows], values)
            return values.numpy(force=True)

        parameters = {}
        for name, field in self._parameters.items():
            if field.writes:
                values = chosen(field.tensor, self._kept_parameters[name])
                # An entry that the task left alone is the model's own number, and not its rounding
                # to float32.
                left_alone = values == self._first_values[name].numpy(force=True)
                parameters[name] = np.where(left_alone, shared_value(self._model, name), values)
        return chosen(self._state_rows(), self._kept_state).astype(np.float64), parameters

    def _row_on_host(self, row: int) -> tuple[Array, Mapping[str, Array]]:
        state, parameters = self._rows_on_host(slice(row, row + 1))
        return state[0], {name: values[0] for name, values in parameters.items()}

    def _state_rows(self) -> Tensor:
        """Return each row's state as one vector, laid out as by `mj_getState`."""
        tensors = [field.tensor for field in self._state.values() if field.tensor.numel()]
        return torch.cat([tensor.reshape(self.width, -1) for tensor in tensors], dim=1)

    def _park(self) -> None:
        """Put the rows that have ended or diverged back at their parked state.

        Warp checks only accelerations, so what MuJoCo checks before a step is checked here.
        """
        idle = ~self._live
        for name, rows in self._bad.items():
            values = self._state[name].tensor
            if name == "ctrl":
                values = values.clamp(*self._control_range)
            self._bad[name] = rows | _is_bad(values)
            idle |= self._bad[name]
        for name, parked in self._parked.items():
            _copy_rows(idle, parked, self._state[name].tensor)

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
            with building_on(self._device):
                for each in (name, *fields.CONSTANTS):
                    fields.widen(self._warp_model, each, self.width)
                values = fields.as_tensor(fields.widen(self._warp_model, name, self.width), shared.shape)
                self._graphs.forget()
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
            self._graphs.run(fields.set_constants, partial(fields.set_constants, self._warp_model, self._warp_data))
        if written:
            self._is_current = False
            self.model_writes += 1


def _is_bad(values: Tensor) -> Tensor:
    """Return the rows that hold a huge or non-finite value."""
    return ~(values.abs() <= float(mujoco.mjMAXVAL)).all(dim=1)


def _copy_rows(rows: Tensor, source: Tensor, target: Tensor) -> None:
    """Copy the masked rows. Indexing with the mask would wait for the device, to count them."""
    torch.where(rows.view(-1, *[1] * (target.ndim - 1)), source, target, out=target)
