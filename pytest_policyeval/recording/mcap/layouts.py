"""This module makes viewer layouts that name only what one recording's file holds."""

import json
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.recording.capture import Capture
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose

from .scene import frame_names
from .writer import CAMERA, EPISODE, PUSHES, SCENE, STEP, field_names, step_messages

_VIEWERS = ("lichtblick", "foxglove")
_MAX_LINES = 8
# A panel's id is its type, then "!", then its name.
_TIMELINE = "StateTransitions!timeline"


def layouts(row: EpisodeResult, capture: Capture, has_camera: bool) -> dict[str, bytes]:
    """Return a layout file for each viewer.

    The robot and its timeline are on the left, and the plots are on the right.

    Args:
        row: The episode's result.
        capture: The episode's samples.
        has_camera: Whether the recording has camera frames.
    """
    views = {}
    if capture.model is not None:
        views["3D!robot"] = _robot_view(capture)
    if has_camera:
        views["Image!camera"] = {"imageMode": {"imageTopic": CAMERA}}
    data = _data_panels(capture)
    panels = {**views, _TIMELINE: _timeline(row), **data}

    left: Any = _TIMELINE
    if views:
        left = _split("column", _split_evenly("row", list(views)), _TIMELINE, 72)
    arrangement = _split("row", left, _split_evenly("column", list(data)), 60)
    return {viewer: _layout_file(viewer, panels, arrangement) for viewer in _VIEWERS}


def _layout_file(viewer: str, panels: dict[str, Any], arrangement: dict[str, Any]) -> bytes:
    configs = {}
    for panel_id, panel in panels.items():
        title = panel_id.partition("!")[2].title()
        configs[panel_id] = {f"{viewer}PanelTitle": title, **panel}
    layout = {
        "configById": configs,
        "globalVariables": {},
        "userNodes": {},
        "playbackConfig": {"speed": 1},
        "layout": arrangement,
    }
    return json.dumps(layout, indent=1).encode()


def _timeline(row: EpisodeResult) -> dict[str, Any]:
    paths = [f"{EPISODE}.phase"]
    if row.success is not None:
        paths.append(f"{EPISODE}.success")
    paths += [f'{EPISODE}.checks."{field}"' for field in field_names(row.checks).values()]
    return _plot(paths)


def _data_panels(capture: Capture) -> dict[str, Any]:
    """Return plots of the signals, actions and rewards, and a panel of raw messages."""
    # A field is in the file if any step has it.
    fields: dict[str, Any] = {}
    signals: dict[str, Any] = {}
    for message in step_messages(capture):
        fields |= message
        signals |= message["signals"]

    panels = {}
    signal_paths = []
    for field, value in signals.items():
        signal_paths += _message_paths(f'{STEP}.signals."{field}"', value)
    plotted = ["action", "reward"]
    if signal_paths:
        panels["Plot!signals"] = _plot(signal_paths)
    else:
        plotted.append("observation")
    for name in plotted:
        if name in fields:
            panels[f"Plot!{name}"] = _plot(_message_paths(f"{STEP}.{name}", fields[name]))
    panels["RawMessages!step"] = {"topicPath": STEP}
    return panels


def _message_paths(path: str, value: Any) -> list[str]:
    """Return a message path for each number in a field."""
    if isinstance(value, list):
        return [f"{path}[{index}]" for index in range(len(value))]
    return [path]


def _plot(paths: list[str]) -> dict[str, Any]:
    lines = [{"value": path, "enabled": True, "timestampMethod": "receiveTime"} for path in paths[:_MAX_LINES]]
    axes = {"xAxisVal": "timestamp", "showXAxisLabels": True, "showYAxisLabels": True}
    return {"paths": lines, "isSynced": True, "showLegend": True, "legendDisplay": "floating", **axes}


def _robot_view(capture: Capture) -> dict[str, Any]:
    """Return a 3D panel that is close to the robot, and follows it if it travels far."""
    model = capture.model
    data = mujoco.MjData(model)
    apply_pose(model, data, capture.poses[0])
    start = data.xpos.copy()
    apply_pose(model, data, capture.poses[-1])
    travelled = np.linalg.norm(data.xpos - start, axis=1)
    if travelled.max() > model.stat.extent:
        followed_body = int(model.body_rootid[travelled.argmax()])
        target_offset = [0, 0, 0]
    else:
        # Body 0 is the world.
        followed_body = 0
        target_offset = model.stat.center.tolist()
    camera = {
        "distance": 1.6 * float(model.stat.extent),
        "perspective": True,
        "phi": 65,
        "thetaOffset": 15,
        "target": [0, 0, 0],
        "targetOffset": target_offset,
        "targetOrientation": [0, 0, 0, 1],
        "fovy": 45,
        "near": 0.01,
        "far": 500,
    }
    topics = {SCENE: {"visible": True, "showOutlines": False}}
    if capture.pushes:
        topics[PUSHES] = topics[SCENE]
    return {
        "followTf": frame_names(model)[followed_body],
        "followMode": "follow-position",
        "cameraState": camera,
        "scene": {"transforms": {"showLabel": False, "axisScale": 0, "lineWidth": 0, "enablePreloading": True}},
        "topics": topics,
        "layers": {},
        "transforms": {},
    }


def _split(direction: str, first: Any, second: Any, percent: float) -> dict[str, Any]:
    return {"direction": direction, "first": first, "second": second, "splitPercentage": percent}


def _split_evenly(direction: str, panels: list[str]) -> Any:
    first, *rest = panels
    if not rest:
        return first
    return _split(direction, first, _split_evenly(direction, rest), 100 / len(panels))
