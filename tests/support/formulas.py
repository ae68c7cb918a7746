"""Problems for a search whose answers are known. Each is a formula for an episode's margin, which fails below 0.

Conditions run from -1 to 1, and are nominal at 0. `x` has a row for each episode, and `e` is a standard normal that is
drawn afresh whenever the seed or a condition changes.
"""

from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pytest_policyeval import vary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import CheckpointPlan, EvaluationPlan
from pytest_policyeval.tasks.conditions.batch import BatchConditions


def ball(x):
    return np.linalg.norm(x - 0.4, axis=1)


def least(*columns):
    return np.min(columns, axis=0)


def three(x, e):
    first, second = least(x[:, 0], x[:, 1], x[:, 2]), least(-x[:, 0], x[:, 3], x[:, 4])
    return least(0.92 - first, 0.92 - second, 2 * (0.985 - x[:, 5:7].min(axis=1)))


class Rare(NamedTuple):
    size: int
    margin: Callable
    # The chance that a uniform draw fails.
    chance: float


RARE = {
    "Sum": Rare(12, lambda x, e: 4.7 - x[:, :6].sum(axis=1), 1.0475e-4),
    "Noisy": Rare(12, lambda x, e: 5.2 - x[:, :6].sum(axis=1) + 0.5 * e, 8.314e-5),
    "Corner": Rare(20, lambda x, e: 0.89 - x[:, :4].min(axis=1), 9.151e-6),
    "Pocket": Rare(6, lambda x, e: ball(x[:, :4]) - 0.24, 1.0233e-3),
    "Pin": Rare(6, lambda x, e: ball(x[:, :4]) - 0.075, 9.759e-6),
    "Three": Rare(10, three, 1.8424e-4),
    "Seed": Rare(10, lambda x, e: 3.7 + e, 1.078e-4),
    "Decoy": Rare(10, lambda x, e: least(1.05 - x[:, :3].min(axis=1), 50 * (ball(x[:, 3:7]) - 0.135)), 1.0244e-4),
}


class Caused(NamedTuple):
    size: int
    # Without noise.
    margin: Callable
    # Each set of causes that is right, with the least sum of departures at which it fails.
    causes: dict


CAUSED = {
    "Pair": Caused(12, lambda x: np.maximum(0.6 - x[:, 0], 0.4 + x[:, 1]), {("x1", "x2"): 1.0}),
    "Lean": Caused(20, lambda x: 1.4 - x[:, 0] - x[:, 1] - 0.05 * x[:, 2:].sum(axis=1), {("x1", "x2"): 1.4}),
    "Band": Caused(12, lambda x: np.maximum(abs(x[:, 0] - 0.5) - 0.2, 0.5 - x[:, 1]), {("x1", "x2"): 0.8}),
    "Either": Caused(
        20, lambda x: least(0.4 - x[:, :3].min(axis=1), 0.8 - x[:, 3]), {("x1", "x2", "x3"): 1.2, ("x4",): 0.8}
    ),
}


def before_regression(x, e):
    return 0.7 - x[:, :2].min(axis=1) + 0.05 * e


def after_regression(x, e):
    return least(0.7 - x[:, :2].min(axis=1), 3 * (ball(x[:, 3:7]) - 0.135)) + 0.05 * e


def conditions_of(size):
    return {f"x{index}": vary.Real(-1, 1) for index in range(1, size + 1)}


def plan_of(size, seed, roles=("policy",)):
    checkpoints = {role: CheckpointPlan(role, sha256=role) for role in roles}
    return EvaluationPlan("formula", "formula", 1, 64, seed, ("rule",), checkpoints, conditions=conditions_of(size))


def noise(role, seeds, x):
    keys = [f"{role} {seed}".encode() + row.tobytes() for seed, row in zip(seeds, x, strict=True)]
    bits = np.frombuffer(b"".join(blake2b(key, digest_size=4).digest() for key in keys), np.uint32)
    return ndtri((bits + 0.5) / 2**32)


def simulator(has_margin=True, **margins):
    """Return what stands in for a worker. The keywords give each role's formula."""

    def rows_of(batch):
        values = BatchConditions.of(batch).values
        table = np.array(list(values.values())).T
        margin = margins[batch.role](table, noise(batch.role, batch.seeds, table)).tolist()
        return [
            EpisodeResult(
                *(number, seed, value >= 0, "ended", 1, None, value, None, "", str(seed), {}, ("rule",), (), (), 0),
                conditions=dict(zip(values, row, strict=True)),
                least_margin=value if has_margin else None,
            )
            for number, seed, value, row in zip(batch.numbers, batch.seeds, margin, table.tolist(), strict=False)
        ]

    return lambda batches: {batch: rows_of(batch) for batch in batches}
