"""Random numbers for a batch, each row from its own episode's stream."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Array

from .engine import NUMPY, Arrays

Size = int | tuple[int, ...] | None


class EpisodeRng:
    """Draws arrays of shape `(batch, *size)`.

    Without `size`, a row has the shape of the parameters.

    Row `i` gets what `numpy.random.default_rng(seed)` gives for its episode's seed, which is also
    what a Gymnasium environment's `np_random` gives. So a ported task can start its episodes where
    the original does.
    """

    def __init__(self, seeds: Sequence[int], arrays: Arrays = NUMPY) -> None:
        self._seeds, self._arrays = seeds, arrays
        self._calls = 0

    @cached_property
    def _streams(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seed) for seed in self._seeds]

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Size = None) -> Any:
        """Draw from a uniform distribution.

        Args:
            low: the lower bound.
            high: the upper bound, which is excluded.
            size: the shape of one episode's draw.
        """
        low, high = self._floats(low), self._floats(high)
        draws = low + (high - low) * self._standard(np.random.Generator.random, _shape(size, low, high))
        return self._arrays.constant(draws)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None) -> Any:
        """Draw from a normal distribution.

        Args:
            loc: the mean.
            scale: the standard deviation.
            size: the shape of one episode's draw.
        """
        loc, scale = self._floats(loc), self._floats(scale)
        draws = loc + scale * self._standard(np.random.Generator.standard_normal, _shape(size, loc, scale))
        return self._arrays.constant(draws)

    def integers(self, low: Any, high: Any = None, size: Size = None) -> Any:
        """Draw uniform integers.

        Args:
            low: the lowest value. Without `high`, it is the upper bound and the lowest is 0.
            high: the upper bound, which is excluded.
            size: the shape of one episode's draw.
        """
        if high is None:
            low, high = 0, low
        low, high = self._arrays.on_host(low), self._arrays.on_host(high)
        shape = (len(self._seeds), *_shape(size, low, high))
        self._calls += 1
        rows = zip(self._streams, np.broadcast_to(low, shape), np.broadcast_to(high, shape), strict=True)
        draws = [stream.integers(row_low, row_high) for stream, row_low, row_high in rows]
        return self._arrays.constant(draws)

    def _floats(self, values: Any) -> Array:
        return np.asarray(self._arrays.on_host(values), float)

    def _standard(self, draw: Callable[..., Any], shape: tuple[int, ...]) -> Array:
        self._calls += 1
        return np.array([draw(stream, shape) for stream in self._streams])


def draw_count(rng: EpisodeRng) -> int:
    """Return how many times the task has drawn from `rng`."""
    return rng._calls


def _shape(size: Size, first: Any, second: Any) -> tuple[int, ...]:
    if size is None:
        return np.broadcast_shapes(np.shape(first), np.shape(second))
    return tuple(int(length) for length in np.atleast_1d(size))
