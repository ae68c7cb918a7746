"""Notices observations that their declared space cannot hold."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.arrays.trees import Array, Tree
from pytest_policyeval.schema.setup import Notice


class _ObservationPart(NamedTuple):
    # The keys that lead to it in a dict or tuple of observations.
    path: tuple[Any, ...]
    dtype: np.dtype[Any]


class ObservationTypes:
    """Watches the parts of an observation that are declared as integers or booleans.

    Most trainers copy observations into a buffer of the declared type, and some do not. So it is
    not known which values the policy was trained on, and they are passed on unchanged.

    Args:
        space: the Gymnasium observation space, or None.
    """

    def __init__(self, space: Any) -> None:
        self._watched = list(_integer_parts(space, ()))
        self.notices: list[Notice] = []

    def check(self, observation: Tree) -> None:
        """Note each part of a batch of observations that a cast to its declared type would change."""
        for part in tuple(self._watched):
            values = _part_of(observation, part.path)
            if values is None or values.dtype == part.dtype or values.dtype.kind not in "fiu":
                continue
            with np.errstate(invalid="ignore"):
                lost = (values.astype(part.dtype) != values) & np.isfinite(values)
            if lost.any():
                self._watched.remove(part)
                self.notices.append(_notice(part))


def _integer_parts(space: Any, path: tuple[Any, ...]) -> Iterator[_ObservationPart]:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, tuple):
        parts = dict(enumerate(parts))
    if isinstance(parts, Mapping):
        for key, part in parts.items():
            yield from _integer_parts(part, (*path, key))
        return
    dtype = getattr(space, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iub":
        yield _ObservationPart(path, dtype)


def _part_of(observation: Tree, path: tuple[Any, ...]) -> Array | None:
    """Return None where the observation is not laid out as its space says."""
    try:
        for key in path:
            observation = observation[key]
    except (LookupError, TypeError):
        return None
    if not isinstance(observation, np.ndarray):
        return None
    return observation


def _notice(part: _ObservationPart) -> Notice:
    name = "observation" + "".join(f"[{key!r}]" for key in part.path)
    return Notice(
        "observation type",
        f"The environment declares its {name} as {part.dtype}, but returns values that {part.dtype} cannot hold. The "
        "policy was given them unchanged, while a trainer such as Stable-Baselines3 casts them. If it was trained "
        f"that way, have the environment return .astype(np.{part.dtype}). Otherwise, declare a space that holds them.",
    )
