"""`sim`: what a MujocoTask's methods are handed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from pytest_policyeval.base.validation import MAX_PIXELS_ACROSS, whole_number
from pytest_policyeval.tasks.mujoco_common.opengl import working_backend
from pytest_policyeval.tasks.mujoco_common.renderer import Renderer, named_camera

from .engine import Engine, not_writable
from .model import NamedViews, did_you_mean
from .rng import EpisodeRng

_FIELDS = DATA_FIELDS | MODEL_FIELDS
# These are one live array for a whole batch, and reading them computes nothing, so they are looked up only once.
_STATE = frozenset(("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat"))
_KINDS = frozenset(
    ("actuator", "body", "camera", "equality", "geom", "joint", "light", "material", "pair", "sensor", "site", "tendon")
)


@dataclass(frozen=True)
class SharedModel:
    """What all the batches of a task share."""

    model: Any
    places: NamedViews
    dt: float
    split: str | None
    # By (width, height).
    renderers: dict[tuple[int, int], Renderer] = field(default_factory=dict)


class _Fields:
    """Attributes are arrays. Assigning to one writes into it, as it does on an `MjData`."""

    _engine: Engine

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        target, arrays = getattr(self, name), self._engine.arrays
        if not arrays.is_writable(target):
            raise not_writable(name)
        value = arrays.adopt(value)
        # body.mass = sim.rng.uniform(1, 2) means one mass for each episode.
        if value.ndim == 1 and target.shape == (len(value), 1):
            value = value[:, None]
        target[...] = value


class Sim(_Fields):
    """A batch of simulations, with the fields and named views of `MjData` and `MjModel` behind a batch axis.

    Whatever is read is that row's own, and current. The arrays are live: copy one to keep its present value.
    """

    #: Rows in the batch.
    batch: int
    #: Seconds for each action.
    dt: float
    #: Actions that have been simulated: 0 in `reset` and the first `act`, 1 in the first `endings`.
    step: int
    split: str | None
    #: Each row's episode seed.
    seeds: tuple[int, ...]
    rng: EpisodeRng
    #: The Array API namespace of the arrays.
    xp: Any
    _stage: SharedModel
    _lent_model: bool

    def __init__(self, stage: SharedModel, engine: Engine, seeds: Sequence[int]) -> None:
        vars(self).update(batch=len(seeds), dt=stage.dt, step=0, split=stage.split, seeds=tuple(seeds))
        vars(self).update(rng=EpisodeRng(seeds, engine.arrays), xp=engine.arrays.xp)
        vars(self).update(_stage=stage, _engine=engine, _lent_model=False)

    @property
    def model(self) -> Any:
        """The `MjModel` that all episodes start from. It is for reading."""
        vars(self)["_lent_model"] = True
        return self._stage.model

    @property
    def opt(self) -> Any:
        """Each episode's physics options, as in `sim.opt.gravity`."""
        return _Options(self._engine)

    def asarray(self, values: Any, dtype: Any = None) -> Any:
        """Constants as an array of the kind that `sim`'s fields are."""
        return self._engine.arrays.constant(values, dtype)

    def render(self, camera: str | int | None, *, width: int, height: int, depth: bool = False) -> Any:
        """Each episode's picture: `(batch, height, width, 3)` bytes, or `(batch, height, width)` metres of depth."""
        size = (
            whole_number(width, "width", 1, MAX_PIXELS_ACROSS),
            whole_number(height, "height", 1, MAX_PIXELS_ACROSS),
        )
        view, renderers = named_camera(self._stage.model, camera), self._stage.renderers
        if size not in renderers:
            renderers[size] = Renderer(self._stage.model, *size, working_backend())
        self._engine.field("geom_xpos")
        pictures = np.zeros(
            (self.batch, height, width) if depth else (self.batch, height, width, 3), "f4" if depth else "u1"
        )
        for row in self._engine.selected():
            pictures[row] = renderers[size].picture(*self._engine.scene(row), view, depth)
        return self._engine.arrays.adopt(pictures)

    def __getattr__(self, name: str) -> Any:
        if name in _FIELDS:
            values = self._engine.field(name)
            if name in _STATE:
                vars(self)[name] = values
            return values
        if name in _KINDS:
            views = vars(self)[name] = cache(partial(_Named, self._engine, self._stage.places, name))
            return views
        raise AttributeError(f"sim has no field {name!r}{did_you_mean(name, [*_FIELDS, *_KINDS, *vars(self)])}")


class _Options(_Fields):
    def __init__(self, engine: Engine) -> None:
        vars(self)["_engine"] = engine

    def __getattr__(self, name: str) -> Any:
        if f"opt.{name}" not in MODEL_FIELDS:
            options = [known[4:] for known in MODEL_FIELDS if known.startswith("opt.")]
            raise AttributeError(f"sim.opt has no field {name!r}{did_you_mean(name, options)}")
        return self._engine.field(f"opt.{name}")


class _Named(_Fields):
    def __init__(self, engine: Engine, places: NamedViews, kind: str, key: str | int) -> None:
        vars(self).update(_engine=engine, _where=(places, kind, key))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        engine, (places, kind, key) = self._engine, self._where
        owner, start, part = places.find(kind, key, name)
        if owner is None:
            is_array = isinstance(part, np.ndarray)
            return engine.arrays.constant(np.empty((engine.width, *part.shape))) if is_array else part
        flat = engine.field(owner).reshape(engine.width, -1)
        values = flat[:, start : start + part.size].reshape(engine.width, *part.shape)
        if owner in _STATE:
            vars(self)[name] = values
        return values
