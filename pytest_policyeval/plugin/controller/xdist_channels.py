"""This module carries messages between the controller and xdist's workers."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pytest_policyeval.plugin.keys import CHANNEL

if TYPE_CHECKING:
    from pytest_policyeval.run.connection import Reply
    from pytest_policyeval.schema.messages import Answer, Message


class XdistChannels:
    """This holds a channel to each of xdist's workers. Their messages arrive in other threads.

    Args:
        handle: Takes the id of a worker on this machine, its message, and a function that answers it.
        handle_remote: The same for another machine. After the id, it takes the worker's name for errors.
    """

    def __init__(
        self, handle: Callable[[str, Message, Reply], None], handle_remote: Callable[[str, str, Any, Reply], None]
    ) -> None:
        self._handle = handle
        self._handle_remote = handle_remote
        self._channels: list[Any] = []
        # By xdist's id: what to call each worker on another machine.
        self._remote_names: dict[str, str] = {}
        self._has_sent_error = False

    @property
    def count(self) -> int:
        """The number of workers, which is 0 without xdist."""
        return len(self._channels)

    def open(self, node: Any, on_leave: Callable[[str], None]) -> None:
        """Give a worker its channel. `on_leave` gets the worker's id when the channel closes."""
        worker = node.gateway.id
        channel = node.gateway.newchannel()
        node.workerinput[CHANNEL] = channel
        self._channels.append(channel)
        if is_remote(node):
            self._remote_names[worker] = f"worker {worker} ({_host_of(node)})"
        channel.setcallback(partial(self._receive, worker, channel, on_leave), endmarker=None)

    def send_error(self, reason: str) -> None:
        """Tell every worker that the run is over. Only the first call sends anything."""
        from pytest_policyeval.schema.messages import Fail

        if not self._has_sent_error:
            self._has_sent_error = True
            for channel in self._channels:
                _send(channel, Fail(reason))

    def _receive(self, worker: str, channel: Any, on_leave: Callable[[str], None], packed: bytes | None) -> None:
        if packed is None:
            on_leave(worker)
        elif worker in self._remote_names:
            self._receive_remote(worker, packed, partial(_send, channel))
        else:
            self._handle(worker, pickle.loads(packed), partial(_send, channel))

    def _receive_remote(self, worker: str, packed: bytes, reply: Reply) -> None:
        from pytest_policyeval.schema.messages import Fail

        name = self._remote_names[worker]
        try:
            message = pickle.loads(packed)
        except Exception as error:
            message = Fail(f"its message could not be read ({error!r}). Install the same versions there.")
        if isinstance(message, Fail):
            message = Fail(f"on {name}: {message.reason}")
        self._handle_remote(worker, name, message, reply)


def is_remote(node: Any) -> bool:
    """Say whether a worker may be on another machine. xdist gives every worker but a plain local one a folder."""
    return bool(node.gateway.spec.chdir or node.gateway.spec.via)


def _host_of(node: Any) -> str:
    spec = node.gateway.spec
    if spec.ssh:
        return str(spec.ssh.split()[-1])
    return str(spec.socket or spec.via or spec.chdir)


def _send(channel: Any, answer: Answer) -> None:
    # The worker may just have died, which its channel's end marker reports.
    with suppress(OSError):
        channel.send(pickle.dumps(answer))
