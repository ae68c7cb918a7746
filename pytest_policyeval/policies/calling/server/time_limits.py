"""How long a server may be silent."""

from typing import NamedTuple

# In seconds. A model may be compiled at its first request, and the server may take no connection meanwhile.
FIRST_ANSWER = 600.0
LATER_ANSWER = 60.0
_SHARE_OF_BATCH = 0.9


class TimeLimits(NamedTuple):
    """The seconds from a request, or from the server's last answer to any request, until it counts as hung."""

    # Until a connection has had its first answer.
    first: float
    later: float


def time_limits(batch_timeout: float | None) -> TimeLimits:
    """Return the limits in a run whose batches have this time limit, in seconds."""
    if batch_timeout is None:
        return TimeLimits(FIRST_ANSWER, LATER_ANSWER)
    return TimeLimits(_SHARE_OF_BATCH * batch_timeout, _SHARE_OF_BATCH * batch_timeout)
