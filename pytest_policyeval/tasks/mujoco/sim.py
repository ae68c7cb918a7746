"""The `sim` object that a MujocoTask's methods are given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.validation import MAX_PIXELS_ACROSS, whole_number
from pytest_policyeval.tasks.conditions.batch import as_array
from pytest_policyeval.tasks.mujoco_common.opengl import working_backend
from pytest_policyeval.tasks.mujoco_common.renderer import Renderer, named_camera
from pytest_policyeval.tasks.protocol import BatchRows

from .engine import TaskEngine, not_writable
from .named_views import NamedViews, did_you_mean
from .peaks import Peaks
from .rng import EpisodeRng

_FIELDS = DATA_FIELDS | MODEL_FIELDS
# These are one live array for a whole batch, and reading them computes nothing, so they are looked
# up only once.
_STATE_FIELDS = frozenset(("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat"))
_OBJECT_KINDS = frozenset(
    ("actuator", "body", "camera", "equality", "geom", "joint", "light", "material", "pair", "sensor", "site", "tendon")
)


@dataclass(frozen=True)
class SharedModel:
    """The model and caches that all batches of a task share."""

    model: Any
    views: NamedViews
    dt: float
    split: str | None
    # By (width, height).
    renderers: dict[tuple[int, int], Renderer] = field(default_factory=dict)


class _Fields:
    """An object whose attributes are arrays. Assigning to one writes into it, as on an `MjData`."""

    _engine: TaskEngine

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        target = getattr(self, name)
        arrays = self._engine.arrays
        if not arrays.is_writable(target):
            raise not_writable(name)
        value = arrays.adopt(value)
        # body.mass = sim.rng.uniform(1, 2) means one mass for each episode.
        if value.ndim == 1 and target.shape == (len(value), 1):
            value = value[:, None]
        target[...] = value


class Sim(_Fields):
    """A batch of simulations, with the fields and named views of `MjData` and `MjModel` behind a batch axis.

    Whatever is read is that row's own, and current. The arrays are live: copy one to keep its
    present value.
    """

    #: Rows in the batch.
    batch: int
    #: Seconds for each action.
    dt: float
    #: Actions that have been simulated: 0 in `reset` and the first `act`, 1 in the first `endings`.
    step: int
    #: The name of the split that is running, or None.
    split: str | None
    #: Each row's episode seed.
    seeds: tuple[int, ...]
    #: Each condition's value in each row, by name. Text comes as a numpy array.
    conditions: Mapping[str, Any]
    #: The policy's newest action, for observations. Under a delay, `act` gets an older one. It starts as zeros.
    last_action: Any
    #: Random numbers, with a row for each episode from that episode's seed.
    rng: EpisodeRng
    #: The Array API namespace of the arrays.
    xp: Any
    _shared: SharedModel
    _peaks: Peaks
    _read_model: bool
    _numbers: Array
    _read_numbers: bool

    def __init__(self, shared: SharedModel, engine: TaskEngine, rows: BatchRows) -> None:
        seeds = rows.seeds
        numbers = np.array(rows.numbers)
        numbers.flags.writeable = False
        # A plain assignment would be taken for a write to a MuJoCo field.
        vars(self).update(
            batch=len(seeds),
            dt=shared.dt,
            step=0,
            split=shared.split,
            seeds=tuple(seeds),
            conditions=rows.conditions.for_task(partial(as_array, numbers=engine.arrays.adopt)),
            rng=EpisodeRng(seeds, engine.arrays),
            xp=engine.arrays.xp,
            _shared=shared,
            _engine=engine,
            _peaks=Peaks(engine.arrays, len(seeds)),
            _read_model=False,
            _numbers=numbers,
            _read_numbers=False,
        )

    @property
    def model(self) -> Any:
        """The `MjModel` that all episodes start from. It is for reading."""
        vars(self)["_read_model"] = True
        return self._shared.model

    @property
    def numbers(self) -> Array:
        """Each row's episode number, as a numpy array. `bank[sim.numbers % len(bank)]` reads stored starts."""
        vars(self)["_read_numbers"] = True
        return self._numbers

    @property
    def opt(self) -> Any:
        """Each episode's physics options, as in `sim.opt.gravity`."""
        return _Options(self._engine)

    def asarray(self, values: Any, dtype: Any = None) -> Any:
        """Return constants as an array that can be combined with `sim`'s fields on any engine.

        Args:
            values: numbers, a list of them, or an array.
            dtype: the type of the result, if it should not be inferred.
        """
        return self._engine.arrays.constant(values, dtype)

    def peak(self, name: str, values: Any) -> None:
        """Make the signal `name` the largest of these values over each action. Call it in `substep`.

        Args:
            name: the signal's name, which rules read as `episode.trace[name]`.
            values: a row for each episode. Each column has a peak of its own.
        """
        self._peaks.add(name, values)

    def render(self, camera: str | int | None, *, width: int, height: int, depth: bool = False) -> Any:
        """Render a picture of each episode.

        Args:
            camera: the name or index of one of the model's cameras, or None for the default view.
            width: the picture's width in pixels.
            height: the picture's height in pixels.
            depth: whether to return depth instead of colour.

        Returns:
            RGB bytes of shape `(batch, height, width, 3)`, or depth in metres of shape
            `(batch, height, width)`.
        """
        size = (
            whole_number(width, "width", 1, MAX_PIXELS_ACROSS),
            whole_number(height, "height", 1, MAX_PIXELS_ACROSS),
        )
        view = named_camera(self._shared.model, camera)
        renderers = self._shared.renderers
        if size not in renderers:
            renderers[size] = Renderer(self._shared.model, *size, working_backend())
        # Reading a pose makes the engine keep the poses current.
        self._engine.field("geom_xpos")
        pictures: Any
        if depth:
            pictures = np.zeros((self.batch, height, width), np.float32)
        else:
            pictures = np.zeros((self.batch, height, width, 3), np.uint8)
        for row in self._engine.selected():
            pictures[row] = renderers[size].picture(*self._engine.scene(row), view, depth)
        return self._engine.arrays.adopt(pictures)

    def __getattr__(self, name: str) -> Any:
        if name in _FIELDS:
            values = self._engine.field(name)
            if name in _STATE_FIELDS:
                vars(self)[name] = values
            return values
        if name in _OBJECT_KINDS:
            views = vars(self)[name] = cache(partial(_NamedView, self._engine, self._shared.views, name))
            return views
        raise AttributeError(f"sim has no field {name!r}{did_you_mean(name, [*_FIELDS, *_OBJECT_KINDS, *vars(self)])}")


