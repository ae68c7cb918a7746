"""`--policy-select` and `--policy-bisect` on real folders, under pytest and in `evaluate()`."""

import json
import shutil
import weakref

import gymnasium
import jsonschema
import pytest
import stable_baselines3 as sb3
from harness import ROOT, SUPPORT
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from training_runs import MARKED, Constant, Reach, reaches, write_run

from pytest_policyeval import GateFailed, GymTask, PolicyEvalError, evaluate
from pytest_policyeval.policies.references.run_folders import pick_from_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RISE_AND_DIP = [0.1, 0.6, 0.9, 0.9, 0.6, 0.9, 0.95]
SCHEMA = json.loads((ROOT / "pytest_policyeval" / "reports" / "report.schema.json").read_text())


@pytest.fixture
def trained(project):
    shutil.copy(SUPPORT / "training_runs.py", project.path)
    project.write("test_a.py", MARKED)
    write_run(project.path / "run", RISE_AND_DIP)
    return project


def report_of(folder, task=None, **options):
    options = {"rules": [reaches], "load": Constant, "episodes": 8, "record": 0} | options
    evaluate(None, task or Reach(), out=folder / "out", **options)
    return json.loads((folder / "out" / "report.json").read_text())


def test_the_markers_policy_beats_a_setting_that_chooses_one_and_not_a_flag(trained):
    trained.write("test_a.py", MARKED.replace("episodes=64", 'episodes=64, policy="run/model_0.pt"'))
    assert trained.run("-o", "policyeval_select=run", "--require-success=0.5").code == 1
    assert trained.run("--policy-select=run", "--require-success=0.5").code == 0


def test_a_selection_ends_as_a_run_of_its_winner_would_on_any_workers(trained):
    assert trained.run("--policy=run/model_600.pt").code == 0
    plain = trained.csv_bytes()
    selections = []
    for flags in ([], ["-n2"]):
        run = trained.run("--policy-select=run", "--policy-budget=2000", *flags)
        assert (run.code, run.says("run/model_600.pt was chosen from 7 checkpoints"), trained.csv_bytes()) == (
            0,
            True,
            plain,
        )
        selections.append(trained.report()["selection"])
    assert selections[0] == selections[1]
    assert [each["step"] for each in selections[0]["candidates"]] == list(range(0, 700, 100))
    assert all("--policy=run/model_600.pt" in command for command in run.commands())
    jsonschema.validate(trained.report(), SCHEMA)


def test_a_bisection_finds_a_dip_and_reports_and_records_the_pair(trained):
    run = trained.run("--policy-bisect=run/model_*.pt", "--policy-record=2")
    found, evaluation = trained.report()["bisection"], trained.evaluation()
    assert (run.code, found["first_bad"], found["last_good"]) == (1, "run/model_400.pt", "run/model_300.pt")
    assert [evaluation[side]["checkpoint"]["reference"] for side in ("result", "baseline")] == [
        found["first_bad"],
        found["last_good"],
    ]
    recorded = {each["role"] for each in evaluation["recordings"]}
    assert (evaluation["comparison"]["verdict"], recorded) == ("worse", {"policy", "baseline"})
    for name in ("summary.md", "report.html", "junit.xml"):
        assert "is the first bad checkpoint" in (trained.results / name).read_text()
    jsonschema.validate(trained.report(), SCHEMA)


def test_a_run_that_only_rises_passes_and_says_what_fall_it_looked_for(trained):
    run = trained.run("--policy-bisect=run/model_[0-3]*.pt", "--policy-tolerance=0.2", "-k", "episode-1")
    assert (run.code, run.says("None of 4 checkpoints was found to be worse", "falls of 20 points")) == (0, True)
    assert [gate["name"] for gate in trained.evaluation()["gates"]] == ["policy-bisect"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy-select=run", "--policy=noop"], "Give one of the two"),
        (["--policy-select=run", "--policy-bisect=run"], "either selects"),
        (["--policy-budget=9", "--policy=noop"], "limits --policy-select or --policy-bisect"),
        (["--policy-select=nowhere"], "has 0 checkpoints to choose from"),
        (["--policy-select=run", "-k", "nothing"], "Name one module or class"),
    ],
)
def test_flags_that_cannot_choose_are_refused(trained, flags, message):
    run = trained.run(*flags)
    assert (run.code, run.says(message)) == (2, True)


