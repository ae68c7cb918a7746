"""`policyeval pin`, and pinned cases as gates."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import SUPPORT, Project
from search_toys import CONDITIONS, Ledge, marked, mended, stays_on, weak
from toys import Counter

from pytest_policyeval import GateFailed, GymTask, PolicyEvalError, evaluate, vary
from pytest_policyeval.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CLIMBING = "ground-ice-stairs-9"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run with failures of its own, and with a search's two cases."""
    project = Project(tmp_path_factory.mktemp("finished"))
    shutil.copy(SUPPORT / "search_toys.py", project.path)
    project.write("test_a.py", marked())
    assert project.run("--policy-search=512", "--episodes=200").code == 1
    return project


def pin(results, *arguments):
    return main(["pin", str(results), *map(str, arguments)])


def last_failure(finished):
    return finished.evaluation()["failures"][-1]["episode"]


def cases_in(path):
    return json.loads(path.read_text())["cases"]


def edit(path, change):
    document = json.loads(path.read_text())
    change(document["cases"])
    path.write_text(json.dumps(document))


@pytest.fixture
def pinned(project, finished):
    """A project whose marker names a file with a shrunk case and an episode."""
    shutil.copy(SUPPORT / "search_toys.py", project.path)
    project.write("test_a.py", marked('cases="falls.json"'))
    assert pin(finished.results, "--case", CLIMBING, "--to", project.path / "falls.json") == 0
    assert pin(finished.results, "--episode", last_failure(finished), "--to", project.path / "falls.json") == 0
    return project


def run_cases(path, policy=weak, task=None, **options):
    options = {"rules": [stays_on], "conditions": CONDITIONS, "episodes": 8} | options
    return evaluate(policy, task or Ledge(), cases=path, **options)


@pytest.mark.parametrize(
    "flags",
    [
        ["--policy-seed=7", "--episodes=3", "-n2"],
        ["--policy-batch=5", "--policy-set=ground=stone", "--policy-set=push=0", "-k", "stays", "--policy-early-stop"],
    ],
)
def test_a_case_stays_red_whatever_the_run_is_and_runs_the_very_episode(pinned, finished, flags):
    number = last_failure(finished)
    run = pinned.run(*flags)
    gates = {gate["name"]: gate["status"] for gate in pinned.evaluation()["gates"]}
    assert (run.code, gates) == (1, {f"cases[{CLIMBING}]": "failed", f"cases[episode-{number}]": "failed"})
    assert finished.rows()[number]["digest"] in (pinned.results / "explored.csv").read_text()
    assert len(pinned.rows()) == pinned.evaluation()["result"]["episodes"] <= 8


def test_each_is_an_item_that_can_be_named_and_turns_green_with_a_mended_policy(pinned):
    command, _ = [each for each in pinned.run().commands() if "::cases[" in each[0]]
    run = pinned.run(*command, "--policy-record=1", "--policy-batch=5")
    assert (run.code, run.says("1 failed"), len(pinned.evaluation()["cases"][0]["recordings"])) == (1, True, 1)
    run = pinned.run("--policy=search_toys:mended", "-k", "cases")
    assert (run.code, run.says("2 passed")) == (0, True)
    assert [(case["succeeded"], case["needed"]) for case in pinned.evaluation()["cases"]] == [(1, 1), (16, 15)]


def test_a_case_of_a_split_that_a_flag_leaves_out_is_skipped_in_sight(pinned):
    pinned.write("test_a.py", marked('cases="falls.json"'), 'Ledge.splits = ("easy",)')
    run = pinned.run("--policy-split=easy")
    assert (run.code, run.says("2 skipped")) == (0, True)


def test_last_failed_runs_a_failed_case_beside_a_failed_test_until_it_passes(pinned):
    pinned.write(
        "test_a.py", marked('cases="falls.json"'), "import os\ndef test_other(): assert 'MENDED' in os.environ"
    )
    assert pinned.run().says("3 failed")
    assert pinned.run("--lf", MENDED="1").says("2 failed, 1 passed")
    assert pinned.run("--lf", "--policy=search_toys:mended").code == 0
    assert json.loads((pinned.path / ".pytest_cache/v/cache/lastfailed").read_text()) == {}


def test_a_case_runs_only_against_its_own_adversary(pinned):
    disturbed = "Ledge.disturb = lambda self, sim, action: np.add(sim.qvel, action, out=sim.qvel)"
    pinned.write("test_a.py", marked('cases="falls.json"'), disturbed)
    edit(pinned.path / "falls.json", lambda cases: [case.update(adversary="search_toys:mended") for case in cases])
    run = pinned.run()
    assert (run.code, run.says("pinned against the adversary search_toys:mended, but Ledge has none")) == (2, True)
    assert pinned.run("--policy-adversary=noop", "-k", "cases").says("2 skipped")
    run = pinned.run(
        "--policy-adversary=noop", "--policy-adversary=search_toys:mended", "--episodes=200", "-k", "cases"
    )
    assert run.says("2 failed")
    assert pinned.report()["evaluations"][-1]["failures"][0]["pin"]["adversary"] == "search_toys:mended"


