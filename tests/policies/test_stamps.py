"""The report opens by saying that the task is not the one that the checkpoint was trained on."""

import subprocess
import sys

import gymnasium
import pytest
from harness import Project, environment
from toys import SLIDER

from pytest_policyeval import GymTask, evaluate, stamp

TASK = '''
import pathlib
import helper
from pytest_policyeval import MujocoTask

SPREAD = 0.5

class Rail(MujocoTask):
    """Slides."""
    model = pathlib.Path(__file__).with_name("rail.xml")
    time_limit = 0.5

    def __init__(self, gain=1):
        self.gain = helper = gain

    def reset(self, sim):
        sim.qpos[:] = sim.rng.uniform(-SPREAD, SPREAD, 1)

    def observe(self, sim):
        return helper.scaled(sim.qpos) * self.gain

def unrelated():
    return 1
'''
FILES = {
    "rail.py": TASK,
    "helper.py": "import torch\n@torch.no_grad()\ndef scaled(x):\n    from inner import bent\n    return bent(x * 2)\n",
    "inner.py": "def bent(x):\n    return x + 0\n",
    "rail.xml": SLIDER,
    "test_eval.py": """
import pytest
from rail import Rail

pytestmark = pytest.mark.policyeval(task=Rail(), episodes=6, load=lambda file: abs)

def test_gate(evaluation):
    pass
""",
}


@pytest.fixture(scope="module")
def stamped(tmp_path_factory):
    """A stamp that a training script wrote in another folder, with the task in its `__main__`."""
    training = Project(tmp_path_factory.mktemp("training"))
    for name, text in {**FILES, "model.bin": "weights"}.items():
        training.write(name, text)
    training.write("train.py", TASK, "from pytest_policyeval import stamp\nstamp('model.bin', Rail())")
    subprocess.run([sys.executable, "train.py"], cwd=training.path, env=environment(), check=True)
    return (training.path / "model.bin.stamp.json").read_text()


def notices(project, stamped, name, old, new, flags=("--policy=model.bin",)):
    files = {**FILES, "model.bin": "weights", "model.bin.stamp.json": stamped}
    assert old in files[name]
    for each, text in files.items():
        project.write(each, text.replace(old, new) if each == name else text)
    assert project.run(*flags).code == 0
    return [f"{notice['kind']}: {notice['text']}" for notice in project.evaluation()["notices"]]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("rail.py", "    def reset", "    # A comment.\n\n\n    def reset"),
        ("rail.py", "Slides.", "Slides along a rail."),
        ("rail.py", "(-SPREAD, SPREAD, 1)", "(\n-SPREAD,\nSPREAD, 1,)"),
        ("rail.py", "return 1", "return 2"),
        ("rail.xml", "<worldbody>", "<!-- A comment. --><worldbody>"),
        ("model.bin.stamp.json", '{\n "stamp_version"', '\ufeff{\r\n "stamp_version"'),
    ],
)
def test_an_edit_that_changes_nothing_is_no_change(project, stamped, name, old, new):
    assert notices(project, stamped, name, old, new) == []


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("rail.py", "* self.gain", "+ self.gain", "its code (Rail)"),
        ("helper.py", "x * 2", "x * 3", "its code (scaled)"),
        ("inner.py", "x + 0", "x + 1", "its code (bent)"),
        ("rail.py", "SPREAD = 0.5", "SPREAD = 0.6", "its parameters (SPREAD from 0.5 to 0.6)"),
        ("test_eval.py", "Rail()", "Rail(gain=2)", "its parameters (gain from 1 to 2)"),
        ("rail.xml", 'mass="1"', 'mass="1.1"', "its model (body_mass, body_inertia)"),
        ("model.bin", "weights", "later weights", "outdated stamp"),
        ("model.bin.stamp.json", '"code"', '"cod', "unreadable stamp"),
    ],
)
def test_a_change_is_named(project, stamped, name, old, new, said):
    (notice,) = notices(project, stamped, name, old, new)
    assert said in notice


def test_a_change_is_reported_for_the_baseline_too(project, stamped):
    flags = "--policy=random", "--compare=model.bin"
    (notice,) = notices(project, stamped, "helper.py", "x * 2", "x * 3", flags)
    assert notice.startswith("task changed: The task has changed since model.bin was trained")


@pytest.mark.filterwarnings("error")
def test_a_gymnasium_task_is_compared_by_what_it_is_and_not_by_how_it_was_made(tmp_path):
    def run(task):
        evaluate(tmp_path / "model.bin", task, episodes=1, load=lambda file: lambda o: o[:, :3] * 0)

    (tmp_path / "model.bin").write_text("weights")
    stamp(tmp_path / "model.bin", "Hopper-v5")
    run(GymTask(lambda: gymnasium.make("Hopper-v5"), signals=lambda env, info: {"x": 1}))
    with pytest.warns(UserWarning, match=r"_healthy_reward from 1\.0 to 2"):
        run(GymTask("Hopper-v5", env_kwargs={"healthy_reward": 2}))
    with (
        pytest.warns(UserWarning, match="changes rewards"),
        pytest.warns(UserWarning, match=r"its code \(.*ClipReward"),
    ):
        run(GymTask(lambda: gymnasium.wrappers.ClipReward(gymnasium.make("Hopper-v5"), 0, 1)))


@pytest.mark.filterwarnings("error")
def test_a_wrappers_function_is_a_change_and_a_split_or_a_render_mode_is_not(tmp_path):
    def scaled(function, **keywords):
        return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1", **keywords), function, None)

    def run(task, split=None):
        evaluate(tmp_path / "model.bin", task, episodes=1, split=split, load=lambda file: lambda o: o[:, :1])

    same = {"function": lambda o: o * 2}
    (tmp_path / "model.bin").write_text("weights")
    stamp(tmp_path / "model.bin", GymTask(scaled, env_kwargs=same))
    run(GymTask(scaled, env_kwargs={**same, "render_mode": "rgb_array"}, splits={"moon": {"g": 1.6}}), "moon")
    with pytest.warns(UserWarning, match="its code"):
        run(GymTask(scaled, env_kwargs={"function": lambda o: o * 3}))
