"""One batch on MuJoCo Warp, with every field that has been read kept current."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp
from mujoco.batch import DATA_FIELDS
from torch import Tensor

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.mujoco.engine import Arrays, not_writable
from pytest_policyeval.tasks.mujoco.fields import (
    computed_row,
    control_range,
    ended_row,
    is_fixed,
    shared_value,
    state_bytes,
    varied_entries,
)
from pytest_policyeval.tasks.mujoco_common.health import complaint

from . import fields
from .arrays import DeviceArrays
from .runtime import Graphs, building_on
from .unsupported import USE_THE_CPU, put_model, refuse_lost_writes, refuse_overflow

# Numbers in a row. A larger field that all episodes share, such as a mesh, is broadcast and not copied.
_MOST_COPIED = 256


class _Field:
    """Comparing values would wait for the device, so writes are found by torch's count of them, on the host."""

    def __init__(self, own: Tensor) -> None:
        self.own = own
        # The same memory with a count of its own, which only the task's writes raise.
        self.lent = own.data
        self._seen = self.writes

    @property
    def writes(self) -> int:
        return self.lent._version

    def newly_written(self) -> bool:
        seen, self._seen = self._seen, self.writes
        return seen != self._seen


class WarpEngine:
    """An ordinary step never waits for the device. The first use of a field does, and so does whatever gives arrays."""

    def __init__(
        self, model: Any, width: int, arrays: DeviceArrays, keyframe: int, contact_sensor: bool, sizes: dict[str, int]
    ) -> None:
        """With `contact_sensor`, the model's last sensor is ours, and the task does not see it."""
        self.width = width
        self.arrays: Arrays = arrays
        self._model, self._sizes, self._device = model, sizes, arrays.device
        self._own_sensors = model.nsensor - contact_sensor
        self._own_readings = int(model.sensor_adr[-1]) if contact_sensor else model.nsensordata
        with building_on(self._device):
            self._m, self._d = put_model(model), mjw.make_data(model, nworld=width, **sizes)
        self._m.opt.warn_overflow = False
        # Recordings are replays, which must come out as the judged episode did.
        self._m.opt.deterministic = True
        self._graphs = Graphs(self._device)
        self._template = mujoco.MjData(model)
        if keyframe >= 0:
            mujoco.mj_resetDataKeyframe(model, self._template, keyframe)
        self._state = {name: _Field(self._data_tensor(name)) for name in fields.STATE}
        for name, field in self._state.items():
            field.own[:] = arrays.adopt(getattr(self._template, name))
        # Summed in float32, time would drift by whole steps.
        self._clock = torch.full((width,), self._template.time, dtype=torch.float64, device=self._device)
        self._clock_writes = 0
        self._parameters: dict[str, _Field] = {}
        self._read_only: dict[str, _Field] = {}
        # Output -> how to get it from Warp's own fields.
        self._converted: dict[str, Callable[[], Tensor]] = {}
        self._stage = -1
        self._on_demand: dict[fields.Work, None] = {}
        self._current = False
        self._flags: Tensor = wp.to_torch(self._d.overflow)
        self._forces = self._data_tensor("sensordata")[:, self._own_readings :: 3] if contact_sensor else None
        self._peak_force = torch.zeros(width, device=self._device)
        self._live = torch.ones(width, dtype=torch.bool, device=self._device)
        self._bad = {name: ~self._live for name in ("qpos", "qvel", "ctrl") if self._state[name].own.numel()}
        self._control_range = [arrays.constant(end) for end in control_range(model)]
        self._parked = {name: field.own.clone() for name, field in self._state.items() if field.own.numel()}
        del self._parked["time"]
        self._ended = ~self._live
        # Each ended row as it was then: its state, Warp's flags, and model fields by name.
        self._kept_state, self._kept_flags = self._state_rows(), self._flags.clone()
        self._kept_parameters: dict[str, Tensor] = {}
        self._first_values: dict[str, Tensor] = {}

    def field(self, name: str) -> Tensor:
        if name in self._state:
            return self._state[name].lent
        if name not in self._parameters and name not in self._read_only:
            (self._bind if name in DATA_FIELDS else self._expand)(name)
        if name in self._parameters:
            self._apply_model_writes()
            return self._parameters[name].lent
        if name in DATA_FIELDS:
            self.refresh()
        return self._read_only[name].lent

    def select(self, live: Tensor) -> None:
        """From now on, only these rows count."""
        self._live = live

    def park_at_start(self) -> None:
        """Warp steps every row, and all share one list of contacts. So a row that has ended is held where it began."""
        healthy = ~(_is_bad(self._state["qpos"].own) | _is_bad(self._state["qvel"].own))
        for name in ("qpos", "qvel", "mocap_pos", "mocap_quat") & self._parked.keys():
            _copy_rows(healthy, self._state[name].own, self._parked[name])

    def refresh(self) -> None:
        self._apply_model_writes()
        # Poses do not depend on velocities or controls, which tasks write before every step.
        watched = self._state if self._stage else ("qpos", "mocap_pos", "mocap_quat")
        written = [self._state[name].newly_written() for name in watched]
        if self._stage < 0 or (self._current and not any(written)):
            return
        works = (fields.STAGES[self._stage], *self._on_demand)
        self._graphs.run(works, lambda: [work(self._m, self._d) for work in works])
        for name, convert in self._converted.items():
            self._read_only[name].own.copy_(convert())
        self._current = True

    def step(self, count: int) -> None:
        self._apply_model_writes()
        self._park()
        time = self._state["time"]
        if time.writes != self._clock_writes:
            self._clock_writes = time.writes
            _copy_rows(time.own != self._clock.float(), time.own.double(), self._clock)
        for _ in range(count):
            self._graphs.run(mjw.step, partial(mjw.step, self._m, self._d))
            # An impact can peak and pass within one action, so every substep is read.
            if self._forces is not None:
                self._peak_force = torch.maximum(self._peak_force, self._forces.abs().amax(dim=1))
        self._clock += count * float(self._model.opt.timestep)
        time.own.copy_(self._clock)
        self._current = False
        self.refresh()

    def take_peak_force(self) -> Tensor:
        peak, self._peak_force = self._peak_force, torch.zeros_like(self._peak_force)
        return peak

    def problems(self) -> dict[str, Tensor]:
        """What MuJoCo would have warned of -> the rows."""
        found = {**self._bad, "qacc": (self._flags & int(mjw.OverflowType.BADQACC)).bool()}
        return {complaint(f"mjWARN_BAD{name.upper()}"): rows for name, rows in found.items()}

    def end(self, rows: Tensor) -> None:
        """Keep these rows as they are now: Warp and the task go on writing to the whole batch."""
        _copy_rows(rows, self._state_rows(), self._kept_state)
        _copy_rows(rows, self._flags, self._kept_flags)
        for name, field in self._parameters.items():
            if field.writes:
                _copy_rows(rows, field.own, self._kept_parameters[name])
        self._ended = self._ended | rows

    def selected(self) -> list[int]:
        return (self._live & ~self._ended).nonzero()[:, 0].tolist()

    def scene(self, row: int) -> tuple[Any, Any]:
        state, parameters = self._on_host(slice(row, row + 1))
        return computed_row(self._model, state[0], {name: values[0] for name, values in parameters.items()})

    def ended_data(self, row: int) -> Any:
        state, parameters = self._on_host(slice(row, row + 1))
        return ended_row(self._model, state[0], {name: values[0] for name, values in parameters.items()})

    def varied_parameters(self) -> dict[str, Array]:
        return varied_entries(self._model, self._on_host(slice(None))[1])

    def parameters(self) -> Mapping[str, Array]:
        return self._on_host(slice(None))[1] if self.written_fields() else {}

    def written_fields(self) -> list[str]:
        return [name for name, field in self._parameters.items() if field.writes]

    def checked_states(self) -> list[bytes]:
        """Each row's bytes, unless Warp has lost part of the physics of a row that counts."""
        flags = torch.where(self._ended, self._kept_flags, self._flags * self._live)
        refuse_overflow(int(np.bitwise_or.reduce(flags.numpy(force=True))), self._sizes)
        state, parameters = self._on_host(slice(None))
        refuse_lost_writes(self._model, self._m, parameters)
        return [state_bytes(self._model, state, parameters, row) for row in range(self.width)]

    def _on_host(self, rows: slice) -> tuple[Array, Mapping[str, Array]]:
        """The states and the written model fields of some rows: as they are, or as they ended."""

        def chosen(now: Tensor, kept: Tensor) -> Array:
            values = now[rows].clone()
            _copy_rows(self._ended[rows], kept[rows], values)
            return values.numpy(force=True)

        parameters = {}
        for name, field in self._parameters.items():
            if field.writes:
                values = chosen(field.own, self._kept_parameters[name])
                # An entry that the task left alone is the model's own number, and not its rounding to float32.
                left_alone = values == self._first_values[name].numpy(force=True)
                parameters[name] = np.where(left_alone, shared_value(self._model, name), values)
        return chosen(self._state_rows(), self._kept_state).astype(np.float64), parameters

    def _state_rows(self) -> Tensor:
        return torch.cat([each.own.reshape(self.width, -1) for each in self._state.values() if each.own.numel()], dim=1)

    def _park(self) -> None:
        """Warp checks only accelerations, so what MuJoCo checks before a step is checked here."""
        idle = ~self._live
        for name, rows in self._bad.items():
            values = self._state[name].own
            self._bad[name] = rows | _is_bad(values.clamp(*self._control_range) if name == "ctrl" else values)
            idle |= self._bad[name]
        for name, parked in self._parked.items():
            _copy_rows(idle, parked, self._state[name].own)

    def _data_tensor(self, name: str) -> Tensor:
        return fields.as_tensor(getattr(self._d, name), np.shape(getattr(self._template, name)))

    def _bind(self, name: str) -> None:
        if name in fields.MATRICES:
            self._converted[name] = partial(fields.rotation_matrices, self._data_tensor(fields.MATRICES[name]))
        elif name == "ncon":
            self._converted[name] = fields.ContactCounter(self._d)
        elif not self._warp_has(name):
            raise PolicyEvalError(f"MuJoCo Warp has no {name}. Read another field, or {USE_THE_CPU}.")
        values = self._converted[name]() if name in self._converted else self._data_tensor(name)
        self._read_only[name] = _Field(values[:, : self._own_readings] if name == "sensordata" else values)
        self._stage = max(self._stage, fields.stage_for(name, self._model, self._own_sensors))
        self._on_demand |= dict.fromkeys(fields.ON_DEMAND.get(name, ()))
        self._current = False

    def _warp_has(self, name: str) -> bool:
        array = getattr(self._d, name, None)
        if not isinstance(array, wp.array) or name.startswith(fields.NOT_COMPARABLE):
            return False
        return bool(wp.to_torch(array).numel() == self.width * np.size(getattr(self._template, name)))

    def _expand(self, name: str) -> None:
        shared = shared_value(self._model, name)
        if is_fixed(self._model, name) or not shared.size or not (name in fields.BATCHED or fields.is_cosmetic(name)):
            values = self.arrays.constant(shared).expand(self.width, *shared.shape)
            self._read_only[name] = _Field(values.clone() if shared.size <= _MOST_COPIED else values)
            return
        if name in fields.BATCHED:
            with building_on(self._device):
                for each in (name, *fields.CONSTANTS):
                    fields.widen(self._m, each, self.width)
                values = fields.as_tensor(fields.widen(self._m, name, self.width), shared.shape)
                self._graphs.forget()
        else:
            values = self.arrays.constant(shared).expand(self.width, *shared.shape).clone()
        self._parameters[name] = _Field(values)
        self._first_values[name], self._kept_parameters[name] = self.arrays.constant(shared), values.clone()

    def _apply_model_writes(self) -> None:
        for name, field in self._read_only.items():
            if field.writes and field.own.numel():
                if name in DATA_FIELDS or is_fixed(self._model, name):
                    raise not_writable(name)
                raise PolicyEvalError(
                    f"MuJoCo Warp has one {name} for all episodes. Set it in the model, or {USE_THE_CPU}."
                )
        written = [name for name, field in self._parameters.items() if field.newly_written() and name in fields.BATCHED]
        if any(not name.startswith("opt.") for name in written):
            self._graphs.run(fields.set_constants, partial(fields.set_constants, self._m, self._d))
        self._current &= not written


def _is_bad(values: Tensor) -> Tensor:
    return ~(values.abs() <= float(mujoco.mjMAXVAL)).all(dim=1)


def _copy_rows(rows: Tensor, source: Tensor, target: Tensor) -> None:
    """Indexing with a mask would wait for the device, to learn how many rows there are."""
    torch.where(rows.view(-1, *[1] * (target.ndim - 1)), source, target, out=target)
