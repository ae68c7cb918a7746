"""A client of openpi's websocket protocol, which sends one observation in each request, as msgpack."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, take
from pytest_policyeval.base.errors import PolicyEvalError, choices, import_extra

from .protocol import RowPolicy, gather
from .token_usage import Usage, read_usage

API_KEY = "POLICYEVAL_API_KEY"
DEFAULT_TIMEOUT = 60.0  # seconds


class ServerPolicy(RowPolicy):
    """A policy that runs on an openpi server.

    Args:
        address: The server's `ws://` or `wss://` address.
        timeout: The time limit of a batch in seconds, or None if it has none.
    """

    def __init__(self, address: str, timeout: float | None) -> None:
        self._msgpack = import_extra("msgpack", "server")
        self._connection_errors = (OSError, import_extra("websockets.exceptions", "server").WebSocketException)
        client = import_extra("websockets.sync.client", "server")
        self._timeout = DEFAULT_TIMEOUT
        if timeout is not None:
            # Time out before the batch does, so that the error names the server.
            self._timeout = 0.9 * timeout
        self._exit_stack = ExitStack()
        headers = None
        if key := os.environ.get(API_KEY):
            headers = {"Authorization": f"Api-Key {key}"}
        try:
            # No pings: a server that is busy with a long inference does not answer them.
            self._connection = self._exit_stack.enter_context(
                client.connect(
                    address,
                    additional_headers=headers,
                    compression=None,
                    max_size=None,
                    proxy=None,
                    ping_interval=None,
                    open_timeout=self._timeout,
                    close_timeout=1,
                )
            )
        except self._connection_errors as error:
            raise PolicyEvalError(
                f"no policy server answers there ({error}). Start it first; if it wants a key, set {API_KEY}."
            ) from None
        # A server opens by sending its metadata.
        self._exchange(None)

    def reset(self, seeds: Sequence[int]) -> None:
        """Restart the count of usage. The protocol itself has no reset."""
        self._usage = Usage()

    def usage(self) -> Usage:
        return self._usage

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        if not isinstance(observation, dict):
            observation = {"state": observation}
        return gather(live, lambda row: self._actions(self._exchange(take(observation, row))))

    def close(self) -> None:
        self._exit_stack.close()

    def _actions(self, reply: Any) -> Any:
        if not isinstance(reply, dict) or "actions" not in reply:
            found = f"a {type(reply).__name__}"
            if isinstance(reply, dict):
                found = f"the keys {choices(reply)}"
            raise PolicyEvalError(f"the server answered with {found}, not with a dict that has 'actions'.")
        if reply.get("usage") is not None:
            self._usage.update(read_usage(reply["usage"]))
        return reply["actions"]

    def _exchange(self, request: Any) -> Any:
        """Send a request, unless it is None, and return the server's next message."""
        try:
            if request is not None:
                self._connection.send(self._msgpack.packb(request, default=_encode_numpy))
            reply = self._connection.recv(self._timeout)
        except TimeoutError:
            self.close()
            raise PolicyEvalError(
                f"the server did not answer within {self._timeout:g} s. If it is only slow, raise --policy-timeout."
            ) from None
        except self._connection_errors as error:
            raise PolicyEvalError(f"the server dropped the connection ({error}). Look at its log.") from None
        if isinstance(reply, str):
            raise PolicyEvalError(f"the server reported an error:\n{reply}")
        return self._msgpack.unpackb(reply, object_hook=_decode_numpy)


def _encode_numpy(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"dtype": value.dtype.str, b"shape": value.shape, b"data": value.tobytes()}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"dtype": value.dtype.str, b"data": value.item()}
    raise PolicyEvalError(f"an observation holds a {type(value).__name__}, which cannot be sent to a server.")


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    if b"__npgeneric__" in fields:
        return np.array(fields[b"data"], fields[b"dtype"])[()]
    return fields
