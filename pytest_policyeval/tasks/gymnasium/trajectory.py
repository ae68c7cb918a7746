"""What a GymTask declares for its metrics, read from one environment."""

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

from .task import GymTask


class GymTrajectoryRecorder:
    def __init__(self, task: GymTask, core: Any, data: Any, info: Mapping[str, Any]) -> None:
        self._core, self._data, self._tracked = core, data, task._tracked
        self._callbacks = {name: callback for name, callback in task._flags.items() if callback is not None}
        self._flags: dict[str, list[Any]] = {name: [] for name in self._callbacks}
        self._read_margins = task._margins
        self._margins: dict[str, list[float]] = {}
        #: Whether the last step's margins were not all finite.
        self.broken_margin = False
        if isinstance(self._tracked, str):
            if data is None:
                raise PolicyEvalError(
                    "tracked names a site or body, but the environment has no MuJoCo model. Give a function."
                )
            from pytest_policyeval.tasks.mujoco_common.poses import tracked_point

            self._point, self._scratch = tracked_point(data.model, self._tracked), type(data)(data.model)
        self._positions = [] if self._tracked is None else [self._position(info)]

    def read(self, info: Mapping[str, Any]) -> None:
        if self._tracked is not None:
            self._positions.append(self._position(info))
        if self._read_margins is not None:
            margins = read_margins(self._read_margins(self._core, info), (), len(self._margins) or None)
            for field, margin in margins.items():
                self._margins.setdefault(field, []).append(float(margin))
            self.broken_margin = not all(map(math.isfinite, margins.values()))
        for method, callback in self._callbacks.items():
            value = callback(self._core, info)
            flags: dict[str, Any] = {"": value} if method == "vetoed" else dict(named_values(value, method))
            if not all(np.shape(flag) == () and flag in (0, 1) for flag in flags.values()):
                raise PolicyEvalError(f"{method} must give True or False, not {value!r}. Write a comparison.")
            if self._flags[method] and list(flags) != list(self._flags[method][0]):
                raise PolicyEvalError(f"{method} must give the same names at every step.")
            self._flags[method].append(flags)

    def _position(self, info: Mapping[str, Any]) -> Array:
        if callable(self._tracked):
            position = np.array(self._tracked(self._core, info), float)
            if position.shape not in ((2,), (3,)):
                raise PolicyEvalError(f"tracked must give a position of shape (2,) or (3,), not {position.shape}.")
            return position
        import mujoco

        # The environment's own positions lag by a substep, and updating them could change its observations.
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            setattr(self._scratch, name, getattr(self._data, name))
        mujoco.mj_kinematics(self._data.model, self._scratch)
        return np.array(getattr(self._scratch, self._point[0])(self._point[1]).xpos)

    def step_bytes(self) -> dict[str, int]:
        series: dict[str, list[Any]] = {"positions": self._positions, **self._margins, **self._flags}
        return {name: sys.getsizeof(steps[-1]) for name, steps in series.items() if steps}

    def trajectory(self) -> Trajectory:
        fields: dict[str, Any] = {"positions": np.array(self._positions) if self._positions else None}
        fields |= {field: np.array(values) for field, values in self._margins.items()}
        for method, steps in self._flags.items():
            series = {name: np.array([step[name] for step in steps], bool) for name in (steps[0] if steps else ())}
            fields[method] = series.get("") if method == "vetoed" else series
        return Trajectory(**fields)
