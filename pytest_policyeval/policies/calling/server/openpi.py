"""openpi's protocol: the server sends its metadata, and then answers each observation by itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .wire import Message, pack, unpack


class Openpi:
    """The `WireProtocol` of openpi, which has no episodes."""

    def hello(self) -> None:
        return None

    def read_metadata(self, message: Message) -> Any:
        return unpack(message, _decode_numpy)

    def start_episode(self, task: Mapping[str, Any]) -> None:
        return None

    def end_episode(self) -> None:
        return None

    def request(self, observation: Mapping[str, Any]) -> bytes:
        return pack(observation, _encode_numpy)

    def read_answer(self, message: Message) -> Any:
        return unpack(message, _decode_numpy)


def _encode_numpy(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"dtype": value.dtype.str, b"shape": value.shape, b"data": value.tobytes()}
    return {b"__npgeneric__": True, b"dtype": value.dtype.str, b"data": value.item()}


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    if b"__npgeneric__" in fields:
        return np.array(fields[b"data"], fields[b"dtype"])[()]
    return fields
