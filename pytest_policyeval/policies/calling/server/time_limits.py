"""How long a server may be silent."""

import time

# In seconds. A model may be compiled at its first request, and the server may take no connection meanwhile.
FIRST_ANSWER = 600.0
LATER_ANSWER = 60.0
# A silent server is reported before its batch times out, so that the error names it.
_SHARE_OF_BATCH = 0.9
_LEAST_SHARE_OF_BATCH = 0.05


class TimeLimits:
    """The time limits of one policy's servers.

    Args:
        batch_timeout: The time limit of a batch or of loading, in seconds. It replaces the defaults.
    """

    def __init__(self, batch_timeout: float | None) -> None:
        self._batch_timeout = batch_timeout
        self._batch_started = time.monotonic()

    def start_batch(self) -> None:
        self._batch_started = time.monotonic()

    def allowed(self, silent_since: float, *, first: bool) -> float:
        """Return how many seconds a silence may last that began at this `time.monotonic()`.

        Args:
            silent_since: The later of the request and the server's last answer to any request.
            first: Whether the connection has had no answer yet.
        """
        if self._batch_timeout is None:
            return FIRST_ANSWER if first else LATER_ANSWER
        left = _SHARE_OF_BATCH * self._batch_timeout - (silent_since - self._batch_started)
        return max(left, _LEAST_SHARE_OF_BATCH * self._batch_timeout)
