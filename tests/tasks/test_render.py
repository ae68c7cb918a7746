"""sim.render, with no backend chosen by the user."""

from toys import RULE

SEES = """
import mujoco, numpy as np

class Sees(Slider):
    model = mujoco.MjSpec.from_string(SLIDER.replace("<worldbody>", '<worldbody><camera name="top" pos="0 0 2"/>'))
    time_limit = 0.3

    def reset(self, sim):
        sim.qpos[:, 0] = [0, 0.5, 0]
        sim.geom("block").rgba = [[1, 0, 0, 1], [1, 0, 0, 1], [0, 0, 1, 1]]

    def observe(self, sim):
        size = {"width": 48, "height": 32}
        return {"image": sim.render("top", **size), "depth": sim.render("top", **size, depth=True)}

def policy(observation):
    image, depth = observation["image"], observation["depth"]
    assert (image.shape, image.dtype, depth.shape) == ((3, 32, 48, 3), np.uint8, (3, 32, 48))
    assert [image[0, 16, 24].argmax(), image[1, 16, 24].max(), image[2, 16, 24].argmax()] == [0, 0, 2]
    # The block's top is 1.9 m from the camera, whose 45 degrees span 32 pixels.
    assert abs(depth[0, 16, 24] - 1.9) < 1e-3
    assert image[1, 16, 24 + round(0.5 / 1.9 * 16 / np.tan(np.pi / 8)), 0] > 50
    return np.zeros((3, 1))

pytestmark = pytest.mark.policyeval(task=Sees(), episodes=3, batch=3, policy=policy)
"""


def test_each_episode_sees_its_own_scene(project):
    project.write("test_eval.py", RULE, SEES)
    assert project.run().code == 0
    assert project.evaluation()["result"]["endings"] == {"time limit": 3}


def test_without_opengl_a_task_that_needs_it_is_an_error(project):
    project.write("test_eval.py", RULE, SEES)
    run = project.run(MUJOCO_GL="off")
    assert run.code == 2
    assert run.says("OpenGL is switched off")
