"""Records the series that a MujocoTask declares for its metrics. Undeclared series cost nothing."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.metrics.trajectory import Route, Trajectory
from pytest_policyeval.tasks.margins import read_margins
from pytest_policyeval.tasks.mujoco_common.poses import TrackedPoint
from pytest_policyeval.tasks.protocol import named_values

from .engine import Engine
from .hardware.meter import HardwareMeter
from .sim import Sim
from .task import MujocoTask, overrides

# These methods return a dict of boolean arrays.
_NAMED_FLAGS = ("stages", "safety_events")
# These return one boolean array.
_SINGLE_FLAGS = ("vetoed", "colliding")
# These series also have a value from before the first step.
_WITH_START = ("positions", "headings")
_REQUIRED_ROUTE_KEYS = {"goal", "radius", "length"}
_ROUTE_KEYS = _REQUIRED_ROUTE_KEYS | {"turning"}


class _SeriesName(NamedTuple):
    """Names a series: a field of `Trajectory`, and the name within it if that field is a dict."""

    field: str
    name: str | None


class TrajectoryRecorder:
    """Records one batch, from just after its reset."""

    def __init__(
        self, task: MujocoTask, sim: Sim, engine: Engine, tracked: TrackedPoint | None, meter: HardwareMeter | None
    ) -> None:
        self._task = task
        self._meter = meter
        self._sim = sim
        self._engine = engine
        self._arrays = engine.arrays
        # These are live views, which the engine keeps current from their first read on.
        self._position = None
        self._rotation = None
        if tracked is not None:
            point = getattr(sim, tracked.kind)(tracked.id)
            self._position = point.xpos
            if overrides(task, "route"):
                self._rotation = point.xmat
        self._flag_methods = [name for name in (*_NAMED_FLAGS, *_SINGLE_FLAGS) if overrides(task, name)]
        self._route = None
        if overrides(task, "route"):
            self._route = self._read_route()
        self._has_margins = overrides(task, "margins")
        self._margin_count: int | None = None
        self._series: defaultdict[_SeriesName, list[Any]] = defaultdict(list)
        self._stacked: dict[_SeriesName, Array] = {}
        # The names that each method returned on the first step.
        self._names: dict[str, list[str]] = {}
        self._read_pose()

    def read(self) -> tuple[Any, ...]:
        """Record the step that has just been taken. Return its margins, which may not be finite."""
        self._read_pose()
        if self._task.robot is not None:
            self._add("contact_forces", None, self._arrays.doubles(self._engine.take_peak_force()))
        if self._meter is not None:
            self._meter.end_action()
        for method in self._flag_methods:
            self._read_flags(method)
        if self._has_margins:
            return self._read_margins()
        return ()

    def _read_flags(self, method: str) -> None:
        returned = getattr(self._task, method)(self._sim)
        if method in _SINGLE_FLAGS:
            self._add(method, None, self._checked_flags(returned, method, None))
            return
        named = named_values(returned, method)
        first_names = self._names.setdefault(method, list(named))
        if list(named) != first_names:
            raise PolicyEvalError(
                f"{method}() returned {choices(named)} at step {self._sim.step}, and other names before."
            )
        for name, flags in named.items():
            self._add(method, name, self._checked_flags(flags, method, name))

    def _read_margins(self) -> tuple[Any, ...]:
        margins = read_margins(self._task.margins(self._sim), (self._sim.batch,), self._margin_count)
        self._margin_count = len(margins)
        copies = tuple(map(self._arrays.doubles, margins.values()))
        for field, values in zip(margins, copies, strict=True):
            self._add(field, None, values)
        return copies

    def step_bytes(self) -> dict[str, int]:
        """Return the bytes that each series keeps of one step of the batch."""
        sizes = {}
        for key, steps in self._series.items():
            label = f"{key.field} {key.name or ''}".strip()
            sizes[label] = steps[0].nbytes
        if self._meter is not None:
            sizes["hardware=True"] = self._meter.step_bytes()
        return sizes

    def trajectory(self, row: int, steps: int) -> Trajectory:
        """Return the first `steps` steps of one row. Call it only when every row has ended."""
        for key in list(self._series):
            self._stacked[key] = self._arrays.stack_on_host(self._series.pop(key))
        fields: dict[str, Any] = {method: {} for method in self._flag_methods if method in _NAMED_FLAGS}
        for key, values in self._stacked.items():
            if key.field in _WITH_START:
                fields[key.field] = values[: steps + 1, row]
            elif key.name is None:
                fields[key.field] = values[:steps, row]
            else:
                fields[key.field][key.name] = values[:steps, row]
        if self._meter is not None:
            fields["hardware"] = self._meter.series(row, steps)
        if self._route is not None:
            fields["route"] = _route_of_row(self._route, row)
        return Trajectory(**fields)

    def _add(self, field: str, name: str | None, values: Any) -> None:
        self._series[_SeriesName(field, name)].append(values)

    def _read_pose(self) -> None:
        if self._position is None:
            return
        self._engine.refresh()
        self._add("positions", None, self._arrays.doubles(self._position))
        if self._rotation is not None:
            # Entries 0 and 3 of the rotation matrix are the x and y of the point's x axis.
            heading = self._arrays.xp.atan2(self._rotation[:, 3], self._rotation[:, 0])
            self._add("headings", None, self._arrays.doubles(heading))

    def _checked_flags(self, value: Any, method: str, name: str | None) -> Any:
        flags = self._arrays.copy(value)
        if flags.dtype != self._arrays.xp.bool or flags.shape != (self._sim.batch,):
            what = f"{method}()"
            if name is not None:
                what += f"[{name!r}]"
            raise PolicyEvalError(
                f"{what} is {flags.dtype} of shape {tuple(flags.shape)}, but must be a boolean for each episode: "
                f"shape ({self._sim.batch},)."
            )
        return flags

    def _read_route(self) -> dict[str, Array]:
        if self._position is None:
            raise PolicyEvalError("route() needs tracked: the site or body that should reach the goal.")
        route = named_values(self._task.route(self._sim), "route")
        width = self._sim.batch
        if not _REQUIRED_ROUTE_KEYS <= set(route) <= _ROUTE_KEYS:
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


def _route_of_row(route: Mapping[str, Array], row: int) -> Route:
    turning = None
    if "turning" in route:
        turning = float(route["turning"][row])
    return Route(
        goal=route["goal"][row],
        radius=float(route["radius"][row]),
        length=float(route["length"][row]),
        turning=turning,
    )
