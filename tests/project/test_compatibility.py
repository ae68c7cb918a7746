"""Programs and files that users made with a release go on working. tests/released is only ever added to."""

import csv
import json
import runpy
import shutil
import tomllib
from importlib.resources import files
from operator import attrgetter

import jsonschema
import pytest
from harness import ROOT
from public_surface import PINNED, keys, surface

from pytest_policyeval import evaluate
from pytest_policyeval.cache.entries import read_entry
from pytest_policyeval.cli.main import main

FIRST = ROOT / "tests" / "released" / "1"
TEST = """
import pytest
from task import Block, Solves

pytestmark = pytest.mark.policyeval(task=Block(), load=Solves, episodes=8, batch=8)

def test_safe(evaluation):
    evaluation.require_safe(0.5)
"""


def test_no_public_name_is_lost_and_no_new_one_goes_unpinned():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert pinned - now == set(), "programs that use these would break"
    assert now - pinned == set(), f"make these private, or add them to {PINNED.name} for good"


def test_what_users_are_handed_keeps_its_attributes():
    stored, seen = runpy.run_path(str(FIRST / "task.py")), []

    def has(thing, names):
        seen.append(attrgetter(*names.split())(thing))

    class Looks(stored["Block"]):
        def reset(self, sim):
            has(
                sim, "batch dt step split seeds xp asarray model opt.gravity render rng.uniform rng.normal rng.integers"
            )
            super().reset(sim)

    def load(file):
        has(file, "path device task trusted")
        return stored["Solves"](file)

    def rule(episode):
        has(episode, "number seed task split steps duration total_reward ending trace final")
        assert episode.reached

    for name in ("new.txt", "old.txt"):
        shutil.copy(FIRST / name, ".")
    evaluation = evaluate("new.txt", Looks(), compare="old.txt", load=load, rules=rule, episodes=8, batch=8)
    certificate = evaluation.certificate
    for rate in (evaluation.success, evaluation.safe, evaluation.checks["rule"], certificate.precision):
        has(rate, "count n rate low high")
    has(evaluation, "name task split adversary")
    has(certificate.calibration[0], "low high success.rate")
    has(evaluation.metrics["steps"], "mean low high n values")
    has(evaluation.compare(), "verdict improved regressed difference low high p_value")
    has(
        evaluation.episodes[0],
        "number seed success ending steps duration total_reward problem start digest checks metrics",
    )
    assert (certificate.false_safe.count, certificate.false_safe.n) == (1, 2)


def test_stored_results_open(capsys):
    schema = json.loads(files("pytest_policyeval.reports").joinpath("report.schema.json").read_text())
    jsonschema.validate(json.loads((FIRST / "results" / "report.json").read_text()), schema)
    assert main(["report", str(FIRST / "results"), "--json", "--metrics=safe"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["key"]["checkpoint"], row["success"]["rate"], row["metrics"]["safe"]["mean"]) for row in rows] == [
        ("new.txt", 6 / 8, 6 / 8),
        ("old.txt", 3 / 8, 3 / 8),
    ]


def test_stored_cache_entries_open():
    """A new release has other keys, so it does not use them. It must still not take them for damaged."""
    entries = [read_entry(FIRST / "cache", path.stem) for path in (FIRST / "cache").glob("*.entry")]
    assert sorted(sum(row.success for row in entry.rows) for entry in entries) == [3, 6]


def test_a_stored_stamp_is_read():
    stored = runpy.run_path(str(FIRST / "task.py"), run_name="task")
    task = stored["Block"]()
    task.time_limit = 0.4
    with pytest.warns(UserWarning, match=r"time_limit from 0\.3 to 0\.4"):
        evaluate(FIRST / "new.txt", task, load=stored["Solves"], episodes=2)


def test_the_same_run_today_has_every_key_and_column_and_keeps_the_leaderboard(project, capsys):
    shutil.copytree(FIRST, project.path, dirs_exist_ok=True)
    project.write("test_block.py", TEST)
    flags = "--policy=new.txt", "--compare=old.txt", "--policy-leaderboard=leaderboard.json", "--policy-cache=cache"
    assert project.run(*flags).code == 0
    assert project.evaluation()["notices"] == [], "the stored stamp should match"
    stored = json.loads((FIRST / "results" / "report.json").read_text())
    assert keys(stored | {"versions": {}}) - keys(project.report()) == set()
    with open(FIRST / "results" / "episodes.csv", newline="") as file:
        then = list(csv.DictReader(file))
    # The hashes follow the simulator's last bits.
    same = [name for name in then[0] if name not in ("start", "digest")]
    assert [[row[name] for name in same] for row in project.rows()] == [[row[name] for name in same] for row in then]
    old, new = json.loads((project.path / "leaderboard.json").read_text())
    assert [old] == json.loads((FIRST / "leaderboard.json").read_text())
    assert keys(old) - keys(new) == set()
    capsys.readouterr()
    assert main(["leaderboard", str(project.path / "leaderboard.json")]) == 0
    assert capsys.readouterr().out.count("new.txt") == 2


def test_the_oldest_environment_pins_each_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    # These are installed in environments or steps of their own.
    elsewhere = ("mujoco", "lerobot", "setuptools", "mkdocs")
    bounds = {each.replace(">=", "==") for each in declared if ">=" in each and not each.startswith(elsewhere)}
    assert bounds == set((ROOT / "constraints-oldest.txt").read_text().splitlines()[1:])
