"""A recording shows the very episode that was judged, and nothing about it can change a verdict."""

import io
import json
import os
import re
import shutil
import struct
import subprocess
from collections import defaultdict
from xml.etree import ElementTree

import av
import mujoco
import numpy as np
import pytest
import xmlschema
from harness import ROOT, Project, slow
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from PIL import Image
from toys import RULE

from pytest_policyeval.recording.mcap.scene import scene_update

JUDGED = """
import json, pathlib

@pytest.mark.success_rule
def test_notes_the_final_state(episode):
    data = episode.mj_data
    pathlib.Path(f"final-{episode._outcome.digest}").write_text(json.dumps([data.xpos.tolist(), data.xquat.tolist()]))
"""
NO_OPENGL = {"MUJOCO_GL": "off"}


def messages(path):
    """Topic -> its decoded messages, read with checksums on."""
    found = defaultdict(list)
    with open(path, "rb") as file:
        for schema, channel, message in make_reader(file, validate_crcs=True).iter_messages():
            decode = (
                json.loads if channel.message_encoding == "json" else DecoderFactory().decoder_for("protobuf", schema)
            )
            found[channel.topic].append(decode(message.data))
    return dict(found)


def recorded(project):
    return [(each["role"], each["episode"]) for each in project.evaluation()["recordings"]]


def mcap_of(project, recording):
    return project.results / recording["files"]["mcap"]


def xyz(vector):
    return [vector.x, vector.y, vector.z]


def assert_ends_as_judged(project):
    rows = {(row["role"], int(row["episode"])): row for row in project.rows()}
    assert project.evaluation()["recordings"]
    for recording in project.evaluation()["recordings"]:
        row, topics = rows[recording["role"], recording["episode"]], messages(mcap_of(project, recording))
        positions, quaternions = json.loads((project.path / f"final-{row['digest']}").read_text())
        last = topics["/tf"][-1].transforms
        np.testing.assert_allclose([xyz(each.translation) for each in last], positions[1:], atol=1e-12)
        np.testing.assert_allclose(
            [[each.rotation.w, *xyz(each.rotation)] for each in last], quaternions[1:], atol=1e-12
        )
        assert [step["step"] for step in topics["/step"]] == list(range(int(row["steps"]) + 1))
        assert sum(step.get("reward", 0) for step in topics["/step"]) == pytest.approx(float(row["total_reward"]))
        assert topics["/episode"][-1]["phase"] == row["ended_by"]
        assert row["recording"] == recording["files"]["mcap"]


@pytest.fixture(scope="module")
def regressed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("regressed"))
    shutil.copytree(ROOT / "examples/cartpole", project.path, dirs_exist_ok=True)
    with open(project.path / "test_cartpole.py", "a") as file:
        file.write(JUDGED)
    project.outcome = project.run("--policy=old.pt", "--compare=new.pt", "--policy-record=4", "--junitxml=pytest.xml")
    assert project.outcome.code == 1
    return project


def test_the_worst_of_each_kind_comes_first_and_regressions_bring_the_baseline(regressed):
    evaluation = regressed.evaluation()
    rewards = {int(row["episode"]): float(row["total_reward"]) for row in regressed.rows() if row["role"] == "policy"}
    worst = [min(group["episodes"], key=rewards.get) for group in evaluation["result"]["failure_groups"]]
    ours = [number for role, number in recorded(regressed) if role == "policy"]
    assert (ours[: len(worst)], len(ours)) == (worst, 4)
    baseline_runs = [number for role, number in recorded(regressed) if role == "baseline"]
    assert baseline_runs == [number for number in ours if number in evaluation["comparison"]["regressed"]] != []


def test_the_last_transforms_are_the_judged_final_state(regressed):
    assert_ends_as_judged(regressed)


