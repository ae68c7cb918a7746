"""Deliberately broken variants of the example get the right advice, and the healthy one gets none of it."""

import re
import shutil

import numpy as np
import pytest
import scipy.stats
from harness import ROOT
from toys import RULE

from pytest_policyeval.stats.failure_regions import failure_region, log_fisher

DIAGNOSES = {"reward", "one check", "constant observation", "weak actions", "clipped actions"}
ACT = "    def act(self, sim, action):\n        sim.ctrl[:] = {} * action\n\n    def observe"


def advised(project, *flags):
    project.run(*flags, "--policy-record=1", "-k", "not no_regression", MUJOCO_GL="off")
    return {step["kind"]: step for step in project.evaluation()["next"]}


@pytest.fixture
def cartpole(project):
    shutil.copytree(ROOT / "examples/cartpole", project.path, dirs_exist_ok=True)
    return project


@pytest.mark.parametrize(
    ("file", "old", "new", "kind", "said"),
    [
        (
            "cartpole.py",
            "sim.xp.cos(sim.qpos[:, 1]) - 0.1 * sim.qpos[:, 0] ** 2",
            "sim.qvel[:, 0] ** 2",
            "reward",
            "pays",
        ),
        ("test_cartpole.py", "math.radians(10)", "-math.radians(10)", "one check", 'missed only "pole upright"'),
        (
            "cartpole.py",
            "sim.qvel], axis",
            "sim.qvel * [1, 0]], axis",
            "constant observation",
            "observation[3] is always 0",
        ),
        ("cartpole.py", "    def observe", ACT.format(0.01), "weak actions", "barely move"),
        ("cartpole.xml", 'gear="10"', 'gear="0.1"', "weak actions", "barely move"),
        ("cartpole.py", "    def observe", ACT.format(-100), "clipped actions", "clipped on"),
    ],
)
def test_a_broken_variant(cartpole, file, old, new, kind, said):
    text = (cartpole.path / file).read_text()
    assert old in text
    (cartpole.path / file).write_text(text.replace(old, new))
    advice = advised(cartpole, "--policy=new.pt")
    assert next(iter(advice)) == kind
    assert said in advice[kind]["text"]
    assert len(advice) <= 3
    assert all(step["command"].startswith("pytest ") for step in advice.values())


@pytest.mark.parametrize("checkpoint", ["new.pt", "old.pt"])
@pytest.mark.parametrize("seed", [0, 2])
def test_the_healthy_example_gets_no_diagnosis(cartpole, checkpoint, seed):
    assert not DIAGNOSES & set(advised(cartpole, f"--policy={checkpoint}", f"--policy-seed={seed}"))


def test_a_policy_that_never_learned(cartpole):
    cartpole.write("untrained.py", "import numpy as np\ndef policy(o): return np.sin(1000 * o[:, :1])")
    advice = advised(cartpole, "--policy=untrained:policy", "--compare=old.pt")
    assert advice["never learned"]["command"] == "pytest test_cartpole.py --policy=untrained:policy --compare=random"


def test_an_interval_that_straddles_the_gate(project):
    project.write("test_eval.py", RULE)
    step = advised(project, "--policy=toys:solves_87", "--require-success=0.85")["straddled gate"]
    assert "79 to 93%, straddles the gate of 85%" in step["text"]
    assert int(re.search(r"--episodes=(\d+)", step["command"])[1]) > 1000
    assert "--require-success=0.85" in step["command"].split()

    # The range does not reach 70%, and the undecided proof of 85% names its own fresh run.
    project.write(
        "test_eval.py", RULE, "def test_proven(evaluation):\n    evaluation.require_success(0.85, proven=True)"
    )
    assert "straddled gate" not in advised(project, "--policy=toys:solves_87", "--require-success=0.7")
    assert any("Undecided" in gate["message"] for gate in project.evaluation()["gates"] if gate["status"] == "failed")


def test_the_start_that_failures_share_is_named_with_true_counts(project):
    project.write("test_eval.py", RULE.replace('episode.final["v"] > 0', 'episode.final["x"] < 0.8 + 0.55'))
    text = advised(project, "--policy=toys:solves_100")["starting conditions"]["text"]
    threshold, *counts = re.search(
        r"joint rail starts above ([\d.]+) m: (\d+) of (\d+), against (\d+) of (\d+)", text
    ).groups()
    starts = np.array([np.random.default_rng(seed).uniform() for seed in range(100)])
    inside, failed = starts > float(threshold), starts >= 0.8
    assert float(threshold) == pytest.approx(0.8, abs=0.06)
    assert list(map(int, counts)) == [sum(inside & failed), sum(inside), sum(~inside & failed), sum(~inside)]
    # Here failure follows the seed, which has nothing to do with the start.
    project.write("test_eval.py", RULE)
    assert "starting conditions" not in advised(project, "--policy=toys:solves_70")


def test_unrelated_failures_are_rarely_blamed_on_a_start():
    rng = np.random.default_rng(0)
    found = [failure_region(dict(enumerate(rng.normal(size=(4, 100)))), rng.random(100) < 0.15) for _ in range(300)]
    assert sum(region is not None for region in found) <= 3


def test_fishers_p_value_matches_scipy():
    expected = scipy.stats.fisher_exact([[11, 1], [4, 84]], alternative="greater").pvalue
    assert np.exp(log_fisher(11, 12, 15, 100)) == pytest.approx(expected)


COMMANDED = """
class Commanded(Slider):
    def observe(self, sim):
        return np.hstack([super().observe(sim), np.tile({command}, (sim.batch, 1))])

    def act(self, sim, action):
        sim.ctrl[:] = {scale} * action

    def reward(self, sim):
        return 0

pytestmark = pytest.mark.policyeval(task=Commanded())
"""


@pytest.mark.parametrize("command", [[1.0, 0.0, 0.0], [0.0]])
@pytest.mark.parametrize(
    ("scale", "check", "cause"),
    [
        (0.001, 'episode.final["v"] > 0.5', "weak actions"),
        (1, 'episode.final["v"] > 100', "one check"),
        (1, 'episode.final["x"] < 1.05); episode.check("early", episode.trace["x"][0] < 0.51', "starting conditions"),
    ],
)
def test_a_constant_command_is_not_blamed_beside_a_real_cause(project, command, scale, check, cause):
    rule = RULE.replace('episode.final["v"] > 0', check)
    project.write("test_eval.py", rule, COMMANDED.format(command=command, scale=scale))
    advice = advised(project, "--policy=toys:solves_100")
    assert next(iter(advice)) == cause
    assert "constant observation" not in advice


@pytest.mark.parametrize(
    ("command", "kinds"),
    [([1.0, 0.0, 0.0], ["failure", "no gate"]), ([0.0], ["failure", "constant observation", "no gate"])],
)
def test_with_no_cause_found_only_zeros_are_mentioned_and_never_first(project, command, kinds):
    rule = RULE.replace('    episode.check("lasted", episode.survived)\n', "")
    project.write("test_eval.py", rule, COMMANDED.format(command=command, scale=1))
    assert list(advised(project, "--policy=toys:solves_70")) == kinds
