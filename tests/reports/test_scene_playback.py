"""report.html plays a MuJoCo episode in 3D, in a real browser, with no rendering on the machine that ran it."""

import io
import json
import re
import warnings

import mujoco
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from pytest_policyeval import MujocoTask, evaluate
from pytest_policyeval.recording.page_meshes import packed_mesh
from pytest_policyeval.recording.shapes import visible_shapes

ARM = """
<mujoco>
  <option timestep="0.01"/>
  <!-- A robot that has only collision shapes must show too. -->
  <default><geom group="3"/></default>
  <asset><mesh name="wedge" vertex="0 0 0  .3 0 0  0 .2 0  0 0 .1"/></asset>
  <worldbody>
    <geom type="plane" group="0" size="0 0 1" rgba=".5 .5 .5 1"/>
    <body pos="0 0 1">
      <joint name="slide" type="slide" axis="1 0 0" damping="20"/>
      <geom type="box" size=".2 .1 .1" rgba="1 0 0 1" mass="1"/>
      <body pos=".5 0 0" euler="10 20 30">
        <joint type="ball" pos="-.3 0 0"/>
        <geom type="ellipsoid" size=".15 .1 .12" pos=".1 0 0" euler="0 40 0" rgba="0 0 1 1" mass=".1"/>
        <geom type="mesh" mesh="wedge" pos="0 0 .2" rgba="0 1 0 1" mass=".01"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="slide" ctrlrange="-30 30"/></actuator>
</mujoco>
"""
STEPS = 100
# Keeps the matrices that reach WebGL for the last picture, by their colour.
SPY = """() => {
  const { gl, uniforms } = Painter.shared;
  const [setMatrix, setColour, clear] = [gl.uniformMatrix4fv, gl.uniform4fv, gl.clear].map((each) => each.bind(gl));
  let matrix;
  window.pictures = [];
  gl.clear = (bits) => (pictures.push({}), clear(bits));
  gl.uniformMatrix4fv = (where, transpose, values) => setMatrix(where, transpose, (matrix = values));
  gl.uniform4fv = (where, rgba) => ((pictures.at(-1)[rgba.join()] = matrix), setColour(where, rgba));
}"""
NO_WEBGL = """
const { getContext } = HTMLCanvasElement.prototype;
HTMLCanvasElement.prototype.getContext = function (kind) { return kind === "2d" ? getContext.call(this, kind) : null; };
"""
RED, BLUE, GREEN = "1,0,0,1", "0,0,1,1", "0,1,0,1"


class Arm(MujocoTask):
    model, time_limit = mujoco.MjSpec.from_string(ARM), STEPS * 0.01

    def observe(self, sim):
        return sim.qpos

    def signals(self, sim):
        return {"x": sim.qpos[:, 0]}


def pushing(force):
    return lambda observation: np.full((len(observation), 1), force)


def stays_near(episode):
    episode.always("stayed near", episode.trace["x"] < 0.5)


def simulated(force, steps):
    model = mujoco.MjModel.from_xml_string(ARM)
    data = mujoco.MjData(model)
    data.ctrl = force
    for _ in range(steps):
        mujoco.mj_step(model, data)
    mujoco.mj_kinematics(model, data)
    return data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    out = tmp_path_factory.mktemp("arm")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("pytest_policyeval.recording.video.render.working_backend", lambda: "none")
        evaluate(pushing(25), Arm(), compare=pushing(-5), rules=[stays_near], episodes=2, batch=2, out=out)
    return out / "report.html"


@pytest.fixture
def page(visit, report):
    page = visit(report)
    page.locator(".screen canvas").first.scroll_into_view_if_needed()
    return page


def picture(page):
    return np.asarray(Image.open(io.BytesIO(page.locator(".screen canvas").first.screenshot())).convert("RGB"), int)


def pixels_of(pixels, channel):
    """The columns and the rows in which one colour stands out."""
    others = np.delete(pixels, channel, axis=2).max(axis=2)
    return np.nonzero((pixels[..., channel] > 90) & (others < 20))[::-1]


def test_the_poses_drawn_at_a_step_are_the_simulators(page):
    picture(page)
    page.evaluate(SPY)
    for step in (0, 1, 37, STEPS):
        page.get_by_label("Step").fill(str(step))
        for drawn, force in zip(page.evaluate("pictures.slice(-2)"), (25, -5), strict=True):
            data = simulated(force, step)
            for geom, colour in enumerate((RED, BLUE, GREEN), 1):
                matrix = np.reshape(drawn[colour], (4, 4)).T
                sizes = np.linalg.norm(matrix[:3, :3], axis=0)
                np.testing.assert_allclose(matrix[:3, 3], data.geom_xpos[geom], atol=1e-5)
                np.testing.assert_allclose((matrix[:3, :3] / sizes).ravel(), data.geom_xmat[geom], atol=1e-5)
                np.testing.assert_allclose(sizes, data.model.geom_size[geom], atol=1e-5)