def test_a_case_runs_against_its_adversary_under_any_path(pinned):
    torch.jit.script(torch.nn.Tanh()).save(pinned.path / "gust.pt")
    disturbed = "Ledge.disturb = lambda self, sim, action: np.add(sim.qvel, action, out=sim.qvel)"
    observed = "Ledge.observe = lambda self, sim: sim.qpos"
    pinned.write("test_a.py", marked('cases="falls.json"'), disturbed, observed)
    edit(pinned.path / "falls.json", lambda cases: [case.update(adversary="gust.pt", start={}) for case in cases])
    assert pinned.run(f"--policy-adversary={pinned.path / 'gust.pt'}", "-k", "cases").says("2 failed")


def test_a_comparison_has_no_starts_to_pin(finished, tmp_path, capsys):
    assert main(["compare", str(finished.results), str(finished.results), f"--out={tmp_path / 'both'}"]) == 0
    assert pin(tmp_path / "both", "--episode", last_failure(finished), "--to", tmp_path / "falls.json") == 2
    assert "Name the folder of the run itself" in capsys.readouterr().err


def test_a_case_keeps_its_action_mode():
    def timid(observation, deterministic):
        return np.full((len(observation), 1), 1 if deterministic else -1)

    options = {"rules": [stays_on], "conditions": CONDITIONS, "episodes": 2}
    evaluate(timid, Ledge(), actions="sampled", out="out", record=0, **options)
    pin("out", "--episode=0", "--to=falls.json")
    with pytest.raises(GateFailed, match="0 of its 1 seed"):
        evaluate(timid, Ledge(), cases="falls.json", **options)


def test_a_pass_by_the_checkpoint_that_failed_it_is_noticed():
    def strict(episode):
        assert episode.steps > 1

    def lax(episode):
        assert episode.steps > 0

    policy = torch.nn.Linear(2, 1)
    evaluate(policy, Ledge(), rules=[strict], conditions=CONDITIONS, out="out", record=0)
    pin("out", "--episode=0", "--to=falls.json")
    with pytest.warns(UserWarning, match="the very checkpoint that failed it"):
        run_cases("falls.json", policy, rules=[lax])


def test_a_mistake_in_the_file_stops_pytest_before_any_episode(pinned):
    edit(pinned.path / "falls.json", lambda cases: cases[0].update(evaluation="Ledges"))
    run = pinned.run("-n2")
    assert (run.code, run.says(f'the case "{CLIMBING}"', '"evaluation" is "Ledges"')) == (2, True)


def test_a_known_case_may_fail_and_is_noticed_once_it_does_not(finished, tmp_path):
    pin(finished.results, "--case", CLIMBING, "--to", "known.json", "--known")
    run_cases("known.json", out="out", record=0)
    assert "known to fail, and still does" in (tmp_path / "out" / "summary.md").read_text()
    with pytest.warns(UserWarning, match=f"{CLIMBING} is marked as known, and no longer fails"):
        run_cases("known.json", mended)


class OtherStart(Ledge):
    shift = 0

    def reset(self, sim):
        super().reset(sim)
        sim.qpos[:] += self.shift


class OtherGoal(Ledge):
    def observe(self, sim):
        return super().observe(sim) + np.array([0, 0.01])


def test_a_start_that_has_moved_by_more_than_rounding_is_never_a_pass(pinned):
    path = pinned.path / "falls.json"
    task = OtherStart()
    task.shift = 1e-9
    run_cases(path, mended, {"Ledge": task})
    task.shift = 1e-3
    for moved, name in ((task, "rail"), (OtherGoal(), "first observation")):
        with pytest.raises(PolicyEvalError, match=f"the start of the case {CLIMBING} has moved.*{name}"):
            run_cases(path, mended, {"Ledge": moved})
    edit(path, lambda cases: [case.pop("start") for case in cases])
    run_cases(path, mended, {"Ledge": task})


def test_a_condition_that_is_declared_later_is_nominal_in_a_case(pinned):
    with pytest.raises(GateFailed, match=r"0 of its 16 seeds with ground = ice and stairs = 9 .all else nominal."):
        run_cases(pinned.path / "falls.json", conditions=CONDITIONS | {"noise": vary.ObservationNoise(0, 1)})


