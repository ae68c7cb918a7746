"""The unbroken run of swept values, around the nominal one, at which a success rate is reached."""

from collections.abc import Callable, Sequence

from pytest_policyeval.schema.significance import LEVEL


def envelope_of(values: Sequence[float], nominal: float, holds: Callable[[int, float], bool]) -> range:
    """Walk outward from the value nearest to nominal, and return the indices that come before the first misses.

    The order is fixed beforehand, so a walk overclaims only if it passes the first value that truly misses. Each
    test can therefore have the walk's whole level, whatever the shape of the curve. Two walks share the level.

    Args:
        values: The swept values, ascending.
        nominal: The condition's nominal value.
        holds: Takes a value's index and a one-sided significance level, and says whether it reaches the rate.
    """
    start = min(range(len(values)), key=lambda index: abs(values[index] - nominal))
    level = LEVEL
    if 0 < start < len(values) - 1:
        level = LEVEL / 2
    if not holds(start, level):
        return range(0)
    first = last = start
    while first > 0 and holds(first - 1, level):
        first -= 1
    while last + 1 < len(values) and holds(last + 1, level):
        last += 1
    return range(first, last + 1)