def test_frames_and_video_show_movement(regressed):
    recording = regressed.evaluation()["recordings"][0]
    frames = messages(mcap_of(regressed, recording))["/camera"]
    first, last = (np.asarray(Image.open(io.BytesIO(frame.data)), float) for frame in (frames[0], frames[-1]))
    assert (first.std() > 10, abs(first - last).max() > 100) == (True, True)
    with av.open(regressed.results / recording["files"]["mp4"]) as video:
        assert len(list(video.decode(video=0))) == len(frames)


def test_an_independent_reader_agrees_and_checks_the_checksums(regressed, tmp_path):
    reader = ROOT / "tests/support/mcap_reader"
    if not ((reader / "node_modules").exists() or os.environ.get("CI")):
        pytest.skip("run npm install in tests/support/mcap_reader")
    path = mcap_of(regressed, regressed.evaluation()["recordings"][0])
    counts = json.loads(subprocess.run(["node", reader / "read.js", path], capture_output=True, check=True).stdout)
    assert counts == {topic: len(found) for topic, found in messages(path).items()}
    assert set(counts) == {"/scene", "/tf", "/step", "/episode", "/camera"}
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / "damaged.mcap").write_bytes(damaged)
    assert subprocess.run(["node", reader / "read.js", tmp_path / "damaged.mcap"], capture_output=True).returncode != 0


def assert_layouts_fit(project):
    def resolves(message, path):
        for quoted, plain, index in re.findall(r'\."([^"]*)"|\.(\w+)|\[(\d+)\]', path):
            if not (int(index) < len(message) if index else (quoted or plain) in message):
                return False
            message = message[int(index) if index else quoted or plain]
        return isinstance(message, int | float | str)

    for recording in project.evaluation()["recordings"]:
        topics = messages(mcap_of(project, recording))
        for viewer in ("lichtblick", "foxglove"):
            layout = json.loads((project.results / recording["files"][viewer]).read_text())
            assert set(re.findall(r"\w+!\w+", json.dumps(layout["layout"]))) == set(layout["configById"])
            for panel in layout["configById"].values():
                assert panel[f"{viewer}PanelTitle"]
                named = [*panel.get("topics", ()), panel.get("topicPath"), panel.get("imageMode", {}).get("imageTopic")]
                assert set(filter(None, named)) <= set(topics)
                if "followTf" in panel:
                    assert panel["followTf"] in {
                        "world",
                        *(each.child_frame_id for each in topics["/tf"][0].transforms),
                    }
                for line in panel.get("paths", ()):
                    topic, dot, path = line["value"].partition(".")
                    assert any(resolves(message, dot + path) for message in topics[topic]), line


def test_layouts_name_only_what_is_in_their_file(regressed):
    assert_layouts_fit(regressed)
    layout = (regressed.results / regressed.evaluation()["recordings"][0]["files"]["foxglove"]).read_text()
    assert all(name in layout for name in ("3D!", "StateTransitions!", "Image!", "pole angle", "pole upright"))


def test_failed_gates_carry_attachments_in_both_junit_files(regressed):
    for path in (regressed.results / "junit.xml", regressed.path / "pytest.xml"):
        for case in ElementTree.parse(path).iter("testcase"):
            attached = re.findall(r"^\[\[ATTACHMENT\|(.*)\]\]$", case.findtext("system-out", ""), re.MULTILINE)
            assert bool(attached) == (case.find("failure") is not None)
            if attached:
                assert attached[0] == "policyeval-results/report.html"
                assert len({os.path.basename(name) for name in attached}) == 1 + 2 * len(recorded(regressed))
                assert all((regressed.path / name).is_file() for name in attached)


def test_junit_with_attachments_follows_jenkins_schema(regressed, reference_data):
    xmlschema.XMLSchema(reference_data / "junit-10.xsd").validate(regressed.results / "junit.xml")


def test_the_terminal_and_the_csv_name_the_recording_or_say_there_is_none(regressed):
    assert regressed.outcome.says(regressed.evaluation()["recordings"][0]["files"]["mcap"])
    assert [row["recording"] for row in regressed.rows()].count("not recorded") == 200 - len(recorded(regressed))


