"""The two ways to share a batch's requests among connections."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pytest_policyeval.base.errors import PolicyEvalError

from .connection import Connection
from .event_loop import all_results, cancel
from .replica import Answer, NotServed, OtherMetadata, Replica, ServerError

# In seconds. A connection that takes longer to open is used from whenever it does.
_WAIT_FOR_CONNECTIONS = 1.0


class Request(NamedTuple):
    """The request of one row in one step."""

    row: int
    observation: Mapping[str, Any]
    # What a protocol with episodes tells the server as one starts.
    task: Mapping[str, Any]


class Pool(Protocol):
    """Sends requests to replicas that have one connection each so far."""

    async def start_batch(self) -> None:
        """End the episodes of the last batch."""

    async def ask(self, requests: Sequence[Request]) -> list[Answer]:
        """Return the answers in the order of the requests. Rows without a request have ended."""

    async def stop_connecting(self) -> None:
        """Give up the connections that are still being opened."""


class _Route(NamedTuple):
    replica: Replica
    connection: Connection


class SharedConnections:
    """The `Pool` for servers that keep no state, where a request takes any connection that is free.

    It tries for as many connections as requests may be in flight, and does with those that it gets.
    """

    def __init__(self, replicas: Sequence[Replica], concurrency: int) -> None:
        self._replicas = replicas
        self._concurrency = concurrency
        self._may_send = asyncio.Semaphore(concurrency)
        self._free = [_Route(replica, replica.connections[0]) for replica in replicas]
        self._has_free = asyncio.Semaphore(len(self._free))
        self._in_flight: Counter[Replica] = Counter()
        self._attempts: list[asyncio.Task[None]] = []

    async def start_batch(self) -> None:
        """Do nothing, as there are no episodes to end."""

    async def ask(self, requests: Sequence[Request]) -> list[Answer]:
        await self._connect(min(len(requests), self._concurrency))
        for attempt in self._attempts:
            if attempt.done():
                attempt.result()
        return await all_results([self._ask(request) for request in requests])

    async def stop_connecting(self) -> None:
        await cancel(self._attempts)

    async def _connect(self, wanted: int) -> None:
        tried = len(self._replicas) + len(self._attempts)
        replicas = _round_robin(self._replicas, tried, wanted)
        attempts = [asyncio.create_task(self._try_to_connect(replica)) for replica in replicas]
        self._attempts += attempts
        if attempts:
            await asyncio.wait(attempts, timeout=_WAIT_FOR_CONNECTIONS)

    async def _try_to_connect(self, replica: Replica) -> None:
        try:
            connection = await replica.connect_another(patiently=True)
        except OtherMetadata:
            raise
        except ServerError:
            return
        self._release(_Route(replica, connection))

    async def _ask(self, request: Request) -> Answer:
        async with self._may_send:
            while True:
                await self._has_free.acquire()
                route = min(self._free, key=lambda route: self._in_flight[route.replica])
                self._free.remove(route)
                if (answer := await self._ask_on(route, request)) is not None:
                    self._release(route)
                    return answer

    async def _ask_on(self, route: _Route, request: Request) -> Answer | None:
        """Return None if this is a connection too many, which the server accepted but does not serve."""
        replica, connection = route
        spare = not connection.has_answered
        self._in_flight[replica] += 1
        try:
            return await replica.ask(connection, request.observation, request.task, spare=spare)
        except NotServed:
            if not spare or len(replica.connections) == 1:
                raise
            await replica.drop(connection)
            return None
        finally:
            self._in_flight[replica] -= 1

    def _release(self, route: _Route) -> None:
        self._free.append(route)
        self._has_free.release()


class ConnectionPerEpisode:
    """The `Pool` for servers that keep state for each connection, which only one episode may use at a time."""

    def __init__(self, replicas: Sequence[Replica], concurrency: int) -> None:
        self._replicas = replicas
        self._may_send = asyncio.Semaphore(concurrency)
        self._free = [_Route(replica, replica.connections[0]) for replica in replicas]
        self._opened = len(replicas)
        self._by_row: dict[int, _Route] = {}

    async def start_batch(self) -> None:
        await self._end_episodes(list(self._by_row))

    async def ask(self, requests: Sequence[Request]) -> list[Answer]:
        rows = {request.row for request in requests}
        await self._end_episodes([row for row in self._by_row if row not in rows])
        await self._connect(len(requests))
        for request in requests:
            if request.row not in self._by_row:
                self._by_row[request.row] = self._free.pop(0)
        return await all_results([self._ask(request) for request in requests])

    async def stop_connecting(self) -> None:
        """Do nothing, as every connection is waited for."""

    async def _end_episodes(self, rows: Sequence[int]) -> None:
        for row in rows:
            route = self._by_row.pop(row)
            await route.replica.end_episode(route.connection)
            self._free.append(route)

    async def _connect(self, wanted: int) -> None:
        if wanted <= self._opened:
            return
        replicas = _round_robin(self._replicas, self._opened, wanted)
        try:
            connections = await all_results([self._connect_to(replica) for replica in replicas])
        except NotServed as error:
            raise PolicyEvalError(
                f"{error} Each of the batch's {wanted:,} episodes needs a connection of its own, so that the server "
                "keeps their state apart. If it takes fewer, lower the batch to that number."
            ) from None
        self._free += map(_Route, replicas, connections)
        self._opened = wanted

    async def _connect_to(self, replica: Replica) -> Connection:
        async with self._may_send:
            return await replica.connect_another(patiently=False)

    async def _ask(self, request: Request) -> Answer:
        replica, connection = self._by_row[request.row]
        async with self._may_send:
            return await replica.ask(connection, request.observation, request.task)


def _round_robin(replicas: Sequence[Replica], start: int, stop: int) -> list[Replica]:
    """Return the replica of each connection whose number is in `range(start, stop)`."""
    return [replicas[index % len(replicas)] for index in range(start, stop)]
