"""Keeps track of which rows run, have diverged or have ended, with kernels that replay as graphs."""

from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp
from torch import Tensor

from pytest_policyeval.tasks.mujoco.fields import control_range
from pytest_policyeval.tasks.mujoco_common.health import complaint

from . import kernels
from .fields import STATE
from .runtime import Graphs

# MuJoCo checks these before a step. Warp checks only accelerations.
_CHECKED = ("qpos", "qvel", "ctrl")
_POSE = ("qpos", "qvel", "mocap_pos", "mocap_quat")


class RowKeeper:
    """Holds idle rows still, and saves each row as it ends.

    Warp steps every row, and all rows share one list of contacts. A row that was left to fall over
    could fill that list.

    Args:
        model: the `MjModel` that every row starts from.
        data: Warp's data.
        graphs: what runs the kernels.
    """

    def __init__(self, model: Any, data: Any, graphs: Graphs) -> None:
        self._graphs = graphs
        self._width = data.nworld
        state = {name: wp.to_torch(getattr(data, name)) for name in STATE}
        # Each field of the state that is not empty, as (rows, numbers).
        self._state = {name: values.view(self._width, -1) for name, values in state.items() if values.numel()}
        self._flags: Tensor = wp.to_torch(data.overflow)
        device = self._flags.device
        #: The rows that still count.
        self.live = torch.ones(self._width, dtype=torch.bool, device=device)
        #: The rows that have been saved.
        self.ended = ~self.live
        self._ending = ~self.live
        self._idle = ~self.live
        # For each checked field, the rows in which it has been huge or not finite.
        self._bad = {name: ~self.live for name in _CHECKED if name in self._state}
        self._ranges = {name: torch.tensor(_range(model, name), device=device) for name in self._bad}
        self._parked = {name: values.clone() for name, values in self._state.items() if name != "time"}
        self._kept = {name: values.clone() for name, values in self._state.items()}
        self._kept_flags = self._flags.clone()

    def begin(self) -> None:
        """Start a batch from the present state."""
        self.live.fill_(True)
        for rows in (self.ended, *self._bad.values()):
            rows.fill_(False)
        for name, parked in self._parked.items():
            parked.copy_(self._state[name])

    def park_at_present_pose(self) -> None:
        """Choose each healthy row's present pose as the one at which it is held after it ends."""
        healthy = torch.ones_like(self.live)
        for name in self._state.keys() & {"qpos", "qvel"}:
            healthy &= (self._state[name].abs() <= float(mujoco.mjMAXVAL)).all(dim=1)
        for name in self._parked.keys() & _POSE:
            copy_rows(healthy, self._state[name], self._parked[name])

    def park(self) -> None:
        """Note the rows that have diverged, and put those and the ended ones back at their parked state."""
        self._graphs.run("park", self._launch_park)

    def end(self, rows: Tensor) -> None:
        """Save these rows as they are now."""
        self._ending.copy_(rows)
        self._graphs.run("end", self._launch_end)

    def problems(self) -> dict[str, Tensor]:
        """Return each warning that MuJoCo would have given, with the rows that it is about until the next step."""
        found = {**self._bad, "qacc": (self._flags & int(mjw.OverflowType.BADQACC)).bool()}
        return {complaint(f"mjWARN_BAD{name.upper()}"): rows for name, rows in found.items()}

    def overflows(self) -> int:
        """Return Warp's flags for all the rows that count or have counted. This waits for the device."""
        flags = torch.where(self.ended, self._kept_flags, self._flags * self.live)
        return int(np.bitwise_or.reduce(flags.numpy(force=True)))

    def states(self, rows: slice) -> Tensor:
        """Return some rows' states as they are now or as they ended, laid out as by `mj_getState`."""
        now, kept = (torch.cat([each[rows] for each in part.values()], dim=1) for part in (self._state, self._kept))
        return torch.where(self.ended[rows, None], kept, now)

    def _launch_park(self) -> None:
        _launch(kernels.invert, self._width, self.live, self._idle)
        for name, bad in self._bad.items():
            values = self._state[name]
            _launch(kernels.mark_bad_rows, tuple(values.shape), values, self._ranges[name], bad)
            _launch(kernels.add_rows, self._width, bad, self._idle)
        for name, parked in self._parked.items():
            _launch_copy(self._idle, parked, self._state[name])

    def _launch_end(self) -> None:
        for name, kept in self._kept.items():
            _launch_copy(self._ending, self._state[name], kept)
        _launch_copy(self._ending, self._flags[:, None], self._kept_flags[:, None])
        _launch(kernels.add_rows, self._width, self._ending, self.ended)


def copy_rows(rows: Tensor, source: Tensor, target: Tensor) -> None:
    """Copy the masked rows. Indexing with the mask would wait for the device, to count them."""
    torch.where(rows.view(-1, *[1] * (target.ndim - 1)), source, target, out=target)


def _range(model: Any, name: str) -> Any:
    """Return the lowest and the highest values to which MuJoCo clamps a field before it checks it."""
    if name == "ctrl":
        return np.array(control_range(model), np.float32)
    size = model.nq if name == "qpos" else model.nv
    return np.array([[-np.inf] * size, [np.inf] * size], np.float32)


def _launch(kernel: Any, threads: int | tuple[int, ...], *tensors: Tensor) -> None:
    wp.launch(kernel, dim=threads, inputs=[wp.from_torch(tensor) for tensor in tensors])


def _launch_copy(rows: Tensor, source: Tensor, target: Tensor) -> None:
    # As bytes, one kernel serves every type.
    source, target = source.view(torch.uint8), target.view(torch.uint8)
    _launch(kernels.copy_rows, tuple(source.shape), rows, source, target)
