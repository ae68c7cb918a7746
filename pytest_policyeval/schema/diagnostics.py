"""This module holds what the advice and the cost report need to know about a batch."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .setup import Notice
from .spot_checks import SpotCheck

# The kind of the notice that says why a side was left out of the cache.
NOT_CACHED = "not cached"


class Quantity(NamedTuple):
    """A quantity is one number that describes how an episode starts, such as a position."""

    name: str
    unit: str = ""


class BatchDiagnostics(NamedTuple):
    """Diagnostics are what was measured about a batch, besides the results of its episodes."""

    # Each quantity's value at the start of each episode, in order.
    starts: Mapping[Quantity, Sequence[float]]
    # The observation columns that had one value at every step of every episode.
    constants: Mapping[str, float]
    # How long the batch took, in seconds.
    wall_s: float
    # Seconds for each call of the policy.
    latencies: Sequence[float]
    # (model, amount's name) -> what the policy says that it used.
    usage: Mapping[tuple[str, str], float]
    # Whether it came from the cache. It then has no timings and no usage, as this run spent none on it.
    cached: bool = False
    # How many episodes it covers.
    episodes: int = 0
    # A sentence on why it was left out of the cache, where one was asked for.
    not_cached: str | None = None
    # What simulating it showed that a reader must know. Reports give each distinct one once.
    notices: tuple[Notice, ...] = ()
    spot_checks: tuple[SpotCheck, ...] = ()
    # Whether a player reported usage when the batch was simulated, so that a replay would cost money.
    metered: bool = False
    # Whether the task read its episodes' numbers, as it does to take them from a bank of stored starts.
    reads_numbers: bool = False
    # By name, a weighted sum for each episode of the starting values that `starts` leaves out.
    start_sums: Mapping[str, Sequence[float]] = {}

    def start_of(self, row: int) -> dict[str, float]:
        """Return the finite starting values of one episode, by name."""
        columns = {quantity.name: values for quantity, values in self.starts.items()} | dict(self.start_sums)
        # They are kept in single precision, which has about this many digits.
        return {name: float(f"{values[row]:.7g}") for name, values in columns.items() if math.isfinite(values[row])}