def test_the_camera_follows_turns_and_zooms(page):
    step = page.get_by_label("Step")
    step.fill("0")
    start = picture(page)
    (red_x, _), (blue_x, blue_y), (_, green_y) = (pixels_of(start, channel) for channel in (0, 2, 1))
    # MuJoCo's first view looks along y, so x grows to the right.
    assert red_x.mean() < blue_x.mean()
    assert green_y.mean() < blue_y.mean()

    page.get_by_role("button", name="Zoom out").click(click_count=2)
    assert len(pixels_of(picture(page), 0)[0]) / len(red_x) == pytest.approx(1.25**-4, abs=0.05)
    page.get_by_label("Follow").uncheck()
    step.fill("80")
    held_x = pixels_of(picture(page), 0)[0].mean()
    page.get_by_label("Follow").check()
    assert held_x - 50 > pixels_of(picture(page), 0)[0].mean() > start.shape[1] / 3

    step.fill("0")
    page.get_by_role("button", name="Reset view").click()
    box = page.locator(".screen canvas").first.bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 460, box["y"] + 100)
    page.mouse.up()
    behind = picture(page)
    assert pixels_of(behind, 0)[0].mean() > pixels_of(behind, 2)[0].mean()


def test_the_ghost_is_the_baseline_in_the_policys_scene(page):
    picture(page)
    page.get_by_label("Step").fill("20")
    page.evaluate(SPY)
    page.get_by_label("Baseline as a ghost").check()
    policy, baseline = page.evaluate("pictures.slice(-2)")
    (ghost,) = policy.keys() - baseline.keys()
    assert policy[ghost] == baseline[GREEN] != policy[GREEN]


def test_it_opens_at_the_moment_of_failure_marks_it_and_jumps_back_to_it(page):
    first = next(step for step in range(STEPS) if simulated(25, step).qpos[0] >= 0.5)
    step = page.get_by_label("Step")
    expect(step).to_have_value(str(first))
    track, mark = step.bounding_box(), page.locator(".failure-mark").bounding_box()
    share = (mark["x"] + mark["width"] / 2 - track["x"] - 8) / (track["width"] - 16)
    assert share == pytest.approx(first / STEPS, abs=0.005)
    expect(page.locator(".plot .failure").first).to_have_attribute("x1", f"{first}.00")
    page.get_by_label("Forward by one").click()
    expect(step).to_have_value(str(first + 1))
    page.get_by_role("button", name=f"“stayed near” failed at step {first}").click()
    expect(step).to_have_value(str(first))


def test_without_webgl_the_plots_still_play(page):
    page.add_init_script(NO_WEBGL)
    page.reload()
    expect(page.locator(".screen")).to_have_count(0)
    expect(page.locator(".no-screen").first).to_contain_text("This browser has no WebGL 2")
    page.get_by_label("Step").fill("1")
    expect(page.locator(".plot figcaption span").first).to_have_text(f"{simulated(25, 1).qpos[0]:.4g}")


def test_a_model_and_its_mesh_are_stored_once(report):
    text = report.read_text()
    shared = json.loads(re.search(r'id="scenes">(.*?)</script>', text)[1])
    assert (text.count('"poses":'), len(shared["models"]), len(shared["meshes"])) == (4, 1, 1)


def test_a_fine_mesh_is_made_coarser_and_keeps_its_shape():
    around, up = np.meshgrid(np.linspace(0, 2 * np.pi, 400), np.linspace(0, np.pi, 300))
    ball = np.stack([np.sin(up) * np.cos(around), np.sin(up) * np.sin(around), np.cos(up)], axis=-1).reshape(-1, 3)
    corner = np.arange(len(ball)).reshape(up.shape)[:-1, :-1].ravel()
    triangles = np.stack([corner, corner + 1, corner + 401, corner, corner + 401, corner + 400], axis=1).reshape(-1, 3)
    packed = packed_mesh(2 * ball, triangles)
    points = np.frombuffer(packed.mesh.points, "<i2").reshape(-1, 3) / 32767 * packed.scale
    a, b, c = points[np.frombuffer(packed.mesh.triangles, "<u2").reshape(-1, 3).T]
    assert len(a) <= 33_000
    assert abs(np.sum(a * np.cross(b, c))) / 6 == pytest.approx(4 / 3 * np.pi * 2**3, rel=0.01)


def test_a_robot_with_a_skin_shows_the_shapes_under_it():
    skin = """
    <skin vertex="0 0 0  1 0 0  0 1 0" face="0 1 2">
      <bone body="trunk" bindpos="0 0 0" bindquat="1 0 0 0" vertid="0 1 2" vertweight="1 1 1"/>
    </skin>
    """
    body = '<body name="trunk"><freejoint/><geom size="1"/><geom size="1" group="3"/><geom size="1" group="5"/></body>'
    for assets, groups in (("", [0]), (skin, [0, 3])):
        model = mujoco.MjModel.from_xml_string(f"<mujoco><asset>{assets}</asset><worldbody>{body}</worldbody></mujoco>")
        assert [each.shape.group[0] for each in visible_shapes(model)] == groups
