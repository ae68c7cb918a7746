"""The server at one address: its connections, its metadata, and how long it has been silent."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from pytest_policyeval.base.errors import PolicyEvalError

from .connection import Connection, ConnectionLost
from .event_loop import cancel
from .metadata import as_json, first_difference
from .time_limits import TimeLimits
from .vla_eval import VlaEval
from .wire import WireProtocol

_API_KEY_VARIABLE = "POLICYEVAL_API_KEY"

# All times are in seconds.
_POLL = 0.25
# A server that takes one connection may not yet have noticed that the previous evaluation closed its own.
_RETRY_DELAYS = (0.1, 0.3, 0.6)
# After this long without metadata, the server is tested for vla-eval's protocol.
_GREETING = 3.0
# A connection counts as ignored after this long, or after this many times the server's slowest answer.
_IGNORED_AFTER = 5.0
_IGNORED_FACTOR = 3

_Result = TypeVar("_Result")


class Answer(NamedTuple):
    """A server's answer to one request."""

    address: str
    content: Any


class ServerError(PolicyEvalError):
    """An error that names the server at fault."""

    def __init__(self, address: str, what_it_did: object) -> None:
        super().__init__(f"the server {address} {what_it_did}")


class NotServed(ServerError):
    """The server refused, closed or ignored a connection."""


class OtherMetadata(ServerError):
    """One address leads to servers whose metadata differ."""


class Replica:
    """One of a policy's servers.

    Args:
        address: Its `ws://` or `wss://` address.
        protocol: Makes the protocol of each connection.
        limits: How long it may be silent.
    """

    def __init__(self, address: str, protocol: Callable[[], WireProtocol], limits: TimeLimits) -> None:
        self.address = address
        #: What the server sent on the first connection.
        self.metadata: dict[str, Any] = {}
        self.connections: list[Connection] = []
        #: How many requests and attempts to connect it has yet to answer.
        self.unanswered = 0
        self._protocol = protocol
        self._limits = limits
        self._headers = {}
        if key := os.environ.get(_API_KEY_VARIABLE):
            self._headers["Authorization"] = f"Api-Key {key}"
        self._last_answer = -math.inf
        self._slowest_answer = 0.0

    async def connect_first(self) -> None:
        """Open the first connection, and read the metadata."""
        try:
            self.metadata = await self._wait(self._open_first(), first=True)
        except NotServed as error:
            raise PolicyEvalError(
                f"no policy server answers: {error} Start it first. If it wants a key, set {_API_KEY_VARIABLE}. "
                "If it takes only one connection, leave it to one policy and one worker."
            ) from None

    async def connect_another(self, *, patiently: bool) -> Connection:
        """Open one more connection, or raise `NotServed`. `patiently` allows it as long as a first answer."""
        connection, metadata = await self._wait(self._open(self._protocol()), first=patiently)
        if difference := first_difference(self.metadata, metadata):
            await self.drop(connection)
            raise OtherMetadata(
                self.address,
                f"sent other metadata on another connection: {difference}. Serve one checkpoint at that address. "
                "If the key does not describe the checkpoint, leave it out of the metadata.",
            )
        return connection

    async def ask(
        self, connection: Connection, observation: Mapping[str, Any], task: Mapping[str, Any], *, spare: bool = False
    ) -> Answer:
        """Send one request. A `spare` connection is given up early if the server answers only others."""
        asked = time.monotonic()
        content = await self._wait(connection.ask(observation, task), first=not connection.has_answered, spare=spare)
        now = time.monotonic()
        self._slowest_answer = max(self._slowest_answer, now - max(asked, self._last_answer))
        self._last_answer = now
        return Answer(self.address, content)

    async def end_episode(self, connection: Connection) -> None:
        await self._wait(connection.end_episode(), first=False)

    async def drop(self, connection: Connection) -> None:
        self.connections.remove(connection)
        await connection.abort()

    @property
    def _has_answered(self) -> bool:
        return self._last_answer > -math.inf

    async def _open_first(self) -> dict[str, Any]:
        opening = asyncio.create_task(self._open_with_retries())
        probe = asyncio.create_task(self._refuse_vla_eval())
        try:
            await asyncio.wait([opening, probe], return_when=asyncio.FIRST_COMPLETED)
            if probe.done():
                probe.result()
            _, metadata = await opening
            return metadata
        finally:
            await cancel([opening, probe])

    async def _open_with_retries(self) -> tuple[Connection, dict[str, Any]]:
        for delay in _RETRY_DELAYS:
            with suppress(ConnectionLost):
                return await self._open(self._protocol())
            await asyncio.sleep(delay)
        return await self._open(self._protocol())

    async def _refuse_vla_eval(self) -> None:
        """Raise if the server is silent because it waits for vla-eval's hello."""
        if self._protocol().hello() is not None:
            return
        await asyncio.sleep(_GREETING)
        try:
            connection, _ = await self._open(VlaEval())
        except PolicyEvalError:
            return
        await self.drop(connection)
        raise PolicyEvalError("speaks vla-eval's protocol. Add the option protocol=vla-eval.")

    async def _open(self, protocol: WireProtocol) -> tuple[Connection, dict[str, Any]]:
        connection = await Connection.open(self.address, self._headers, protocol)
        try:
            metadata = await connection.greet()
        except BaseException:
            await connection.abort()
            raise
        self.connections.append(connection)
        return connection, as_json(metadata)

    async def _wait(self, work: Coroutine[Any, Any, _Result], *, first: bool, spare: bool = False) -> _Result:
        """Wait for some work for as long as the server keeps answering any request."""
        started = time.monotonic()
        task = asyncio.create_task(work)
        self.unanswered += 1
        try:
            while not task.done():
                silent_since = max(started, self._last_answer)
                allowed = self._limits.first if first else self._limits.later
                if spare and self._has_answered:
                    allowed = min(allowed, max(_IGNORED_AFTER, _IGNORED_FACTOR * self._slowest_answer))
                left = silent_since + allowed - time.monotonic()
                if left <= 0:
                    raise ConnectionLost(
                        f"did not answer within {round(allowed, 1):g} s. If it is only slow, raise --policy-timeout."
                    )
                await asyncio.wait([task], timeout=min(left, _POLL))
            return task.result()
        except ConnectionLost as error:
            raise NotServed(self.address, error) from None
        except PolicyEvalError as error:
            raise ServerError(self.address, error) from None
        finally:
            self.unanswered -= 1
            await cancel([task])