def test_without_opengl_the_verdict_and_the_scene_stay(project):
    project.write("test_eval.py", RULE, JUDGED)
    run = project.run("--policy=toys:solves_100", "--require-success=1", "--policy-record=10", **NO_OPENGL)
    assert run.code == 0
    assert run.says("Recordings have no video: OpenGL is switched off")
    lowest = sorted(project.rows(), key=lambda row: float(row["total_reward"]))[:3]
    assert recorded(project) == [("policy", int(row["episode"])) for row in lowest]
    assert_ends_as_judged(project)
    assert_layouts_fit(project)


def test_workers_in_folders_of_their_own_give_the_same_recordings(project):
    project.write("test_eval.py", RULE)
    flags = "--policy=toys:solves_70", "--compare=toys:solves_87", "--policy-record=6", "--policy-batch=10"

    def contents():
        return project.csv_bytes(), {
            path.name: path.read_bytes() for path in (project.results / "recordings").iterdir()
        }

    assert project.run(*flags, **NO_OPENGL).code == 0
    serial = contents()
    shutil.rmtree(project.results)
    # Each worker has its own copy of the project, its own working directory and its own temporary folder.
    elsewhere = [project.path.parent / name for name in "ab"]
    for folder in elsewhere:
        shutil.copytree(project.path, folder / "project")
    workers = [f"--tx=popen//chdir={folder / 'project'}//env:TMPDIR={folder}" for folder in elsewhere]
    assert project.run(*flags, "--dist=load", *workers, **NO_OPENGL).code == 0
    assert contents() == serial
    assert not [path for folder in elsewhere for path in folder.rglob("*.mcap")]


@pytest.mark.parametrize("workers", [(), slow(("-n", "2"))])
def test_stopping_at_a_failed_gate_still_records(project, workers):
    project.write(
        "test_eval.py", RULE, "def test_gate(evaluation): evaluation.require_success(0.9)\ndef test_more(): pass"
    )
    assert project.run("--policy=toys:solves_70", "--policy-record=2", "-x", *workers, **NO_OPENGL).code == 1
    assert len(recorded(project)) == 2


def test_a_new_run_removes_the_last_runs_recordings_and_nothing_else(project):
    project.write("test_eval.py", RULE)
    project.run("--policy=toys:solves_70", "--policy-record=2", **NO_OPENGL)
    project.write("policyeval-results/recordings/mine.mcap", "mine")
    assert project.run("--policy=toys:solves_70", "--policy-record=0").says("not recorded")
    assert [path.name for path in (project.results / "recordings").iterdir()] == ["mine.mcap"]


def test_an_episode_that_does_not_repeat_is_not_recorded(project):
    project.write("test_eval.py", RULE)
    project.write(
        "wild.py", "import numpy as np\ndef policy(o): return np.random.default_rng().uniform(-1, 1, (64, 1))"
    )
    run = project.run("--policy=wild:policy", "--policy-record=2", **NO_OPENGL)
    assert (run.code, recorded(project)) == (0, [])
    assert run.says("NOTICE", "a replay did not repeat what was judged")


GYM = """
import os, numpy as np, pytest
from toys import Counter
from pytest_policyeval import GymTask

class Bar(Counter):
    '''Fills with white as it goes, draws from the global generator, and resets itself when it is full.'''
    metadata = {"render_modes": ["rgb_array"]}

    def outcome(self, action):
        info = {'a "name"': np.random.rand(), "never": float("nan")}
        if done := self.t == 4:
            self.reset(seed=0)
        return np.random.rand(), done, False, info

    def render(self):
        if "CRASH" in os.environ:
            os.abort()
        return np.full((33, 47, 3), self.t * 60, np.uint8)

pytestmark = pytest.mark.policyeval(task={"a|b]/c": GymTask(Bar)}, episodes=8, policy="noop")

@pytest.mark.success_rule
def test_early(episode):
    episode.check('is "early"', episode.number != 5)
"""


