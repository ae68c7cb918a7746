"""One websocket connection, which has one request in flight at a time."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pytest_policyeval.base.errors import PolicyEvalError, import_extra

from .event_loop import cancel
from .wire import Message, WireProtocol

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

_CLOSE_SECONDS = 1.0


class ConnectionLost(PolicyEvalError):
    """The server did not take a connection, or closed it."""


class Connection:
    """An open connection. Its errors complete a sentence that starts with the server's name."""

    def __init__(self, socket: "ClientConnection", protocol: WireProtocol) -> None:
        #: Whether the server has answered a request on it.
        self.has_answered = False
        self._socket = socket
        self._protocol = protocol
        self._in_episode = False
        self._next_message = asyncio.create_task(socket.recv())

    @classmethod
    async def open(cls, address: str, headers: Mapping[str, str], protocol: WireProtocol) -> "Connection":
        """Connect, with no time limit."""
        client = import_extra("websockets.asyncio.client", "server")
        # The last is for a port that is no number.
        errors: tuple[type[Exception], ...] = (*_network_errors(), ValueError)
        try:
            # No pings: a server that is busy with a long inference does not answer them.
            socket = await client.connect(
                address,
                additional_headers=headers,
                compression=None,
                max_size=None,
                proxy=None,
                ping_interval=None,
                open_timeout=None,
            )
        except errors as error:
            raise ConnectionLost(f"took no connection ({error}).") from None
        return cls(socket, protocol)

    async def greet(self) -> Any:
        """Return the server's metadata."""
        await self._send(self._protocol.hello())
        return self._protocol.read_metadata(await self._receive())

    async def ask(self, observation: Mapping[str, Any], task: Mapping[str, Any]) -> Any:
        """Return the answer to one observation. If no episode is under way, one of `task` is started."""
        if self._next_message.done():
            self._protocol.read_answer(await self._receive())
            raise PolicyEvalError(
                "sent a message that nobody asked for, so its answers cannot be matched to episodes. "
                "It must answer each request once."
            )
        if not self._in_episode:
            self._in_episode = True
            await self._send(self._protocol.start_episode(task))
        await self._send(self._protocol.request(observation))
        answer = self._protocol.read_answer(await self._receive())
        self.has_answered = True
        return answer

    async def end_episode(self) -> None:
        """End the episode that is under way, if any."""
        if self._in_episode:
            self._in_episode = False
            await self._send(self._protocol.end_episode())

    async def close(self) -> None:
        """End any episode and close, as far as the server takes part."""
        with suppress(TimeoutError, ConnectionLost):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.end_episode()
                await self._socket.close()
        await self.abort()

    async def abort(self) -> None:
        """Close without waiting for the server."""
        self._socket.transport.abort()
        await cancel([self._next_message])

    async def _send(self, message: bytes | None) -> None:
        if message is None:
            return
        try:
            await self._socket.send(message)
        except _network_errors() as error:
            raise _dropped(error) from None

    async def _receive(self) -> Message:
        try:
            message = await self._next_message
        except _network_errors() as error:
            raise _dropped(error) from None
        self._next_message = asyncio.create_task(self._socket.recv())
        return message


def _network_errors() -> tuple[type[Exception], ...]:
    return OSError, import_extra("websockets.exceptions", "server").WebSocketException


def _dropped(error: Exception) -> ConnectionLost:
    return ConnectionLost(f"dropped the connection ({error}). Look at its log.")
