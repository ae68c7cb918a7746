"""A policy behind openpi's websocket protocol: one observation in each request, as msgpack."""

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
DEFAULT_TIMEOUT = 60.0


class ServerPolicy(RowPolicy):
    def __init__(self, address: str, timeout: float | None) -> None:
        self._msgpack = import_extra("msgpack", "server")
        self._errors = (OSError, import_extra("websockets.exceptions", "server").WebSocketException)
        client = import_extra("websockets.sync.client", "server")
        # Short of the batch's own limit, so that the error names the server.
        self._timeout = DEFAULT_TIMEOUT if timeout is None else 0.9 * timeout
        self._open = ExitStack()
        headers = {"Authorization": f"Api-Key {key}"} if (key := os.environ.get(API_KEY)) else None
        try:
            # No pings: a server that is busy with a long inference does not answer them.
            self._connection = self._open.enter_context(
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
        except self._errors as error:
            raise PolicyEvalError(
                f"no policy server answers there ({error}). Start it first; if it wants a key, set {API_KEY}."
            ) from None
        # A server opens by sending its metadata.
        self._exchange(None)

    def reset(self, seeds: Sequence[int]) -> None:
        """The protocol has no reset."""
        self._used = Usage()

    def usage(self) -> Usage:
        return self._used

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        request = observation if isinstance(observation, dict) else {"state": observation}
        return gather(live, lambda row: self._actions(self._exchange(take(request, row))))

    def close(self) -> None:
        self._open.close()

    def _actions(self, answer: Any) -> Any:
        if not isinstance(answer, dict) or "actions" not in answer:
            found = f"the keys {choices(answer)}" if isinstance(answer, dict) else f"a {type(answer).__name__}"
            raise PolicyEvalError(f"the server answered with {found}, not with a dict that has 'actions'.")
        if answer.get("usage") is not None:
            self._used.update(read_usage(answer["usage"]))
        return answer["actions"]

    def _exchange(self, request: Any) -> Any:
        try:
            if request is not None:
                self._connection.send(self._msgpack.packb(request, default=_encoded))
            answer = self._connection.recv(self._timeout)
        except TimeoutError:
            self.close()
            raise PolicyEvalError(
                f"the server did not answer within {self._timeout:g} s. If it is only slow, raise --policy-timeout."
            ) from None
        except self._errors as error:
            raise PolicyEvalError(f"the server dropped the connection ({error}). Look at its log.") from None
        if isinstance(answer, str):
            raise PolicyEvalError(f"the server reported an error:\n{answer}")
        return self._msgpack.unpackb(answer, object_hook=_decoded)


def _encoded(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"dtype": value.dtype.str, b"shape": value.shape, b"data": value.tobytes()}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"dtype": value.dtype.str, b"data": value.item()}
    raise PolicyEvalError(f"an observation holds a {type(value).__name__}, which cannot be sent to a server.")


def _decoded(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    return np.array(fields[b"data"], fields[b"dtype"])[()] if b"__npgeneric__" in fields else fields
