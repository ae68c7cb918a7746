"""Viewer layouts that fit one recording: they name only what is in its file."""

import json
from typing import Any

import mujoco
import numpy as np

from pytest_policyeval.recording.capture import Capture
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.tasks.mujoco_common.poses import apply_pose

from .scene import frame_names
from .writer import CAMERA, EPISODE, SCENE, STEP, field_names, step_messages

_MOST_LINES = 8


def layouts(row: EpisodeResult, tape: Capture, has_camera: bool) -> dict[str, bytes]:
    """By viewer. The robot and its timeline are on the left, and the data on the right."""
    present: dict[str, Any] = {}
    signals: dict[str, Any] = {}
    for message in step_messages(tape):
        present |= message
        signals |= message["signals"]
    timeline = [f"{EPISODE}.phase", *([] if row.success is None else [f"{EPISODE}.success"])]
    timeline += [f'{EPISODE}.checks."{field}"' for field in field_names(row.checks).values()]
    plots = {
        "Signals": [path for field, value in signals.items() for path in _paths(f'{STEP}.signals."{field}"', value)],
        **{name.title(): _paths(f"{STEP}.{name}", present[name]) for name in ("action", "reward") if name in present},
    }
    plots["Observation"] = [] if plots["Signals"] else _paths(f"{STEP}.observation", present.get("observation", []))
    views = {} if tape.model is None else {"3D!robot": _robot_view(tape)}
    views |= {"Image!camera": {"imageMode": {"imageTopic": CAMERA}}} if has_camera else {}
    data = {f"Plot!{title.lower()}": _plot(paths) for title, paths in plots.items() if paths}
    data["RawMessages!step"] = {"topicPath": STEP}
    panels = {**views, "StateTransitions!timeline": _plot(timeline), **data}
    left = (
        _split("column", _even("row", list(views)), "StateTransitions!timeline", 72)
        if views
        else "StateTransitions!timeline"
    )
    arrangement = _split("row", left, _even("column", list(data)), 60)
    return {
        viewer: json.dumps(
            {
                "configById": {
                    key: {f"{viewer}PanelTitle": key.partition("!")[2].title(), **panel}
                    for key, panel in panels.items()
                },
                "globalVariables": {},
                "userNodes": {},
                "playbackConfig": {"speed": 1},
                "layout": arrangement,
            },
            indent=1,
        ).encode()
        for viewer in ("lichtblick", "foxglove")
    }


def _paths(path: str, value: Any) -> list[str]:
    return [f"{path}[{index}]" for index in range(len(value))] if isinstance(value, list) else [path]


def _plot(paths: list[str]) -> dict[str, Any]:
    lines = [{"value": path, "enabled": True, "timestampMethod": "receiveTime"} for path in paths[:_MOST_LINES]]
    axes = {"xAxisVal": "timestamp", "showXAxisLabels": True, "showYAxisLabels": True}
    return {"paths": lines, "isSynced": True, "showLegend": True, "legendDisplay": "floating", **axes}


def _robot_view(tape: Capture) -> dict[str, Any]:
    """Close enough to see the robot, and following it if it leaves the spot."""
    model, data, places = tape.model, mujoco.MjData(tape.model), []
    for pose in (tape.poses[0], tape.poses[-1]):
        apply_pose(model, data, pose)
        places.append(data.xpos.copy())
    travelled = np.linalg.norm(places[1] - places[0], axis=1)
    leaves = travelled.max() > model.stat.extent
    followed = int(model.body_rootid[travelled.argmax()]) if leaves else 0
    camera = {
        "distance": 1.6 * float(model.stat.extent),
        "perspective": True,
        "phi": 65,
        "thetaOffset": 15,
        "target": [0, 0, 0],
        "targetOffset": [0, 0, 0] if leaves else model.stat.center.tolist(),
        "targetOrientation": [0, 0, 0, 1],
        "fovy": 45,
        "near": 0.01,
        "far": 500,
    }
    return {
        "followTf": frame_names(model)[followed],
        "followMode": "follow-position",
        "cameraState": camera,
        "scene": {"transforms": {"showLabel": False, "axisScale": 0, "lineWidth": 0, "enablePreloading": True}},
        "topics": {SCENE: {"visible": True, "showOutlines": False}},
        "layers": {},
        "transforms": {},
    }


def _split(direction: str, first: Any, second: Any, percent: float) -> dict[str, Any]:
    return {"direction": direction, "first": first, "second": second, "splitPercentage": percent}


def _even(direction: str, panels: list[str]) -> Any:
    return (
        panels[0] if len(panels) == 1 else _split(direction, panels[0], _even(direction, panels[1:]), 100 / len(panels))
    )