def test_a_case_that_a_person_wrote_needs_only_a_name_an_evaluation_and_seeds(tmp_path):
    case = {"name": "mine", "evaluation": "Ledge", "seeds": [9, 4], "conditions": {"push": 150, "friction": 0.1}}
    (tmp_path / "mine.json").write_text(json.dumps({"cases_version": 1, "cases": [case]}))
    with pytest.raises(GateFailed, match=r"0 of its 2 seeds with push = 150 N and friction = 0.1.* Seed 9: "):
        run_cases("mine.json")


class Stored(Counter):
    def outcome(self, action):
        return self.start + float(action[0]), True, False, {}


def set_start(env, start):
    env.start = start
    return np.array([start, 0], np.float32)


def test_an_episode_of_a_bank_keeps_its_start_and_needs_no_conditions():
    def rule(episode):
        episode.check("not the sixth", episode.total_reward != 5)

    task = GymTask(Stored, starts=list(range(7)), set_start=set_start)
    evaluate(weak, task, rules=[rule], batch=4, out="out", record=0)
    assert pin("out", "--episode=5", "--to=bank.json") == 0
    with pytest.raises(GateFailed, match="0 of its 1 seed, and must on 1"):
        evaluate(weak, task, rules=[rule], episodes=2, seed=3, cases="bank.json")


def test_pinning_twice_adds_nothing_and_keeps_what_people_wrote(finished, tmp_path, capsys):
    path = tmp_path / "new" / "falls.json"
    pin(finished.results, "--case", CLIMBING, "--to", path)
    edit(path, lambda cases: cases[0].update(name="on-ice", note="Åsa saw this on the robot"))
    before = path.read_bytes()
    assert (pin(finished.results, "--case", CLIMBING, "--to", path), path.read_bytes()) == (0, before)
    assert "has this case already, as on-ice" in capsys.readouterr().out
    (mine,) = cases_in(path)
    pin(finished.results, "--episode", last_failure(finished), "--to", path)
    assert (cases_in(path)[0], len(cases_in(path)), os.listdir(path.parent)) == (mine, 2, ["falls.json"])


def test_another_case_of_the_same_name_gets_a_number(finished, tmp_path):
    pin(finished.results, "--case", CLIMBING, "--to", "falls.json")
    edit(tmp_path / "falls.json", lambda cases: cases[0]["conditions"].update(stairs=8))
    pin(finished.results, "--case", CLIMBING, "--to", "falls.json")
    assert [case["name"] for case in cases_in(tmp_path / "falls.json")] == [CLIMBING, f"{CLIMBING}-2"]


def test_pins_at_the_same_time_lose_none(finished, tmp_path):
    numbers = [each["episode"] for each in finished.evaluation()["failures"]]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: pin(finished.results, "--episode", number, "--to", "falls.json"), numbers))
    assert len(cases_in(tmp_path / "falls.json")) == len(numbers) > 3


@pytest.mark.parametrize(
    "mishap",
    [
        "os.fsync = lambda file: os._exit(9)",
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))",
    ],
    ids=["killed", "disk full"],
)
def test_an_interrupted_pin_loses_nothing(finished, tmp_path, mishap):
    pin(finished.results, "--case", CLIMBING, "--to", "falls.json")
    before = (tmp_path / "falls.json").read_bytes()
    arguments = ["pin", str(finished.results), f"--episode={last_failure(finished)}", "--to=falls.json"]
    code = (
        f"import os, resource, signal; from pytest_policyeval.cli.main import main; {mishap}; exit(main({arguments}))"
    )
    assert subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, check=False).returncode in (2, 9)
    assert (tmp_path / "falls.json").read_bytes() == before
    assert (main(arguments), len(cases_in(tmp_path / "falls.json")), os.listdir(tmp_path)) == (0, 2, ["falls.json"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--episode=100000"], "episode 100000 is not among the failures of Ledge"),
        (["--case=ice"], f"'{CLIMBING}'"),
        (["--case=ice", "--evaluation=Walk"], "has no evaluation 'Walk'. It has 'Ledge'"),
    ],
)
def test_what_the_run_does_not_have_is_refused(finished, tmp_path, capsys, arguments, message):
    assert (pin(finished.results, *arguments, "--to=falls.json"), os.listdir(tmp_path)) == (2, [])
    assert message in capsys.readouterr().err


def test_a_file_that_is_no_cases_file_is_left_alone(finished, tmp_path, capsys):
    (tmp_path / "other.json").write_text('{"mine": 1}')
    assert pin(finished.results, "--case", CLIMBING, "--to=other.json") == 2
    assert ((tmp_path / "other.json").read_text(), "is no cases file" in capsys.readouterr().err) == (
        '{"mine": 1}',
        True,
    )
