"""Full and read-only disks, kills, runs that collide, and odd paths, terminals and settings."""

import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from harness import environment
from toys import RULE, SLIDER, Slider, solves_70, survives

from pytest_policyeval import PolicyEvalError, evaluate, load_policy
from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.reports.folder import ResultsFolder

REPORTS = ["episodes.csv", "junit.xml", "report.html", "report.json", "summary.md"]
LOCK = ".policyeval.lock"
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="writes to /dev/full")


def write_results(out, episodes=4):
    return evaluate(solves_70, Slider(), rules=survives, episodes=episodes, out=out, record=0)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != LOCK)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


# Disks


def test_a_disk_that_fills_during_the_run_gives_2_and_keeps_the_last_results_as_stale(project):
    write_results(project.results)
    before = contents(project.results)
    project.write("test_eval.py", RULE)
    project.write("conftest.py", "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))")
    run = project.run("--policy=toys:solves_70", "-q", "-p", "no:cacheprovider")
    assert (run.code, run.says("the results cannot be written", "File too large. Free some space")) == (2, True)
    assert contents(project.results) == {f"{name}.stale": content for name, content in before.items()}


def test_a_disk_that_is_full_already_is_refused_before_any_episode():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(PolicyEvalError, match="the results cannot be written to"):
            evaluate(lambda observation: 1 / 0, Slider(), out="out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert write_results("out").success.n == 4


@needs_dev_full
def test_a_junit_file_that_pytest_cannot_write_is_not_taken_for_a_failed_gate(project):
    project.write("test_eval.py", RULE)
    run = project.run("--policy=noop", "--episodes=2", "--junitxml=/dev/full")
    assert (run.code, project.has_report()) == (2, False)
    assert run.says("pytest could not finish", "No space left on device")


@needs_dev_full
def test_a_log_on_a_full_disk_gives_2(project):
    write_results(project.results)
    project.write("test_eval.py", RULE)
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "pytest", "--policy=noop"]
        done = subprocess.run(words, cwd=project.path, env=environment(), stdout=full, stderr=full)
    assert (done.returncode, project.has_report()) == (2, False)


def test_so_does_one_that_fills_up_under_the_last_lines_which_wait_in_a_buffer(project):
    project.write("test_eval.py", RULE)
    fill = "def pytest_terminal_summary(): resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    project.write("conftest.py", "import resource", fill)
    with open("log", "w") as log:
        words = [sys.executable, "-m", "pytest", "--policy=noop", "--episodes=2"]
        done = subprocess.run(words, cwd=project.path, env=environment(), stdout=log, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, project.has_report()) == (2, False)
    assert "File too large" in done.stderr


@needs_dev_full
def test_a_command_whose_output_meets_a_full_disk_gives_2():
    Path("board.json").write_text('[{"variant_id": "a", "metric": 1}]')
    with open("/dev/full", "w") as full:
        words = [Path(sys.executable).with_name("policyeval"), "leaderboard", "board.json", "--better=higher"]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "policyeval: ERROR: [Errno 28] No space left on device\n")


def test_a_read_only_folder_is_refused_and_its_report_is_called_an_earlier_one():
    # Permissions do not hold root back, and another user cannot enter tmp_path.
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as out:
        write_results(out)
        before = contents(out)
        os.chmod(out, 0o555)
        os.seteuid(user or 65534)
        try:
            with pytest.raises(PolicyEvalError, match=r"Permission denied\. The report there is an earlier run's"):
                evaluate(lambda observation: 1 / 0, Slider(), out=out)
        finally:
            os.seteuid(user)
        assert contents(out) == before


# Kills


def publish(folder, reports, recording, killed_at=None):
    """As a run does it. With `killed_at`, the process dies before that change to the disk."""
    Path("waiting").write_bytes(b"recorded")
    changes = itertools.count()

    def watch(event, arguments):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(changes) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    report = json.loads(reports["report.json"])
    report["evaluations"][0]["recordings"] = [{"files": {"mcap": recording}}]
    reports = reports | {"report.json": json.dumps(report).encode()}
    if killed_at is not None:
        sys.addaudithook(watch)
    results = ResultsFolder(Path(folder).absolute())
    results.prepare()
    results.publish(reports, {recording: Path("waiting")})
    results.release()


