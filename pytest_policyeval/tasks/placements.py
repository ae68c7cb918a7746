"""Seeded placements for the nominal, interpolation and extrapolation splits."""

from collections.abc import Callable, Sequence

import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Array
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import whole_number

# These distances are in metres.
_SHIFT = 0.02
_CLEARANCE = 0.005
_NEAR = 0.03
_FAR = 0.06
_NOMINAL = np.array([(0, 0), (-1, -1), (-1, 1), (1, -1), (1, 1)]) * _SHIFT
_ATTEMPTS = 1_000


def _nominal(rng: np.random.Generator) -> Array:
    return np.asarray(_NOMINAL[rng.integers(len(_NOMINAL))])


def _interpolation(rng: np.random.Generator) -> Array:
    while True:
        offset = rng.uniform(-_SHIFT, _SHIFT, 2)
        if np.linalg.norm(_NOMINAL - offset, axis=1).min() > _CLEARANCE:
            return offset


def _extrapolation(rng: np.random.Generator) -> Array:
    distance = rng.uniform(_NEAR, _FAR)
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([distance * np.cos(angle), distance * np.sin(angle)])


_SPLITS = {"nominal": _nominal, "interpolation": _interpolation, "extrapolation": _extrapolation}


def placements(
    seeds: Sequence[int], split: str | None, *, objects: int = 1, collides: Callable[[Array], object] | None = None
) -> Array:
    """Draw an xy offset for each episode and movable object.

    Args:
        seeds: each episode's seed, such as `sim.seeds`.
        split: `"nominal"` or None gives no shift, or a corner of the square that reaches 2 cm
            each way. `"interpolation"` is uniform in that square, more than 5 mm from those
            five points. `"extrapolation"` is 3 to 6 cm away in any direction.
        objects: the number of objects in each episode.
        collides: takes one episode's offsets in metres, of shape `(objects, 2)`, and returns
            whether to draw them again.

    Returns:
        The offsets in metres, of shape `(len(seeds), objects, 2)`.
    """
    draw = _SPLITS.get(split or "nominal")
    if draw is None:
        raise PolicyEvalError(f"there are no placements for the split {split!r}. There are for {choices(_SPLITS)}.")
    count = whole_number(objects, "objects", 1, 10_000)

    def placed(seed: int) -> Array:
        # A stream of its own, so that drawing again shifts none of the task's other draws.
        rng = Stream.PLACEMENTS.generator(seed)
        for _ in range(_ATTEMPTS):
            offsets = np.array([draw(rng) for _ in range(count)])
            if collides is None or not collides(offsets.copy()):
                return offsets
        raise PolicyEvalError(
            f"{_ATTEMPTS:,} {split or 'nominal'} placements in a row collided, for the seed {seed}. "
            "Give the objects more room, or check the collides function."
        )

    return np.array([placed(seed) for seed in seeds]).reshape(len(seeds), count, 2)