def test_a_half_written_checkpoint_is_named(trained):
    (trained.path / "run" / "model_700.pt").write_text("")
    run = trained.run("--policy-select=run", "--policy-budget=100", "-n2")
    assert (run.code, run.says("run/model_700.pt could not be loaded", "the file is empty")) == (2, True)


class Overshoot(Reach):
    def reward(self, sim):
        return 1.3 - 1.5 * sim.ctrl[:, 0] - self.start


@pytest.mark.slow
def test_a_suite_is_judged_as_a_whole_and_without_a_rule_by_reward(tmp_path):
    write_run(tmp_path / "run", [0.9, 0.2, 0.6])
    suite = {"reach": Reach(), "overshoot": Overshoot()}
    # The two rates add up to 0.9, 1.2 and 1.
    assert report_of(tmp_path, suite, select="run", budget=4000)["selection"]["chosen"] == "run/model_100.pt"
    selection = report_of(tmp_path, select="run", rules=[], budget=50)["selection"]
    assert (selection["chosen"], selection["by"]) == ("run/model_0.pt", "reward")


@pytest.mark.slow
def test_a_bisection_against_a_given_baseline(tmp_path):
    write_run(tmp_path / "run", [0.9, 0.85, 0.6])
    (tmp_path / "good.pt").write_text("0.86")
    with pytest.raises(GateFailed, match=r"run/model_200\.pt is the first bad.* and good\.pt in"):
        report_of(tmp_path, bisect="run", compare="good.pt")


@pytest.mark.slow
def test_only_one_checkpoint_is_in_memory_at_a_time(tmp_path):
    alive, counts = weakref.WeakSet(), []

    def load(file):
        policy = Constant(file)
        policy.itself = policy
        alive.add(policy)
        counts.append(len(alive))
        return policy

    write_run(tmp_path / "run", [0.5] * 6)
    report_of(tmp_path, select="run", load=load, budget=40, spot_check=False)
    assert (len(counts) > 6, max(counts)) == (True, 1)


def test_a_checkpoint_without_a_step_is_selected_from_and_named_by_a_bisection(tmp_path):
    write_run(tmp_path / "run", [0.5, 0.5])
    (tmp_path / "run" / "best_model.pt").write_text("0.99")
    (tmp_path / "run" / "final.pt").write_text("0.5")
    (tmp_path / "run" / "last.pt").symlink_to("final.pt")
    assert report_of(tmp_path, select="run", budget=200)["selection"]["chosen"] == "run/best_model.pt"
    found = report_of(tmp_path, bisect="run")["bisection"]
    assert (found["left_out"], found["candidates"][-1]["checkpoint"]) == (["run/best_model.pt"], "run/final.pt")
    (tmp_path / "run" / "other.pt").write_text("0.5")
    with pytest.raises(PolicyEvalError, match=r"the steps of 'other\.pt'"):
        report_of(tmp_path, bisect="run")


def write_named(folder, names, rates):
    folder.mkdir()
    for name, rate in zip(names.split(), rates, strict=False):
        (folder / f"{name}.pt").write_text(str(rate))


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("model_step250k model_step500k model_step1.5M", [250_000, 500_000, 1_500_000]),
        ("m_9e4_steps m_5e5_steps m_1e6_steps", [90_000, 500_000, 1_000_000]),
        ("m_900 m_2k m_1M", [900, 2_000, 1_000_000]),
        ("epoch0_step50 epoch0_step100 epoch1_step150", [50, 100, 150]),
    ],
)
def test_steps_are_read_as_people_write_them(tmp_path, names, steps):
    write_named(tmp_path / "run", names, [0.9, 0.9, 0.3])
    last = f"run/{names.split()[-1]}.pt"
    with pytest.raises(GateFailed, match=f"{last} is the first bad"):
        report_of(tmp_path, bisect="run")
    found = json.loads((tmp_path / "out" / "report.json").read_text())["bisection"]
    assert [each["step"] for each in found["candidates"]] == steps
    assert pick_from_run(tmp_path / "run", "latest") == tmp_path / last


