"""vla-eval's protocol: the client says hello, and each connection is a session that runs one episode at a time."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError

from .wire import Message, pack, unpack

_VERSION = 1


class VlaEval:
    """The `WireProtocol` of vla-eval's model servers."""

    def __init__(self) -> None:
        # The number of the last message sent, which its answer repeats.
        self._sequence = 0
        self._steps = 0

    def hello(self) -> bytes:
        return self._pack("hello", {"harness_version": "pytest-policyeval", "protocol_version": _VERSION})

    def read_metadata(self, message: Message) -> Any:
        metadata = self._read("hello", message)
        version = metadata.get("protocol_version")
        if version != _VERSION:
            raise PolicyEvalError(
                f"speaks version {version!r} of vla-eval's protocol, and policyeval speaks version {_VERSION}. "
                "Serve the model with vla-eval 0.8."
            )
        return metadata

    def start_episode(self, task: Mapping[str, Any]) -> bytes:
        self._steps = 0
        return self._pack("episode_start", {"task": task})

    def end_episode(self) -> bytes:
        # The rules judge an episode only after its batch, so there is no success to tell.
        return self._pack("episode_end", {"metrics": {}, "steps": self._steps})

    def request(self, observation: Mapping[str, Any]) -> bytes:
        self._steps += 1
        return self._pack("observation", observation)

    def read_answer(self, message: Message) -> Any:
        return self._read("action", message)

    def _pack(self, kind: str, payload: Mapping[str, Any]) -> bytes:
        self._sequence += 1
        return pack({"type": kind, "payload": payload, "seq": self._sequence, "timestamp": time.time()}, _encode_numpy)

    def _read(self, kind: str, message: Message) -> dict[str, Any]:
        """Return the payload of a message, which must be of this kind and answer the last one sent."""
        content = unpack(message, _decode_numpy)
        if not (isinstance(content, dict) and "type" in content and isinstance(content.get("payload"), dict)):
            raise PolicyEvalError(
                "sent a message that is not in vla-eval's protocol. If it is an openpi server, leave out protocol."
            )
        payload: dict[str, Any] = content["payload"]
        if content["type"] == "error":
            raise PolicyEvalError(f"reported an error:\n{payload.get('error', payload)}")
        if (content["type"], content.get("seq")) != (kind, self._sequence):
            raise PolicyEvalError(
                f"sent {content['type']!r} for message {content.get('seq')!r}, where {kind!r} for message "
                f"{self._sequence} was due. It must answer each observation once, so turn off continuous inference."
            )
        return payload


def _encode_numpy(value: Any) -> Any:
    # Images go as plain arrays too. vla-eval's own client makes PNGs, which decode to the same pixels.
    if isinstance(value, np.ndarray):
        return {"__ndarray__": True, "data": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    return value.item()


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    if "__ndarray__" in fields:
        return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])
    return fields
