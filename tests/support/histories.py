"""Real runs of a toy, stored as a training run would store them."""

import json
import warnings
from pathlib import Path

from harness import Outcome
from toys import Slider, Solves

from pytest_policyeval import evaluate
from pytest_policyeval.cli.main import main


def moves(episode):
    episode.metric("speed", episode.final["v"])
    assert episode.final["v"] > 0


def stricter_rule():
    """Another rule of the same name, which only the fingerprints tell from the first."""

    def moves(episode):
        episode.metric("speed", episode.final["v"])
        assert episode.final["v"] > 0.5

    return moves


def load(file):
    return Solves(int(file.path.read_text()))


def checkpoint(solved):
    path = Path(f"solves_{solved}.txt")
    path.write_text(str(solved))
    return path


def store(folder, solved, *, against=None, task=None, stated=None, **keywords):
    """Run a policy that solves this many of the first seeds. `stated` replaces keys of report.json."""
    keywords = {"rules": moves, "episodes": 20, "record": 0, "spot_check": False, **keywords}
    if against is not None:
        keywords["compare"] = checkpoint(against)
    with warnings.catch_warnings(action="ignore"):
        evaluate(checkpoint(solved), task or Slider(), load=load, out=folder, **keywords)
    path = Path(folder, "report.json")
    report = json.loads(path.read_text()) | (stated or {})
    path.write_text(json.dumps(report))
    return report


def on_day(day, commit=None, dirty=False):
    return {"time": f"2026-03-{day:02}T12:00:00.000+00:00", "git": {"commit": commit, "dirty": dirty}}


def report(capsys, *arguments):
    capsys.readouterr()
    code = main(["report", *map(str, arguments)])
    return Outcome(code, "".join(capsys.readouterr()))
