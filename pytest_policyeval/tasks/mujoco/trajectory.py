"""What a MujocoTask declares for its metrics, read after each step. A task that declares nothing pays nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.metrics.trajectory import Route, Trajectory
from pytest_policyeval.tasks.margins import read_margins
from pytest_policyeval.tasks.protocol import named_values

from .engine import Engine
from .sim import Sim
from .task import MujocoTask, overrides

_NAMED, _PLAIN = ("stages", "safety_events"), ("vetoed", "colliding")
_ROUTE_KEYS = ("goal", "radius", "length", "turning")


class TrajectoryRecorder:
    """For one batch, from just after its reset."""

    def __init__(self, task: MujocoTask, sim: Sim, engine: Engine, tracked: tuple[str, int] | None) -> None:
        self._task, self._sim, self._engine, self._arrays = task, sim, engine, engine.arrays
        # Live views, which the engine keeps current from their first read on.
        point = None if tracked is None else getattr(sim, tracked[0])(tracked[1])
        self._tracked = None if point is None else (point.xpos, point.xmat if overrides(task, "route") else None)
        self._methods = [name for name in (*_NAMED, *_PLAIN) if overrides(task, name)]
        self._route = self._read_route() if overrides(task, "route") else None
        self._has_margins = overrides(task, "margins")
        self._margin_count: int | None = None
        # By field of Trajectory, and by name within it where it has names.
        self._series: dict[tuple[str, str | None], list[Any]] = {}
        self._stacked: dict[tuple[str, str | None], Array] = {}
        self._names: dict[str, list[str | None]] = {}
        self._read_place()

    def read(self) -> tuple[Any, ...]:
        """Returns the margins, which may not be finite."""
        self._read_place()
        if self._task.robot is not None:
            self._add("contact_forces", None, self._arrays.doubles(self._engine.take_peak_force()))
        for method in self._methods:
            value = getattr(self._task, method)(self._sim)
            values: Mapping[Any, Any] = named_values(value, method) if method in _NAMED else {None: value}
            if self._names.setdefault(method, list(values)) != list(values):
                raise PolicyEvalError(
                    f"{method}() returned {choices(values)} at step {self._sim.step}, and other names before."
                )
            for name, flags in values.items():
                self._add(method, name, self._flags(flags, method, name))
        return self._read_margins() if self._has_margins else ()

    def _read_margins(self) -> tuple[Any, ...]:
        margins = read_margins(self._task.margins(self._sim), (self._sim.batch,), self._margin_count)
        self._margin_count = len(margins)
        copies = tuple(map(self._arrays.doubles, margins.values()))
        for field, values in zip(margins, copies, strict=True):
            self._add(field, None, values)
        return copies

    def step_bytes(self) -> dict[str, int]:
        """By series: what the batch keeps of one step."""
        return {f"{field} {name or ''}".strip(): values[0].nbytes for (field, name), values in self._series.items()}

    def trajectory(self, row: int, steps: int) -> Trajectory:
        for key in list(self._series):
            self._stacked[key] = self._arrays.stack_on_host(self._series.pop(key))
        fields: dict[str, Any] = {method: {} for method in self._methods if method in _NAMED}
        for (field, name), values in self._stacked.items():
            own = values[: steps + (field in ("positions", "headings")), row]
            fields[field] = own if name is None else {**fields[field], name: own}
        if (route := self._route) is not None:
            turning = float(route["turning"][row]) if "turning" in route else None
            fields["route"] = Route(
                route["goal"][row], float(route["radius"][row]), float(route["length"][row]), turning
            )
        return Trajectory(**fields)

    def _add(self, field: str, name: str | None, values: Any) -> None:
        self._series.setdefault((field, name), []).append(values)

    def _read_place(self) -> None:
        if self._tracked is not None:
            self._engine.refresh()
            position, turn = self._tracked
            self._add("positions", None, self._arrays.doubles(position))
            if turn is not None:
                self._add("headings", None, self._arrays.doubles(self._arrays.xp.atan2(turn[:, 3], turn[:, 0])))

    def _flags(self, value: Any, method: str, name: str | None) -> Any:
        flags = self._arrays.copy(value)
        if flags.dtype != self._arrays.xp.bool or flags.shape != (self._sim.batch,):
            what = f"{method}()" if name is None else f"{method}()[{name!r}]"
            raise PolicyEvalError(
                f"{what} is {flags.dtype} of shape {tuple(flags.shape)}, but must be a boolean for each episode: "
                f"shape ({self._sim.batch},)."
            )
        return flags

    def _read_route(self) -> dict[str, Array]:
        if self._tracked is None:
            raise PolicyEvalError("route() needs tracked: the site or body that should reach the goal.")
        route, width = named_values(self._task.route(self._sim), "route"), self._sim.batch
        if not set(_ROUTE_KEYS[:3]) <= set(route) <= set(_ROUTE_KEYS):
            raise PolicyEvalError(
                f"route() returned {choices(route)}. It must give goal, radius, length and perhaps turning."
            )
        values = {}
        for key, given in route.items():
            value = self._arrays.on_host(given)
            shape = (width, 2) if key == "goal" else (width,)
            if np.shape(value) not in (shape, shape[1:]) or not np.isfinite(value).all():
                raise PolicyEvalError(f"route()[{key!r}] must be finite and of shape {shape}, not {np.shape(value)}.")
            values[key] = np.array(np.broadcast_to(value, shape), float)
        if (values["length"] <= 0).any():
            raise PolicyEvalError(
                "route()['length'] must be above 0 in every episode: it is the shortest path, in metres."
            )
        return values