def test_a_kill_at_any_moment_of_writing_leaves_one_runs_whole_files_and_the_next_run_clears_up(monkeypatch):
    # A kill, unlike a power cut, loses nothing that was written.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for name, episodes in (("first", 3), ("second", 5)):
        write_results(f"{name} reports", episodes)
        publish(name, contents(f"{name} reports"), f"recordings/{name}.mcap")
    reports, first, second = contents("second reports"), contents("first"), contents("second")
    states = set()
    for moment in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("first", "out")
        if not (child := os.fork()):
            try:
                publish("out", reports, "recordings/second.mcap", killed_at=moment)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        shown = {name: data for name, data in contents("out").items() if name[0] != "." and ".stale" not in name}
        assert shown.items() <= first.items() or shown.items() <= second.items()
        if "report.json" in shown:
            assert shown in (first, second)
        states.add("first" if shown == first else "second" if shown == second else "neither")
        publish("out", reports, "recordings/third.mcap")
        assert sorted(os.listdir("out")) == sorted([LOCK, *REPORTS, "recordings"])
        assert os.listdir("out/recordings") == ["third.mcap"]
        if not killed:
            break
    assert states == {"first", "neither", "second"}


def killed_while_writing(path, **options):
    with replacing(path, **options) as draft:
        draft.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_draft_that_a_kill_left_is_never_read_and_a_sole_writer_clears_it():
    run = Path("run")
    run.mkdir()
    torch.save({"step": torch.tensor(1.0)}, run / "model_1.pt")
    for name, options in (("model_1.pt", {}), ("model_2.pt", {"sole_writer": True})):
        child = multiprocessing.get_context("fork").Process(
            target=killed_while_writing, args=[run / name], kwargs=options
        )
        child.start()
        child.join()
    assert len(os.listdir(run)) == 3
    policy = load_policy("run:latest,load=test_bad_days:constant", Slider())
    assert policy(torch.zeros(1, 2).numpy()).tolist() == [[1.0]]
    with replacing(run / "model_2.pt", sole_writer=True) as draft:
        draft.write_bytes(b"whole")
    assert len(os.listdir(run)) == 3


def constant(file):
    step = float(file.state_dict()["step"])
    return lambda observation: observation[:, :1] * 0 + step


def test_a_write_that_fails_leaves_the_old_file_and_no_draft():
    path = Path("é" * 120)
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(path) as draft:  # noqa: PT012
        draft.write_text("new")
        _ = 1 / 0
    assert contents(".") == {path.name: b"old"}


# Two runs

WAITS = """
import pathlib, time

def test_waits(evaluation):
    pathlib.Path("started").touch()
    while not pathlib.Path("go on").exists():
        time.sleep(0.02)
"""


def test_a_second_run_on_one_folder_is_refused_and_the_first_is_unharmed(project):
    project.write("test_eval.py", RULE, WAITS)
    first = project.start("--policy=toys:solves_70")
    try:
        while not (project.path / "started").exists():
            assert first.process.is_alive()
            time.sleep(0.02)
        words = [sys.executable, "-m", "pytest", "--policy=toys:solves_100"]
        second = subprocess.run(words, cwd=project.path, env=environment(), capture_output=True, text=True, timeout=120)
        with pytest.raises(PolicyEvalError, match="another run is writing to"):
            write_results(project.results)
    finally:
        (project.path / "go on").touch()
    assert (second.returncode, "give each run its own --policy-out" in second.stderr) == (2, True)
    assert (first.wait().code, project.evaluation()["result"]["succeeded"]) == (0, 70)


