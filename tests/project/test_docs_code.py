"""Every block of Python in the docs runs, with what the page leaves to the reader filled in."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import recipes
import stable_baselines3 as sb3
import torch
import tracker_recipes
from doc_pages import EXAMPLES, PAGES
from harness import ROOT, SUPPORT, environment
from toys import Slider, Solves

from pytest_policyeval import GymTask, evaluate

BLOCKS = [block for page in PAGES for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)]

RECIPES = recipes.PAGE.read_text()


def block(words):
    (only,) = [each for each in BLOCKS if words in each and each not in RECIPES]
    return only


IMPORTS = "import pytest, torch\nfrom pytest_policyeval import *\n"
CARTPOLE = IMPORTS + "from cartpole import CartPole\nfrom test_cartpole import test_balances\n"
NETWORK = """
class MyPolicy(torch.nn.Linear):
    def __init__(self, *_):
        super().__init__(4, 1)
"""
# The page shows only what its task adds to this.
PUSH = """
class MujocoTask(MujocoTask):
    model, time_limit = "pushing.xml", 0.05

    def observe(self, sim):
        return sim.qpos

class Lift(MujocoTask):
    splits = ("nominal", "interpolation", "extrapolation")
"""
PLANNER = """
class Planner:
    prompt = completion = 0

    def __call__(self, observation):
        self.prompt += 1
        return observation[:, :1] * 0