def test_an_environment_is_rendered_through_rgb_array_to_its_last_state(project):
    project.write("test_eval.py", GYM)
    assert project.run("--policy-record=1").code == 0
    (recording,) = project.evaluation()["recordings"]
    assert re.fullmatch(r"recordings/a_b_c\w+-episode-5-policy.mcap", recording["files"]["mcap"])
    frames = messages(mcap_of(project, recording))["/camera"]
    assert [np.asarray(Image.open(io.BytesIO(frame.data))).mean() for frame in frames] == pytest.approx(
        [0, 60, 120, 180, 240], abs=2
    )
    assert_layouts_fit(project)


def test_a_crash_while_rendering_costs_only_the_video(project):
    project.write("test_eval.py", GYM)
    run = project.run("--policy-record=1", "--require-success=0.8", CRASH="1")
    assert (run.code, recorded(project)) == (0, [("policy", 5)])
    assert run.says("rendering crashed with SIGABRT")


def test_a_gymnasium_mujoco_environment_is_recorded_through_its_model(project):
    project.write("test_eval.py", RULE.replace("Slider()", "'Hopper-v5'").replace('final["v"]', "steps"), JUDGED)
    assert project.run("--policy=random", "--episodes=6", "--policy-record=1").code == 0
    assert_ends_as_judged(project)
    assert project.evaluation()["recordings"][0]["no_video"] is None
    assert not (project.path / "MUJOCO_LOG.TXT").exists()


def test_an_episode_that_blew_up_is_recorded_with_no_nan(project):
    project.write("test_eval.py", RULE)
    project.write("sick.py", "import numpy as np\ndef policy(o): return np.where(o[:, 1:] > 0.25, np.nan, 1.0)")
    assert project.run("--policy=sick:policy", "--policy-record=1", **NO_OPENGL).code == 0
    topics = messages(mcap_of(project, project.evaluation()["recordings"][0]))
    assert (len(topics["/step"]), topics["/episode"][-1]["problem"]) == (4, "the action was not finite")
    assert_layouts_fit(project)


@pytest.mark.slow
def test_200_recordings_take_about_the_memory_of_20(project):
    project.write(
        "conftest.py",
        """
        import pathlib, sys, tracemalloc
        import pytest_policyeval.recording.recorder, pytest_policyeval.reports.write

        # Python's table of interned strings must not double, by 4 MB, in only one of the runs.
        interned = [sys.intern(f"filler {number}") for number in range(400_000)]

        def pytest_runtestloop():
            tracemalloc.start()

        def pytest_unconfigure():
            pathlib.Path("peak").write_text(str(tracemalloc.get_traced_memory()[1]))
        """,
    )
    wide = "class Wide(Slider):\n    def observe(self, sim): return sim.rng.uniform(size=400)"
    project.write(
        "test_eval.py", RULE, wide, "pytestmark = pytest.mark.policyeval(task=Wide(), episodes=200, batch=20)"
    )
    peaks = {}
    for count in (20, 200):
        assert (
            project.run("--policy=toys:solves_0", f"--policy-record={count}", "-k", "episode-0", **NO_OPENGL).code == 0
        )
        assert len(recorded(project)) == count
        peaks[count] = int((project.path / "peak").read_text())
    written = sum(path.stat().st_size for path in (project.results / "recordings").iterdir())
    assert peaks[200] - peaks[20] < 0.15 * written