def test_a_refused_run_does_not_retire_the_report_that_another_has_just_written():
    write_results("reports")
    holder = ResultsFolder(Path("out").absolute())
    holder.prepare()
    holder.publish(contents("reports"), {})
    with pytest.raises(PolicyEvalError, match="another run"):
        ResultsFolder(holder.path).retire()
    assert contents("out") == contents("reports")
    holder.release()


# Paths, terminals and settings

ACCENTS = """
from pathlib import Path
import pytest
from toys import Slider

class Glissière(Slider):
    model = Path(__file__).with_name("slider.xml")
    robot = "block"

pytestmark = pytest.mark.policyeval(task={"tâche 日本": Glissière()}, episodes=8)

@pytest.mark.success_rule
def test_moves(episode):
    episode.check("avancé ≥ 0", episode.final["v"] > 0)

def test_gate(evaluation):
    evaluation.require_not_worse()
"""


def pushing(force):
    network = torch.nn.Linear(2, 1).eval()
    network.load_state_dict({"weight": torch.zeros(1, 2), "bias": torch.tensor([force])})
    return network


@pytest.mark.filterwarnings("ignore")
def test_spaces_and_accents_everywhere_in_a_c_locale_with_warnings_as_errors(project):
    variables = environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    project.write("test_eval.py", ACCENTS)
    project.write("slider.xml", SLIDER)
    torch.jit.script(pushing(-1.0)).save(project.path / "arrière 1.pt")
    torch.onnx.export(pushing(1.0), (torch.zeros(1, 2),), project.path / "en avant é.onnx", dynamo=False)
    project.path = project.path.rename(project.path.with_name("mon côté 日本"))
    flags = ["--policy=arrière 1.pt", "--compare=en avant é.onnx", "--policy-out=mes résultats", "--junitxml=à.xml"]
    flags += ["--policy-cache=caché", "--policy-leaderboard=où.json", "--policy-traces", "--policy-record=1"]
    words = [sys.executable, "-W", "error", "-m", "pytest", "-W", "error", *flags]
    done = subprocess.run(words, cwd=project.path, env=variables, capture_output=True, text=True, errors="replace")
    assert (done.returncode, "0 of 8" in done.stdout, done.stderr) == (1, True, ""), done.stdout
    (evaluation,) = json.loads((project.path / "mes résultats" / "report.json").read_bytes())["evaluations"]
    assert (evaluation["name"], evaluation["comparison"]["regressed"]) == ("tâche 日本", list(range(8)))
    assert evaluation["result"]["checks"] == {"avancé ≥ 0": {"count": 0, "n": 8}}
    assert not {"not recorded", "not cached"} & {notice["kind"] for notice in evaluation["notices"]}
    assert all((project.path / "mes résultats" / each["files"]["mp4"]).is_file() for each in evaluation["recordings"])
    assert len(evaluation["recordings"]) == 2
    assert json.loads((project.path / "où.json").read_bytes())[0]["metric"] == 0
    assert "--policy=arrière 1.pt" in as_a_shell_reads_the_replay(done.stdout)


def as_a_shell_reads_the_replay(output):
    command = next(line for line in output.splitlines() if line.startswith("    pytest ") and "episode-" in line)
    return subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command}"]).decode().splitlines()


def test_a_command_that_an_ascii_terminal_shows_can_be_pasted(project):
    project.write("test_é è.py", RULE)
    project.write("conftest.py", "import sys\nsys.__stdout__.reconfigure(encoding='ascii')")
    run = project.run("--policy=toys:solves_70", "-s")
    assert (run.code, run.output.isascii()) == (0, True)
    replay = project.run(*as_a_shell_reads_the_replay(run.output)[1:])
    assert (replay.code, replay.says("REPLAY", "missed 'forward'")) == (1, True)


def test_without_xdist(project):
    project.write("test_eval.py", RULE)
    run = project.run("--policy=toys:solves_70", "--require-success=0.8", "-p", "no:xdist", "-p", "no:cacheprovider")
    assert (run.code, project.evaluation()["result"]["succeeded"]) == (1, 70)