"""
# Test file -> its parts.
FILES = {
    "own": [
        IMPORTS,
        block("class CartPole(MujocoTask)"),
        'pytestmark = pytest.mark.policyeval(task=CartPole(), policy="new.pt")',
        block('episode.always("stayed upright"').replace("< 0.5", "< 1"),
        block("require_not_worse(optional=True)"),
    ],
    "several": [IMPORTS, block('"walker": "Walker2d-v5"'), "def test_ran(evaluation): assert evaluation.episodes"],
    "weights": [CARTPOLE, NETWORK, block("def load(file):").replace("load=load", 'load=load, policy="weights.pt"')],
    "format": [CARTPOLE, 'pytestmark = pytest.mark.policyeval(task=CartPole(), policy="mine.bin")'],
    "tool": [CARTPOLE, block("class MedianSteps").replace("tools=", 'policy="new.pt", tools=')],
    "conditions": [block("class LoadedCartPole")],
    "sweeps": [block("def test_takes_a_delay")],
    "search": [
        IMPORTS + "from search_toys import CONDITIONS, Ledge, mended, stays_on",
        "pytestmark = pytest.mark.policyeval(task=Ledge(), policy=mended, conditions=CONDITIONS)",
        "@pytest.mark.success_rule\ndef test_stays_on(episode): stays_on(episode)",
        block("def test_nothing_breaks_it"),
    ],
    "hardware": [CARTPOLE, block("def test_is_fit_for_hardware")],
    "physical": [IMPORTS, block("vary.MotorStrength(0.8"), "def test_ran(evaluation): assert evaluation.episodes"],
    "vector": [block("TensorTask(cartpoles")],
    "metrics": [
        IMPORTS + "from pushing import Pushing, push_straight",
        "pytestmark = pytest.mark.policyeval(task=Pushing(), policy=push_straight, compare=push_straight)",
        block("def test_smooth"),
    ],
    "splits": [
        IMPORTS,
        PUSH,
        block("def test_overall").replace("splits=Push.splits", 'splits=Push.splits, policy="random", compare="noop"'),
        "@pytest.mark.success_rule\ndef test_lasts(episode): assert episode.survived",
    ],
    "usage": [
        CARTPOLE,
        PLANNER,
        re.sub(r"(?m)^", "    ", block("def usage(self)")),
        "\npytestmark = pytest.mark.policyeval(task={'planned': CartPole()}, policy=Planner())",
    ],
}
HOOK = block("def pytest_policyeval_load")
GYM_TASK, LOOP, CALLBACK = block("healthy_z_range"), block("monitor = Monitor"), block("callback = SB3Callback")
GATED = block("def good_enough")


def test_no_block_is_left_out():
    used = [part for parts in FILES.values() for part in parts] + [HOOK, GYM_TASK, LOOP, CALLBACK, GATED]
    used += [(ROOT / "examples" / example).read_text() for _, example in EXAMPLES]
    # The recipe under a heading of this page is run by the test that names the heading.
    tests = "\n".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    headings = re.findall(r"^## (.*)$", RECIPES, re.M)
    named = [each for each in headings if re.search(rf'recipe\((project, )?"{re.escape(each)}"', tests)]
    used += map(recipes.recipe, named)
    # tests/libraries/test_trackers.py runs these.
    used += [part for name in tracker_recipes.TRACKERS for part in tracker_recipes.recipes_of(name)]
    lines = {line.strip() for part in used for line in part.splitlines()}
    # Some have a policy added to their marker.
    assert [each for each in BLOCKS if sum(line.strip() not in lines for line in each.splitlines()) > 1] == []


def test_the_evaluations(project):
    for example in ("cartpole", "pushing"):
        shutil.copytree(ROOT / "examples" / example, project.path, dirs_exist_ok=True)
    shutil.copy(SUPPORT / "search_toys.py", project.path)
    project.write("conftest.py", "import torch", NETWORK, HOOK)
    (project.path / "mine.bin").write_bytes(b"MINE")
    torch.save(torch.nn.Linear(4, 1).state_dict(), project.path / "weights.pt")
    for name, env in (("hopper", "Hopper-v5"), ("walker", "Walker2d-v5")):
        (project.path / "runs" / name).mkdir(parents=True)
        sb3.A2C("MlpPolicy", env, seed=0).save(project.path / "runs" / name / "best_model")
    for name, parts in FILES.items():
        (project.path / f"test_page_{name}.py").write_text("\n".join(parts))
    files = [f"test_page_{name}.py" for name in FILES]
    run = project.run(*files, "-v", "--episodes=12", "--policy-batch=12", "--policy-leaderboard=board.json")
    assert (run.code, run.says("median steps", "prompt tokens")) == (0, True)
    report = project.report()
    assert [each["result"]["episodes"] for each in report["evaluations"]] == [12] * 20
    assert len(report["suites"]) == 2


def test_the_gymnasium_task():
    task = eval(GYM_TASK, {"GymTask": GymTask})
    evaluation = evaluate("noop", task, episodes=2, rules=lambda episode: episode.metric("z", episode.final["height"]))
    assert all(0.5 < height < 1.3 for height in evaluation.metrics["z"].values)


def test_the_training_loops(tmp_path):
    def lasts(episode):
        assert episode.survived

    updates = []
    given = {"torch": torch, "model": torch.nn.Linear(2, 1), "task": Slider(), "train_a_little": updates.append}
    exec(LOOP, given | {"test_balances": lasts})
    assert (len(updates), (tmp_path / "best.pt.stamp.json").exists()) == (11, True)
    short = CALLBACK.replace("every=20_000", "every=10, episodes=2").replace("1_000_000", "10")
    exec(short, {"model": sb3.A2C("MlpPolicy", "Hopper-v5", seed=0), "test_lasts": lasts})
    assert len(evaluate("runs/hopper:best", "Hopper-v5", episodes=2).episodes) == 2


@pytest.mark.filterwarnings("ignore:.*distinct episodes")
def test_the_gated_suite(tmp_path):
    def reaches(episode):
        assert episode.final["v"] > 0

    given = {"evaluate": evaluate, "model": Solves(100), "near": Slider(), "far": Slider(), "test_reaches": reaches}
    exec(GATED, given)
    assert given["suite"].success.rate == 1
    assert given["suite"].success.n < 200
    assert (tmp_path / "results" / "report.json").exists()


def test_every_flag_in_a_command_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"(?:^|\$ |run: |- |sh '|`)((?:pytest|policyeval) [^`\n]*)", text, re.M)
    flags = {}
    for command in commands:
        words = command.partition(" #")[0].split()
        program = ("pytest",) if words[0] == "pytest" or words[1] == "run" else tuple(words[:2])
        flags.setdefault(program, set()).update(word.partition("=")[0] for word in words if word.startswith("--"))
    assert len(flags["pytest",]) > 10
    for program in (each for each in flags if flags[each]):
        script = [shutil.which(program[0], path=sys.exec_prefix + "/bin"), *program[1:], "--help"]
        known = subprocess.run(script, env=environment(), capture_output=True, text=True, check=True).stdout
        assert flags[program] - set(re.findall(r"--[\w-]+", known)) == set(), shlex.join(program)
