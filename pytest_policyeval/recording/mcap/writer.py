"""One episode as an MCAP file."""

import heapq
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from mcap.writer import Writer
from mcap_protobuf.schema import register_schema

from pytest_policyeval.recording.capture import Capture
from pytest_policyeval.schema.episode_result import EpisodeResult

from .scene import scene_update, transforms

SCENE, TRANSFORMS, CAMERA, STEP, EPISODE = "/scene", "/tf", "/camera", "/step", "/episode"

_NUMBER = {"type": "number"}
_NUMBERS = {"type": "array", "items": _NUMBER}


def field_names(names: Iterable[str]) -> dict[str, str]:
    """Users' names as fields that a viewer's message path can quote."""
    fields: dict[str, str] = {}
    for name in names:
        field = re.sub(r'["\\\x00-\x1f]', "_", name)
        while field in fields.values():
            field += "_"
        fields[name] = field
    return fields


def step_messages(tape: Capture) -> Iterator[dict[str, Any]]:
    """Viewers refuse NaN and null, so a value that is not finite is left out."""

    def finite(values: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {name: np.asarray(value) for name, value in values.items()}
        return {name: array.tolist() for name, array in arrays.items() if array.size and np.isfinite(array).all()}

    fields = field_names(tape.signals)
    for index, step in enumerate(tape.steps):
        signals = {fields[name]: values[index - 1] for name, values in tape.signals.items() if index}
        values = {"observation": tape.observations[index], "action": tape.actions[index], "reward": tape.rewards[index]}
        yield {"step": step, **finite(values), "signals": finite(signals)}


def mcap_bytes(
    row: EpisodeResult, tape: Capture, frames: Sequence[tuple[int, bytes]], seconds: float, about: Mapping[str, str]
) -> bytes:
    file = io.BytesIO()
    writer = Writer(file, enable_data_crcs=True)
    writer.start(library="pytest-policyeval")
    writer.add_metadata("episode", dict(about))

    def clock(steps: Iterable[int]) -> list[int]:
        return [round(step * seconds * 1e9) for step in steps]

    def as_json(topic: str, fields: Mapping[str, Any], times: Sequence[int], messages: Iterable[Any]) -> Iterator[Any]:
        schema = writer.register_schema(
            f"policyeval.{topic[1:].title()}", "jsonschema", json.dumps(_object(fields)).encode()
        )
        channel = writer.register_channel(topic, "json", schema)
        return (
            (time, channel, json.dumps(each, allow_nan=False).encode())
            for time, each in zip(times, messages, strict=True)
        )

    def as_protobuf(topic: str, times: Sequence[int], messages: Iterable[Any]) -> Iterator[Any]:
        channel = None
        for time, message in zip(times, messages, strict=True):
            channel = channel or writer.register_channel(topic, "protobuf", register_schema(writer, type(message)))
            yield time, channel, message.SerializeToString()

    signals = {
        field: _NUMBER if tape.signals[name].ndim == 1 else _NUMBERS
        for name, field in field_names(tape.signals).items()
    }
    step_fields = {
        "step": _NUMBER,
        "observation": _NUMBERS,
        "action": _NUMBERS,
        "reward": _NUMBER,
        "signals": _object(signals),
    }
    checks = {field: row.checks[name] for name, field in field_names(row.checks).items()}
    episode_fields = {
        **dict.fromkeys(("phase", "problem"), {"type": "string"}),  # noqa: RUF024
        "success": {"type": "boolean"},
        "checks": _object({field: {"type": "boolean"} for field in checks}),
    }
    ending = {"phase": row.ending, "problem": row.problem, "success": row.success, "checks": checks}
    ending = {name: value for name, value in ending.items() if value is not None}
    # The verdict is known from the start, so that the timeline shows it as a bar and not as a point at its edge.
    phases = [{**ending, "phase": "running"}, ending]
    frame_times = clock(step for step, _ in frames)
    streams = [
        as_json(STEP, step_fields, clock(tape.steps), step_messages(tape)),
        as_json(EPISODE, episode_fields, clock((0, row.steps)), phases),
        as_protobuf(
            CAMERA, frame_times, (_image(jpeg, time) for (_, jpeg), time in zip(frames, frame_times, strict=True))
        ),
    ]
    if tape.model is not None:
        streams.append(
            as_protobuf(TRANSFORMS, clock(tape.steps), transforms(tape.model, tape.poses, clock(tape.steps)))
        )
        streams.append(as_protobuf(SCENE, [0], [scene_update(tape.model)]))
    for time, channel, content in heapq.merge(*streams, key=lambda message: message[0]):
        writer.add_message(channel, log_time=time, publish_time=time, data=content)
    writer.finish()  # type: ignore[no-untyped-call]
    return file.getvalue()


def _object(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields}


def _image(jpeg: bytes, nanoseconds: int) -> Any:
    image = CompressedImage(frame_id="world", format="jpeg", data=jpeg)
    image.timestamp.FromNanoseconds(nanoseconds)
    return image
