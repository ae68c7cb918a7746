"""This module writes one episode as an MCAP file."""

import heapq
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from mcap.writer import Writer
from mcap_protobuf.schema import register_schema

from pytest_policyeval.recording.capture import Capture
from pytest_policyeval.schema.episode_result import EpisodeResult

from .pushes import push_updates
from .scene import scene_update, transforms

# These are the file's topics.
SCENE = "/scene"
PUSHES = "/pushes"
TRANSFORMS = "/tf"
CAMERA = "/camera"
STEP = "/step"
EPISODE = "/episode"

# These are JSON schemas.
_STRING = {"type": "string"}
_BOOLEAN = {"type": "boolean"}
_NUMBER = {"type": "number"}
_NUMBERS = {"type": "array", "items": _NUMBER}


class _McapMessage(NamedTuple):
    nanoseconds: int
    channel: int
    content: bytes


def field_names(names: Iterable[str]) -> dict[str, str]:
    """Return, for each of a user's names, a distinct field name that a message path can quote."""
    fields: dict[str, str] = {}
    for name in names:
        field = re.sub(r'["\\\x00-\x1f]', "_", name)
        while field in fields.values():
            field += "_"
        fields[name] = field
    return fields


def step_messages(capture: Capture) -> Iterator[dict[str, Any]]:
    """Yield the message of the /step topic for each sampled step."""
    fields = field_names(capture.signals)
    for index, step in enumerate(capture.steps):
        values = {
            "observation": capture.observations[index],
            "action": capture.actions[index],
            "reward": capture.rewards[index],
        }
        signals = {}
        if index > 0:
            # Signals have no row for the start.
            signals = {fields[name]: rows[index - 1] for name, rows in capture.signals.items()}
        yield {"step": step, **_finite(values), "signals": _finite(signals)}


def _finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values without any that is empty or not finite. Viewers refuse NaN and null."""
    kept = {}
    for name, value in values.items():
        # This runs for every step, and numpy is slow on a few numbers.
        plain = np.asarray(value).tolist()
        numbers = plain if isinstance(plain, list) else [plain]
        if numbers and all(map(math.isfinite, numbers)):
            kept[name] = plain
    return kept


def mcap_bytes(
    row: EpisodeResult,
    capture: Capture,
    frames: Sequence[tuple[int, bytes]],
    step_seconds: float,
    metadata: Mapping[str, str],
) -> bytes:
    """Return an episode's MCAP file.

    Args:
        row: The episode's result.
        capture: The episode's samples.
        frames: The camera's frames as (step, JPEG), if there are any.
        step_seconds: The duration of a step, in seconds.
        metadata: What the file's metadata record says about the episode.
    """
    file = io.BytesIO()
    writer = Writer(file, enable_data_crcs=True)
    writer.start(library="pytest-policyeval")
    writer.add_metadata("episode", dict(metadata))

    step_times = _nanoseconds(capture.steps, step_seconds)
    episode_times = _nanoseconds([0, row.steps], step_seconds)
    frame_times = _nanoseconds([step for step, _ in frames], step_seconds)
    images = map(_image, [jpeg for _, jpeg in frames], frame_times)
    streams = [
        _json_stream(writer, STEP, _step_schema(capture), step_times, step_messages(capture)),
        _json_stream(writer, EPISODE, _episode_schema(row), episode_times, _episode_messages(row)),
        _protobuf_stream(writer, CAMERA, frame_times, images),
    ]
    if capture.model is not None:
        poses = transforms(capture.model, capture.poses, step_times)
        streams.append(_protobuf_stream(writer, TRANSFORMS, step_times, poses))
        streams.append(_protobuf_stream(writer, SCENE, [0], [scene_update(capture.model)]))
    if capture.pushes:
        times, updates = zip(*push_updates(capture, step_times), strict=True)
        streams.append(_protobuf_stream(writer, PUSHES, times, updates))
    for time, channel, content in heapq.merge(*streams, key=lambda message: message.nanoseconds):
        writer.add_message(channel, log_time=time, publish_time=time, data=content)
    writer.finish()  # type: ignore[no-untyped-call]
    return file.getvalue()


def _nanoseconds(steps: Iterable[int], step_seconds: float) -> list[int]:
    return [round(step * step_seconds * 1e9) for step in steps]


def _json_stream(
    writer: Writer, topic: str, schema: Mapping[str, Any], times: Sequence[int], messages: Iterable[Any]
) -> Iterator[_McapMessage]:
    name = f"policyeval.{topic.removeprefix('/').title()}"
    schema_id = writer.register_schema(name, "jsonschema", json.dumps(schema).encode())
    channel = writer.register_channel(topic, "json", schema_id)
    for time, message in zip(times, messages, strict=True):
        yield _McapMessage(time, channel, json.dumps(message, allow_nan=False).encode())


def _protobuf_stream(
    writer: Writer, topic: str, times: Sequence[int], messages: Iterable[Any]
) -> Iterator[_McapMessage]:
    """Yield a topic's messages. A topic that has none is left out of the file."""
    channel = None
    for time, message in zip(times, messages, strict=True):
        if channel is None:
            channel = writer.register_channel(topic, "protobuf", register_schema(writer, type(message)))
        yield _McapMessage(time, channel, message.SerializeToString())


def _step_schema(capture: Capture) -> dict[str, Any]:
    signals = {}
    for name, field in field_names(capture.signals).items():
        signals[field] = _NUMBER if capture.signals[name].ndim == 1 else _NUMBERS
    return _object(
        {
            "step": _NUMBER,
            "observation": _NUMBERS,
            "action": _NUMBERS,
            "reward": _NUMBER,
            "signals": _object(signals),
        }
    )


def _episode_schema(row: EpisodeResult) -> dict[str, Any]:
    checks = dict.fromkeys(field_names(row.checks).values(), _BOOLEAN)
    return _object({"phase": _STRING, "problem": _STRING, "success": _BOOLEAN, "checks": _object(checks)})


def _episode_messages(row: EpisodeResult) -> list[dict[str, Any]]:
    """Return the messages of the /episode topic, for the start and for the end.

    The first already holds the verdict, so that the timeline shows it as a bar and not as a point
    at its edge.
    """
    checks = {field: row.checks[name] for name, field in field_names(row.checks).items()}
    fields = {"phase": row.ending, "problem": row.problem, "success": row.success, "checks": checks}
    end = {name: value for name, value in fields.items() if value is not None}
    return [{**end, "phase": "running"}, end]


def _object(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields}


def _image(jpeg: bytes, nanoseconds: int) -> Any:
    image = CompressedImage(frame_id="world", format="jpeg", data=jpeg)
    image.timestamp.FromNanoseconds(nanoseconds)
    return image
