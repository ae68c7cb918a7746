"""What advice and the cost need to know of a batch, beyond its rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Quantity(NamedTuple):
    name: str
    unit: str = ""


class Survey(NamedTuple):
    # Its value at the start of each episode, in order.
    starts: Mapping[Quantity, Sequence[float]]
    # The observation columns that had one value at every step of every episode.
    constants: Mapping[str, float]
    wall_s: float
    # Seconds for each call of the policy.
    latencies: Sequence[float]
    # (model, amount's name) -> what the policy says that it used.
    usage: Mapping[tuple[str, str], float]
