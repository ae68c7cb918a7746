"""Camera shifts and lighting in what a policy sees, and pushes in recordings."""

import io
import json

import numpy as np
import pytest
from harness import slow
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from PIL import Image
from scipy.spatial.transform import Rotation

SCENE = '''
import gymnasium, mujoco, numpy as np, pytest
from pytest_policyeval import GymTask, MujocoTask, vary
from pytest_policyeval.tasks.mujoco_common.opengl import working_backend
from pytest_policyeval.tasks.mujoco_common.renderer import Renderer, named_camera

XML = """
<mujoco>
  <statistic extent="2"/>
  <visual>
    <headlight ambient="0.1 0.1 0.1" diffuse="0.2 0.2 0.2" specular="0 0 0"/><quality shadowsize="0" offsamples="0"/>
  </visual>
  <worldbody>
    <light pos="0 0 5" directional="true" diffuse="0.3 0.3 0.3" specular="0 0 0" castshadow="false"/>
    <camera name="top" pos="0 0 3" mode="MODE"/>
    <geom type="plane" size="9 9 1" rgba="1 1 1 1"/>
    <body name="puck" pos="0 0 0.2"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" rgba="0 0 1 1"/></body>
  </worldbody>
  <actuator><motor joint="x"/></actuator>
</mujoco>
"""

class Sees(MujocoTask):
    model = mujoco.MjSpec.from_string(XML)
    substeps, time_limit = 20, 0.08

    def observe(self, sim):
        return {"camera": sim.cam_xpos[:, 0], "image": sim.render("top", width=16, height=16)}

class SeesEnv(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = None

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.data = mujoco.MjData(self.model)
        self.renderer = None

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)
        return self.look(), {}

    def step(self, action):
        mujoco.mj_step(self.model, self.data)
        return self.look(), 0.0, False, False, {}

    def look(self):
        self.renderer = self.renderer or Renderer(self.model, 16, 16, working_backend(), quick=True)
        image = self.renderer.picture(self.model, self.data, named_camera(self.model, "top"))
        return {"camera": self.data.cam_xpos[0].copy(), "image": image}

    def close(self):
        if self.renderer:
            self.renderer.close()

class SeesAgain(SeesEnv):
    _get_obs = SeesEnv.look

def policy(observation):
    with open("seen.txt", "a") as file:
        for camera, image in zip(observation["camera"], observation["image"]):
            print(*camera.tolist(), image[0, 0, 0], file=file)
    return np.zeros((len(observation["image"]), 1))

@pytest.mark.success_rule
def test_lasts(episode):
    assert episode.survived

CONDITIONS = {"shift": vary.CameraShift("top", 0.1, 0.5), "light": vary.Lighting(0.2, 1.5)}
'''
MARKER = "pytestmark = pytest.mark.policyeval(task={}, policy=policy, conditions=CONDITIONS, episodes=3, batch=3)"


@pytest.mark.parametrize(
    ("task", "mode", "flags"),
    [
        slow("Sees()", "fixed", []),
        ("Sees()", "track", []),
        pytest.param("Sees()", "track", ["--policy-engine=warp"], marks=[pytest.mark.warp, pytest.mark.slow]),
        ("GymTask(SeesAgain, max_steps=2, reuse=True)", "track", []),
    ],
)
def test_the_camera_moves_and_the_lights_dim_from_the_first_picture_on(project, task, mode, flags):
    project.write("test_eval.py", SCENE.replace("MODE", mode), MARKER.format(task))
    assert project.run("--policy-spot-check=off", *flags).code == 0
    # The last two steps are those of the episodes that count.
    seen = np.loadtxt(project.path / "seen.txt")[-6:].reshape(2, 3, 4)
    shifts, lights = np.array([[row["condition:shift"], row["condition:light"]] for row in project.rows()], float).T
    for step in seen:
        moved = step[:, :3] - (0, 0, 3)
        assert np.linalg.norm(moved, axis=1) == pytest.approx(shifts, rel=1e-5)
        assert np.linalg.matrix_rank(moved) == 3
        # The white floor faces the light of 0.3, and the headlight of 0.1 and 0.2.
        assert step[:, 3] == pytest.approx(255 * 0.6 * lights, abs=1.5)


def test_a_first_picture_that_cannot_be_taken_again_gets_a_notice(project):
    project.write("test_eval.py", SCENE.replace("MODE", "fixed"), MARKER.format("GymTask(SeesEnv, max_steps=2)"))
    run = project.run("--policy-spot-check=off")
    assert run.code == 0
    assert run.says("first picture has no camera shift or lighting", "_get_obs()")


PUSHED = """
class Pushed(Sees):
    time_limit = 0.8

    def observe(self, sim):
        return sim.qpos

push = vary.Push("puck", 3, 3, between=(0.2, 0.2), direction=(1, 1, 0))
pytestmark = pytest.mark.policyeval(task=Pushed(), policy="noop", conditions={"shove": push}, episodes=1)
"""


def test_a_recording_shows_the_push_while_it_acts(project):
    project.write("test_eval.py", SCENE.replace("MODE", "fixed"), PUSHED)
    assert project.run("--policy-record=1").code == 0
    (recording,) = project.evaluation()["recordings"]
    topics = {}
    with open(project.results / recording["files"]["mcap"], "rb") as file:
        reader = make_reader(file, decoder_factories=[DecoderFactory()])
        for _, channel, message, content in reader.iter_decoded_messages(topics=["/pushes", "/camera"]):
            topics.setdefault(channel.topic, {})[round(message.log_time / 0.04e9)] = content
    pushed_steps = [5, 6, 7, 8, 9]

    updates = topics["/pushes"]
    assert list(updates) == [0, *pushed_steps, 10]
    assert [step for step, update in updates.items() if update.entities] == pushed_steps
    (arrow,) = updates[5].entities[0].arrows
    position, turn = arrow.pose.position, arrow.pose.orientation
    assert [position.x, position.y, position.z] == pytest.approx([0, 0, 0.2])
    assert Rotation.from_quat([turn.x, turn.y, turn.z, turn.w]).apply([1, 0, 0]) == pytest.approx([0.5**0.5] * 2 + [0])
    layout = json.loads((project.results / recording["files"]["lichtblick"]).read_text())
    assert layout["configById"]["3D!robot"]["topics"]["/pushes"]["visible"]

    def red_pixels(frame):
        pixels = np.array(Image.open(io.BytesIO(frame.data)), int)
        return np.argwhere(pixels[..., 0] > pixels[..., 2] + 80)

    assert [step for step, frame in topics["/camera"].items() if len(red_pixels(frame))] == pushed_steps
    # From above, it points up and to the right, from the picture's middle. It is 1 m long, and 2.8 m from the camera.
    reach = 0.5**0.5 / 2.8 * 160 / np.tan(np.pi / 8)
    rows, columns = red_pixels(topics["/camera"][5]).T
    assert [160 - rows.min(), columns.max() - 240] == pytest.approx([reach, reach], abs=6)