@pytest.mark.parametrize(
    "names",
    [
        "ppo_2_500_steps ppo_10_000_steps",
        "epoch0_step500 epoch1_step100",
        "early_reward_90 late_reward_30",
        "a_100_steps b_200_steps",
        "model_200 model_200-v1",
    ],
)
def test_a_bisection_refuses_names_that_do_not_show_the_order(tmp_path, names):
    write_named(tmp_path / "run", names, [0.9, 0.3])
    with pytest.raises(PolicyEvalError, match=r"a bisection needs .*the order of training"):
        report_of(tmp_path, bisect="run")


def test_a_last_checkpoint_that_gives_its_step_stands_there(tmp_path):
    write_named(tmp_path / "run", "model_step50 model_last_step100 model_step200", [0.2, 0.5, 0.9])
    assert report_of(tmp_path, bisect="run")["bisection"]["first_bad"] is None


def test_a_link_to_nowhere_and_an_unfinished_copy_are_named(tmp_path):
    write_run(tmp_path / "run", [0.5, 0.6])
    (tmp_path / "run" / "model_200.pt").symlink_to("unmounted/model_200.pt")
    with pytest.raises(PolicyEvalError, match=r"model_200\.pt"):
        report_of(tmp_path, select="run")
    (tmp_path / "run" / "model_200.pt").rename("run/model_200.pt.part")
    for run in ("run", "run/model_*"):
        with pytest.raises(PolicyEvalError, match=r"model_200\.pt\.part is half written"):
            report_of(tmp_path, select=run)
    assert report_of(tmp_path, select="run/*.pt", budget=200)["selection"]["chosen"] == "run/model_100.pt"


class FromBank(Reach):
    def reset(self, sim):
        self.start = sim.numbers % 10 / 10


def test_stored_starts_have_no_fresh_seeds_to_choose_on(tmp_path):
    write_run(tmp_path / "run", [0.5, 0.6])
    with pytest.raises(PolicyEvalError, match="no seeds are fresh"):
        report_of(tmp_path, FromBank(), select="run")


def test_each_checkpoint_of_stable_baselines_runs_with_its_own_normaliser(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")]))
    model = sb3.PPO("MlpPolicy", env, n_steps=512, learning_rate=3e-3, seed=0)
    model.learn(2048, callback=CheckpointCallback(512, "run", save_vecnormalize=True))
    # The same weights with a normaliser that is blind are a later, and bad, checkpoint.
    shutil.copy("run/rl_model_2048_steps.zip", "run/rl_model_2560_steps.zip")
    env.obs_rms.mean += 50
    env.save("run/rl_model_vecnormalize_2560_steps.pkl")

    def lasts(episode):
        assert episode.survived

    options = {"task": GymTask("CartPole-v1", max_steps=40), "rules": [lasts], "load": None, "cache": "cache"}
    report = report_of(tmp_path, select="run", budget=400, **options)
    chosen = report["selection"]["chosen"]
    assert chosen in ("run/rl_model_1536_steps.zip", "run/rl_model_2048_steps.zip")
    (normaliser,) = report["evaluations"][0]["result"]["checkpoint"]["files"]
    assert normaliser.split("_")[-2] == chosen.split("_")[-2]
    with pytest.raises(
        GateFailed, match=r"rl_model_2560_steps\.zip is the first bad checkpoint, and run/rl_model_2048"
    ):
        report_of(tmp_path, bisect="run", **options)
