"""The interface of a server's protocol, and the msgpack that all of them are written in."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pytest_policyeval.base.errors import PolicyEvalError, import_extra

# A websocket message. Servers send text only to report an error.
Message = bytes | str


class WireProtocol(Protocol):
    """Writes and reads the messages of one connection."""

    def hello(self) -> bytes | None:
        """Return the message that opens a connection, or None if the server speaks first."""

    def read_metadata(self, message: Message) -> Any:
        """Return what the server's first message says about it."""

    def start_episode(self, task: Mapping[str, Any]) -> bytes | None:
        """Return the message that starts an episode, or None if the protocol has no episodes."""

    def end_episode(self) -> bytes | None:
        """Return the message that ends an episode, or None if the protocol has no episodes."""

    def request(self, observation: Mapping[str, Any]) -> bytes:
        """Return the message that asks for one episode's actions."""

    def read_answer(self, message: Message) -> Any:
        """Return the content of the answer to the last request, or raise the error that it reports."""


def pack(content: object, encode_numpy: Callable[[Any], Any]) -> bytes:
    """Return a message. `encode_numpy` is given numpy's numbers and its arrays of numbers."""

    def encode(value: Any) -> Any:
        if type(value).__module__ != "numpy":
            raise PolicyEvalError(f"an observation holds a {type(value).__name__}, which cannot be sent to a server.")
        if value.dtype.kind in "OU":
            return value.tolist()
        return encode_numpy(value)

    packed: bytes = import_extra("msgpack", "server").packb(content, default=encode)
    return packed


def unpack(message: Message, decode_numpy: Callable[[dict[Any, Any]], Any]) -> Any:
    """Return a message's content. `decode_numpy` is given each dict in it."""
    if isinstance(message, str):
        raise PolicyEvalError(f"reported an error:\n{message}")
    msgpack = import_extra("msgpack", "server")
    try:
        return msgpack.unpackb(message, object_hook=decode_numpy, strict_map_key=False)
    except (ValueError, TypeError, KeyError) as error:
        raise PolicyEvalError(
            f"sent a message that cannot be read ({type(error).__name__}: {error}). "
            f"It starts with {message[:16]!r}. Check the protocol option."
        ) from None