class _Options(_Fields):
    """The physics options of each episode: `sim.opt`."""

    def __init__(self, engine: TaskEngine) -> None:
        vars(self)["_engine"] = engine

    def __getattr__(self, name: str) -> Any:
        if f"opt.{name}" not in MODEL_FIELDS:
            options = [known.removeprefix("opt.") for known in MODEL_FIELDS if known.startswith("opt.")]
            raise AttributeError(f"sim.opt has no field {name!r}{did_you_mean(name, options)}")
        return self._engine.field(f"opt.{name}")


class _NamedView(_Fields):
    """The fields of one object in each episode, such as `sim.body("pole")`."""

    def __init__(self, engine: TaskEngine, views: NamedViews, kind: str, key: str | int) -> None:
        vars(self).update(_engine=engine, _views=views, _kind=kind, _key=key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        engine = self._engine
        field_name, start, template = self._views.find(self._kind, self._key, name)
        if field_name is None:
            if isinstance(template, np.ndarray):
                return engine.arrays.constant(np.empty((engine.width, *template.shape)))
            return template
        flat = engine.field(field_name).reshape(engine.width, -1)
        values = flat[:, start : start + template.size].reshape(engine.width, *template.shape)
        if field_name in _STATE_FIELDS:
            vars(self)[name] = values
        return values


def count_step(sim: Sim) -> None:
    """Add one to `sim.step`, which tasks can only read."""
    vars(sim)["step"] += 1


def peaks_of(sim: Sim) -> Peaks:
    """Return what the task has given to `sim.peak`."""
    return sim._peaks


def set_last_action(sim: Sim, action: Any) -> None:
    """Set `sim.last_action`, which tasks can only read."""
    vars(sim)["last_action"] = action


def has_read_numbers(sim: Sim) -> bool:
    """Return whether the task has read `sim.numbers`, and so may run its starts in a fixed order."""
    return sim._read_numbers


def has_read_model(sim: Sim) -> bool:
    """Return whether the task has read `sim.model`, and so could have written to it."""
    return sim._read_model