SHAPES = """
<mujoco>
  <asset>
    <mesh name="wedge" vertex="0 0 0  0.4 0 0  0 0.2 0  0 0 0.1"/>
    <hfield name="hill" nrow="2" ncol="3" size="3 2 0.5 0.1" elevation="0 0 0  0 0 1"/>
    <material name="green" rgba="0 1 0 1"/>
  </asset>
  <worldbody>
    <geom type="plane" size="2 3 1"/><geom type="hfield" hfield="hill"/>
    <body name="ball">
      <geom size="0.1" rgba="1 0 0 0.5"/><geom size="9" group="3"/><geom size="9" rgba="0 0 0 0"/>
    </body>
    <body name="egg"><geom type="ellipsoid" size="0.1 0.2 0.3" material="green"/></body>
    <body name="can"><geom type="cylinder" size="0.1 0.4"/></body>
    <body name="pill"><geom type="capsule" fromto="0 0 0 1 0 0" size="0.1"/></body>
    <body><geom type="box" size="0.1 0.2 0.3" pos="1 2 3"/></body>
    <body name="wedge"><geom type="mesh" mesh="wedge"/></body>
  </worldbody>
</mujoco>
"""


def test_every_kind_of_geom_has_its_size_place_and_colour():
    model = mujoco.MjModel.from_xml_string(SHAPES)
    bodies = {entity.frame_id: entity for entity in scene_update(model).entities}
    (ball,), (egg,), (can,), (box,) = (
        bodies["ball"].spheres,
        bodies["egg"].spheres,
        bodies["can"].cylinders,
        bodies["body 5"].cubes,
    )
    assert (xyz(ball.size), ball.color.r, ball.color.a) == ([0.2] * 3, 1, 0.5)
    assert (xyz(egg.size), egg.color.r, egg.color.g) == ([0.2, 0.4, 0.6], 0, 1)
    assert (xyz(can.size), can.top_scale, can.bottom_scale) == ([0.2, 0.2, 0.8], 1, 1)
    assert (xyz(box.size), xyz(box.pose.position)) == ([0.2, 0.4, 0.6], [1, 2, 3])
    ends = sorted(xyz(end.pose.position) for end in bodies["pill"].spheres)
    np.testing.assert_allclose(ends, [[0, 0, 0], [1, 0, 0]], atol=1e-9)
    assert xyz(bodies["world"].cubes[0].size)[:2] == [4, 6]
    (hill,) = bodies["world"].triangles
    # In MJCF, the last row of a height field is the one at the least y.
    assert (max(map(xyz, hill.points), key=lambda point: point[2]), len(hill.indices)) == ([3, -2, 0.5], 12)

    (wedge,) = bodies["wedge"].models
    (length,) = struct.unpack_from("<I", wedge.data, 12)
    document = json.loads(wedge.data[20 : 20 + length])
    assert (wedge.data[:4], document["accessors"][1]["count"]) == (b"glTF", 12)
    x, up, minus_y = np.frombuffer(wedge.data, "<f4", 12, 28 + length).reshape(4, 3).T
    turn, orientation = np.zeros(9), wedge.pose.orientation
    mujoco.mju_quat2Mat(turn, np.array([orientation.w, *xyz(orientation)]))
    corners = np.stack([x, -minus_y, up], axis=1) @ turn.reshape(3, 3).T + xyz(wedge.pose.position)
    np.testing.assert_allclose(corners, [[0, 0, 0], [0.4, 0, 0], [0, 0.2, 0], [0, 0, 0.1]], atol=1e-6)


def test_a_slow_replay_costs_the_recording_and_not_the_verdict(project):
    slow = """
        import time

        class Tires(Slider):
            def substep(self, sim):
                time.sleep(0.5 * pathlib.Path("judged").exists())

        pytestmark = pytest.mark.policyeval(task=Tires(), episodes=8)

        def test_gate(evaluation):
            evaluation.require_success(0)
            pathlib.Path("judged").touch()
        """
    project.write("test_eval.py", RULE, "import pathlib", slow)
    run = project.run("--policy=toys:solves_0", "--policy-record=1", "--policy-timeout=3", **NO_OPENGL)
    assert (run.code, recorded(project)) == (0, [])
    assert run.says("came too near to --policy-timeout")
