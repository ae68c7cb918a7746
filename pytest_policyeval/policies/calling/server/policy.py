"""A policy that runs on servers. Each request is one episode's observation, and a step's are sent concurrently."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pytest_policyeval.arrays.trees import Mask, Tree, leaves, map_leaves, shapes, take
from pytest_policyeval.base.errors import PolicyEvalError, choices, import_extra
from pytest_policyeval.base.waiting import WaitingFor
from pytest_policyeval.policies.calling.protocol import RowPolicy, gather
from pytest_policyeval.policies.calling.token_usage import Usage, read_usage
from pytest_policyeval.schema.setup import Notice, PolicySetup, ServerSetup

from .answer_log import AnswerLog
from .connection import Connection
from .event_loop import EventLoopThread, all_results
from .metadata import about_the_checkpoint, first_difference, served_sha256
from .openpi import Openpi
from .pools import ConnectionPerEpisode, Pool, Request, SharedConnections
from .replica import Answer, Replica, ServerError
from .time_limits import time_limits
from .vla_eval import VlaEval
from .wire import WireProtocol

DEFAULT_CONCURRENCY = 16

_Result = TypeVar("_Result")
_Closing = Callable[[Connection], Coroutine[Any, Any, None]]


class _ServerKind(NamedTuple):
    protocol: Callable[[], WireProtocol]
    pool: Callable[[Sequence[Replica], int], Pool]
    # What a reader of the report must know about such a server.
    caveat: str


_KINDS = {
    "openpi": _ServerKind(
        Openpi,
        SharedConnections,
        "It is neither seeded nor reset, so another run may give other episodes. "
        "It gets the requests of many episodes in no fixed order, and must keep no state between them.",
    ),
    "vla-eval": _ServerKind(
        VlaEval,
        ConnectionPerEpisode,
        "It is not seeded, so another run may give other episodes. Each episode has a session of its own. "
        "If the model keeps state outside its sessions, run it with a batch of 1 and one worker.",
    ),
}


class ServerPolicy(RowPolicy):
    """A policy on one server, or on several replicas.

    Args:
        reference: The `ws://` or `wss://` addresses, joined by `+`.
        protocol: `"openpi"` or `"vla-eval"`.
        concurrency: The most requests in flight, or None for the default.
        task: What a protocol with episodes tells the server about the task.
        timeout: The time limit of a batch in seconds, or None if it has none.
    """

    def __init__(
        self, reference: str, *, protocol: str, concurrency: int | None, task: Mapping[str, Any], timeout: float | None
    ) -> None:
        for module in ("msgpack", "websockets.asyncio.client"):
            import_extra(module, "server")
        kind = _KINDS[protocol]
        concurrency = int(concurrency or DEFAULT_CONCURRENCY)
        self._task = task
        limits = time_limits(timeout)
        self._replicas = [Replica(address, kind.protocol, limits) for address in _addresses(reference)]
        self._pool: Pool | None = None
        self._next_log: AnswerLog | None = None
        self._loop = EventLoopThread()
        self._run(self._connect(kind, concurrency))

        metadata = self._replicas[0].metadata
        addresses = tuple(replica.address for replica in self._replicas)
        server = ServerSetup(protocol, addresses, concurrency, served_sha256(metadata), metadata)
        notices = [Notice("not repeatable", f"{reference} is a server. {kind.caveat}")]
        if len(addresses) > 1:
            notices.append(_replicas_notice(reference, metadata))
        #: What the report says about the policy.
        self.setup = PolicySetup(f"{protocol} server", "the server", notices=tuple(notices), server=server)

    def log_next_batch(self) -> AnswerLog:
        """Return a log that the next batch will fill."""
        self._next_log = AnswerLog()
        return self._next_log

    def reset(self, seeds: Sequence[int]) -> None:
        self._log, self._next_log = self._next_log, None
        self._seeds = [int(seed) for seed in seeds]
        self._usage = Usage()
        self._run(self._open_pool().start_batch())

    def usage(self) -> Usage:
        return self._usage

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        if not isinstance(observation, dict):
            observation = {"state": observation}
        rows = np.flatnonzero(live).tolist()
        requests = [Request(row, take(observation, row), {**self._task, "seed": self._seeds[row]}) for row in rows]
        answers = self._run(self._open_pool().ask(requests))
        actions = [_actions(answer) for answer in answers]
        _refuse_mixed_shapes(answers, actions)
        for answer in answers:
            if answer.content.get("usage") is not None:
                self._usage.update(read_usage(answer.content["usage"]))
        by_row = dict(zip(rows, actions, strict=True))
        batch = gather(live, lambda row: by_row[row])
        if self._log is not None:
            self._log.add(observation, live, batch)
        return batch

    def close(self) -> None:
        self._close(Connection.close)

    def _close(self, how: _Closing) -> None:
        if not self._loop.is_closed:
            self._loop.run(self._disconnect(how))
            self._loop.close()

    def _open_pool(self) -> Pool:
        if self._pool is None:
            raise PolicyEvalError("the connections to its server are closed. Load the policy again.")
        return self._pool

    def _run(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        # If the batch times out, its error finds this variable on the stack, by its name.
        _waiting = WaitingFor(self._unanswered)
        try:
            return self._loop.run(coroutine)
        except BaseException:
            # Answers may still be on their way, and must not be taken for those of later requests.
            self._close(Connection.abort)
            raise

    def _unanswered(self) -> str:
        addresses = [replica.address for replica in self._replicas if replica.unanswered]
        # Its own time limit may have just given the request up.
        addresses = addresses or [replica.address for replica in self._replicas]
        return f"an answer from {' and '.join(addresses)}"

    async def _connect(self, kind: _ServerKind, concurrency: int) -> None:
        await all_results([replica.connect_first() for replica in self._replicas])
        first, *others = self._replicas
        for other in others:
            if difference := first_difference(first.metadata, other.metadata):
                raise PolicyEvalError(
                    f"{first.address} and {other.address} are not replicas of one policy: in their metadata, "
                    f"{difference}. Serve the same checkpoint on both, or compare one with the other. If the key does "
                    "not describe the checkpoint, leave it out of the metadata."
                )
        self._pool = kind.pool(self._replicas, concurrency)

    async def _disconnect(self, how: _Closing) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            await pool.stop_connecting()
        await asyncio.gather(*(how(each) for replica in self._replicas for each in replica.connections))


def _replicas_notice(reference: str, metadata: Mapping[str, Any]) -> Notice:
    """Say on what evidence several servers count as one policy."""
    evidence = "Their metadata say nothing about it"
    if keys := about_the_checkpoint(metadata):
        evidence = f"All that shows it is that their metadata agree in {choices(keys)}"
    return Notice(
        "replicas",
        f"The servers {reference} are taken to serve one checkpoint. {evidence}. "
        "If they serve different ones, these numbers are a blend of them.",
    )


def _addresses(reference: str) -> list[str]:
    addresses = re.split(r"\+(?=wss?://)", reference)
    for address in addresses:
        host = re.split("[/?]", address.partition("://")[2])[0].rpartition("@")[2]
        if not host or "+" in host or "," in host:
            raise PolicyEvalError(f"{address} is not an address. Write ws://host:port, or ws://a:8000+ws://b:8000.")
        if addresses.count(address) > 1:
            raise PolicyEvalError(f"it names {address} twice. For more requests in flight, set concurrency.")
    return addresses


def _actions(answer: Answer) -> Tree:
    content = answer.content
    if not isinstance(content, dict) or "actions" not in content:
        found = f"a {type(content).__name__}"
        if isinstance(content, dict):
            found = f"the keys {choices(content)}"
        raise ServerError(answer.address, f"answered with {found}, not with a dict that has 'actions'.")
    try:
        actions = map_leaves(np.array, content["actions"])
    except ValueError:
        # The rows of a nested list differ in length.
        actions = np.array(None)
    if any(leaf.dtype.kind not in "fiub" for leaf in leaves(actions)):
        raise ServerError(answer.address, f"answered with the actions {content['actions']!r:.80}, not with numbers.")
    return actions


def _refuse_mixed_shapes(answers: Sequence[Answer], actions: Sequence[Tree]) -> None:
    expected = map_leaves(np.shape, actions[0])
    for answer, action in zip(answers, actions, strict=True):
        if map_leaves(np.shape, action) != expected:
            raise ServerError(
                answer.address,
                f"answered with actions of shape {shapes(action)}, and {answers[0].address} with {expected} for "
                "another episode. All answers must have one shape.",
            )
