"""Records the series that a GymTask declares for its metrics."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.metrics.trajectory import Trajectory
from pytest_policyeval.tasks.margins import read_margins
from pytest_policyeval.tasks.protocol import named_values

from .task import GymOptions

# The key of `vetoed`, which is a single flag and not a dict of them.
_UNNAMED = ""


class GymTrajectoryRecorder:
    """Records one episode of one environment, from just after its reset."""

    def __init__(self, options: GymOptions, core: Any, data: Any, info: Mapping[str, Any]) -> None:
        self._core = core
        self._data = data
        self._tracked = options.tracked
        self._flag_callbacks = options.flag_callbacks
        self._margins_callback = options.margins
        self._flags: dict[str, list[dict[str, bool]]] = {name: [] for name in options.flag_callbacks}
        self._margins: dict[str, list[float]] = {}
        self._positions: list[Array] = []
        #: Whether a margin of the last step was not finite.
        self.broken_margin = False
        if isinstance(self._tracked, str):
            if data is None:
                raise PolicyEvalError(
                    "tracked names a site or body, but the environment has no MuJoCo model. Give a function."
                )
            from pytest_policyeval.tasks.mujoco_common.poses import tracked_point

            self._point = tracked_point(data.model, self._tracked)
            self._scratch = type(data)(data.model)
        if self._tracked is not None:
            self._positions.append(self._position(info))

    def read(self, info: Mapping[str, Any]) -> None:
        """Record the step that has just been taken."""
        if self._tracked is not None:
            self._positions.append(self._position(info))
        if self._margins_callback is not None:
            self._record_margins(self._margins_callback(self._core, info))
        for name, callback in self._flag_callbacks.items():
            self._record_flags(name, callback(self._core, info))

    def _record_margins(self, value: Any) -> None:
        margins = read_margins(value, (), len(self._margins) or None)
        for field, margin in margins.items():
            self._margins.setdefault(field, []).append(float(margin))
        self.broken_margin = not all(map(math.isfinite, margins.values()))

    def _record_flags(self, callback: str, value: Any) -> None:
        flags: Mapping[str, Any]
        if callback == "vetoed":
            flags = {_UNNAMED: value}
        else:
            flags = named_values(value, callback)
        if not all(np.shape(flag) == () and flag in (0, 1) for flag in flags.values()):
            raise PolicyEvalError(f"{callback} must give True or False, not {value!r}. Write a comparison.")
        steps = self._flags[callback]
        if steps and list(flags) != list(steps[0]):
            raise PolicyEvalError(f"{callback} must give the same names at every step.")
        # A flag may be an array or a tensor that the environment overwrites in its next step.
        steps.append({name: bool(flag) for name, flag in flags.items()})

    def _position(self, info: Mapping[str, Any]) -> Array:
        if callable(self._tracked):
            position = np.array(self._tracked(self._core, info), float)
            if position.shape not in ((2,), (3,)):
                raise PolicyEvalError(f"tracked must give a position of shape (2,) or (3,), not {position.shape}.")
            return position
        import mujoco

        # The environment's own positions lag by a substep, and updating them could change its
        # observations.
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            setattr(self._scratch, name, getattr(self._data, name))
        mujoco.mj_kinematics(self._data.model, self._scratch)
        view = getattr(self._scratch, self._point.kind)(self._point.id)
        return np.array(view.xpos)

    def step_bytes(self) -> dict[str, int]:
        """Return the bytes that each series keeps of one step."""
        series: dict[str, list[Any]] = {"positions": self._positions, **self._margins, **self._flags}
        return {name: sys.getsizeof(steps[-1]) for name, steps in series.items() if steps}

    def trajectory(self) -> Trajectory:
        """Return everything that has been recorded."""
        fields: dict[str, Any] = {field: np.array(values) for field, values in self._margins.items()}
        if self._positions:
            fields["positions"] = np.array(self._positions)
        for callback, steps in self._flags.items():
            series = {}
            if steps:
                series = {name: np.array([step[name] for step in steps], bool) for name in steps[0]}
            if callback == "vetoed":
                fields[callback] = series.get(_UNNAMED)
            else:
                fields[callback] = series
        return Trajectory(**fields)
