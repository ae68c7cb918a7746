"""Holds MuJoCo Warp's arrays and captured graphs, which all batches of a simulation share."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp

from pytest_policyeval.tasks.mujoco.fields import field_owner

from .fields import Work
from .rows import RowKeeper
from .runtime import Graphs, building_on
from .unsupported import put_model


class Worlds:
    """One of Warp's worlds for each row.

    A graph holds the addresses of its arrays. So no array is ever freed: `reset` writes their first
    values back, and each graph is captured only once.

    Args:
        model: the `MjModel` that every row starts from.
        width: the number of rows.
        device: where the arrays are.
        sizes: each row's `nconmax` and `njmax`.
        deterministic: whether Warp adds numbers up in a fixed order.
    """

    def __init__(
        self, model: Any, width: int, device: torch.device, sizes: Mapping[str, int], *, deterministic: bool
    ) -> None:
        self.width = width
        self.sizes = sizes
        self._device = device
        self._graphs = Graphs(device)
        with building_on(device):
            self.model = put_model(model)
            self.data = mjw.make_data(model, nworld=width, **sizes)
            self.rows = RowKeeper(model, self.data, self._graphs)
            self._restore = [_restorer(array) for array in (*arrays_in(self.model), *arrays_in(self.data))]
        self.model.opt.warn_overflow = False
        self.model.opt.deterministic = deterministic
        # The model's own array, for each field that has a row for each episode in this batch.
        self._shared: dict[str, Any] = {}
        # The array with those rows, for each field that has had one in any batch.
        self._wide: dict[str, Any] = {}

    def reset(self) -> None:
        """Make everything as it was when it was built, so that no batch can affect a later one."""
        for name, shared in self._shared.items():
            setattr(*field_owner(self.model, name), shared)
        self._shared = {}
        with building_on(self._device):
            for restore in self._restore:
                restore()

    def run(self, works: tuple[Work, ...], times: int = 1) -> None:
        """Run these functions of Warp's model and data in order, as one graph."""
        name = (works, frozenset(self._shared))
        self._graphs.run(name, partial(_run_all, works, self.model, self.data), times)

    def widen(self, name: str) -> Any:
        """Give a model field a row for each episode if it lacks that, and return its array."""
        owner, attribute = field_owner(self.model, name)
        array = getattr(owner, attribute)
        if not array.size or array.shape[0] == self.width:
            return array
        if name not in self._wide:
            with building_on(self._device):
                self._wide[name] = wp.empty((self.width, *array.shape[1:]), dtype=array.dtype)
        wp.to_torch(self._wide[name])[...] = wp.to_torch(array)
        self._shared[name] = array
        setattr(owner, attribute, self._wide[name])
        return self._wide[name]


def arrays_in(holder: Any) -> Iterator[Any]:
    """Yield every array in one of MuJoCo Warp's dataclasses, and in those that it holds."""
    for value in vars(holder).values():
        if isinstance(value, wp.array) and value.size:
            yield value
        elif dataclasses.is_dataclass(value):
            yield from arrays_in(value)


def _run_all(works: tuple[Work, ...], model: Any, data: Any) -> None:
    for work in works:
        work(model, data)


def _restorer(array: Any) -> Callable[[], object]:
    """Return a function that gives the array its present values again."""
    # Nearly all of the memory is zeros, and a copy of those would double it.
    if not np.ravel(array.numpy()).view(np.uint8).any():
        return partial(wp.array.zero_, array)
    return partial(wp.copy, array, wp.clone(array))
