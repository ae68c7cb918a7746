"""Runs the ramp with any set of features, as a user would, and holds what it reports to the true answer."""

import csv
import json
import shutil

from harness import SUPPORT
from ramp import STRONG, WEAK, load_of

from pytest_policyeval.cli.main import main

FEATURES = (
    *("suite", "splits", "adversaries", "conditions", "sweep", "search", "cases", "stored", "select", "bisect"),
    *("early_stop", "cache", "reuse", "server", "xdist", "ray", "selection_of_tests", "evaluate"),
)
EPISODES = 40
SLOPE = 0.02
SWEPT = [0.0, 0.05, 0.1]

_COMMON = """
import json, os
import pytest
from ramp import *
from pytest_policyeval import evaluate, vary

KEYWORDS = dict(load=Constant, episodes={episodes}, batch=16, {keywords})

def good_enough(evaluation):
    evaluation.require_success(0.9)

def no_worse(evaluation):
    evaluation.require_not_worse()

def takes_cargo(evaluation):
    sweep = evaluation.sweep("cargo", {swept})
    sweep.require_not_worse()
    sweep.require_success(0.9)
"""
_MARKED = """
pytestmark = pytest.mark.policyeval(**KEYWORDS)

@pytest.mark.success_rule
def test_climbs(episode):
    climbs(episode)
"""
_CALLED = """
def on_each(gate):
    def gate_on_each(result):
        for evaluation in getattr(result, "evaluations", {{"": result}}).values():
            gate(evaluation)
    gate_on_each.__name__ = "test_" + gate.__name__
    return gate_on_each

def test_good_enough_in_python():
    options = json.loads(os.environ["RUN_OPTIONS"])
    evaluate(options.pop("policy", None), rules=climbs, gates=[{gates}], record=0, **KEYWORDS, **options)
"""
_FLAGS = {"policy": "--policy", "compare": "--compare", "fail_if_worse": "--fail-if-worse"}


class FeatureRun:
    """One project with some features. `red` says whether the policy is the weak one, and the baseline the strong.

    Args:
        servers: The address of a served policy, by its strength.
        cluster: A Ray cluster, if that is among the features.
    """

    def __init__(self, project, features, servers, cluster):
        self.project, self.has = project, set(features)
        self._servers, self._cluster = servers, cluster
        self._has_conditions = bool(self.has & {"conditions", "sweep", "search"})
        self._is_pinned = False
        shutil.copy(SUPPORT / "ramp.py", project.path)
        self._write_tests()

    # The project

    def _keywords(self):
        make = "reused_ramp" if "reuse" in self.has else "Ramp"
        if "suite" in self.has:
            yield f"task={{name: {make}(steepness) for name, steepness in STEEPNESS.items()}}"
        else:
            yield f"task={{'easy': {make}(0.0)}}"
        if "splits" in self.has:
            yield "splits=Ramp.splits"
        if "adversaries" in self.has:
            yield "adversary='ramp:gale'" if "evaluate" in self.has else "adversary=['ramp:breeze', 'ramp:gale']"
        if self._has_conditions:
            yield "conditions={'cargo': vary.Real(0, 0.1), 'slope': vary.Real(0, 0.02)}"
        if self._is_pinned:
            yield "cases='cases.json'"

    def _write_tests(self):
        gates = ["good_enough", "no_worse", *["takes_cargo"] * ("sweep" in self.has)]
        parts = [_COMMON.format(episodes=EPISODES, keywords=", ".join(self._keywords()), swept=SWEPT)]
        if "evaluate" in self.has:
            parts.append(_CALLED.format(gates=", ".join(f"on_each({gate})" for gate in gates)))
        else:
            parts += [_MARKED, *(f"def test_{gate}(evaluation):\n    {gate}(evaluation)" for gate in gates)]
            parts.append("def test_pooled(suite):\n    good_enough(suite)")
        self.project.write("test_ramp.py", *parts)

    def _player(self, name, strength):
        if "server" in self.has:
            return self._servers[strength]
        self.project.write(name, str(strength))
        return name

    def _chosen_from(self, strengths):
        shutil.rmtree(self.project.path / "run", ignore_errors=True)
        for step, strength in enumerate(strengths, start=1):
            self.project.write(f"run/model_{step}.pt", str(strength))
        return "run"

    # Running it

    def _run(self, options, *flags):
        """Run pytest. `options` are by their names in `evaluate`."""
        if "conditions" in self.has:
            options = {**options, "set": {"slope": SLOPE}}
        variables = {}
        if "evaluate" in self.has:
            variables["RUN_OPTIONS"] = json.dumps(options)
        else:
            flags = (*flags, *map(_as_flag, options.items()))
        if "--policy-ray" in flags:
            flags = [self._cluster.flag if flag == "--policy-ray" else flag for flag in flags]
            variables |= self._cluster.variables
        return self.project.run(*flags, **variables)

    def _plain_run(self, strength, out):
        players = {"policy": self._player("plain.pt", strength), "compare": self._player("other.pt", STRONG)}
        assert self._run({**players, "out": out}).code == int(strength == WEAK)

    def pin_a_failure(self):
        self._plain_run(WEAK, "pinned")
        first = next(row for row in _rows(self.project.path / "pinned/episodes.csv") if row["success"] == "false")
        chosen = f"--episode={first['episode']}", f"--evaluation={first['evaluation']}"
        assert main(["pin", str(self.project.path / "pinned"), *chosen, f"--to={self.project.path}/cases.json"]) == 0
        self._is_pinned = True
        self._write_tests()

    def store_baseline(self, red):
        self._plain_run(STRONG if red else WEAK, "stored")

    def run(self, red, *more_flags):
        policy, baseline = (WEAK, STRONG) if red else (STRONG, WEAK)
        options = {"out": "results", "compare": self._player("old.pt", baseline), "require_success": 0.9}
        if "select" in self.has:
            options["select"] = self._chosen_from([0.1, policy, 0.2])
        if "bisect" in self.has:
            options["bisect"] = self._chosen_from([STRONG, policy, STRONG])
        if not self.has & {"select", "bisect"}:
            options["policy"] = self._player("new.pt", policy)
        added = {
            "stored": {"compare": "stored/report.json"},
            "search": {"search": 32},
            "early_stop": {"early_stop": True},
            "cache": {"cache": "cache"},
        }
        flags = {"xdist": ["-n2"], "ray": ["--policy-ray"], "selection_of_tests": ["-k", "good_enough or cargo"]}
        for feature in sorted(self.has):
            options |= added.get(feature, {})
            more_flags = (*more_flags, *flags.get(feature, ()))
        return self._run(options, *more_flags)

    # The true answer

    def assert_true(self, outcome, red):
        assert outcome.code == int(red)
        results = self.project.path / "results"
        report = json.loads((results / "report.json").read_text())
        assert report["passed"] is not red
        assert len(report["evaluations"]) == self._evaluation_count()
        strengths = {"policy": WEAK, "baseline": STRONG} if red else {"policy": STRONG, "baseline": WEAK}
        own, explored = _rows(results / "episodes.csv"), _rows(results / "explored.csv")
        for evaluation in report["evaluations"]:
            rows = [row for row in own if row["evaluation"] == evaluation["name"]]
            self._assert_counts(evaluation, rows)
            self._assert_rows(evaluation, rows, strengths)
            self._assert_rows(
                evaluation, [row for row in explored if row["evaluation"] == evaluation["name"]], strengths
            )
        sources = {row["source"].partition(":")[0] for row in explored}
        assert ["sweep" in sources, "search" in sources, "case" in sources] == [
            feature in self.has for feature in ("sweep", "search", "cases")
        ]
        self._assert_gates(report, red)

    def _evaluation_count(self):
        doubling = self.has & {"suite", "splits", "adversaries"}
        if "evaluate" in self.has:
            doubling -= {"adversaries"}
        return 2 ** len(doubling)

    def _assert_counts(self, evaluation, rows):
        """The rates are those of the first seeds, and of no explored episode."""
        ran = evaluation["tested"]["episodes"]
        assert ran == EPISODES or ("early_stop" in self.has and evaluation["stopped_early"])
        for role, key in (("policy", "result"), ("baseline", "baseline")):
            side = [row for row in rows if row["role"] == role]
            assert [int(row["seed"]) for row in side] == list(range(ran))
            solved = sum(row["success"] == "true" for row in side)
            assert (evaluation[key]["succeeded"], evaluation[key]["episodes"]) == (solved, ran)

    def _assert_rows(self, evaluation, rows, strengths):
        adversary = (evaluation["tested"]["adversary"] or {}).get("reference")
        for row in rows:
            conditions = {name: float(value) for name, value in row.items() if name.startswith("condition:")}
            assert len(conditions) == 2 * self._has_conditions
            if "conditions" in self.has:
                assert conditions["condition:slope"] == SLOPE
            load = load_of(int(row["seed"]), evaluation["task"], evaluation["split"], adversary, conditions.values())
            spare = strengths[row["role"]] - load
            assert abs(float(row["total_reward"]) - spare) < 1e-9, row
            assert row["success"] == str(bool(spare >= 0)).lower(), row

    def _assert_gates(self, report, red):
        """Each gate that was asked for has run, and has the true verdict by itself."""
        gates = [gate for gated in (*report["evaluations"], *report["suites"]) for gate in gated["gates"]]
        assert {gate["status"] for gate in gates} == {"failed" if red else "passed"}
        by_feature = {"sweep": "takes_cargo", "search": "policy-search", "cases": "cases[", "bisect": "policy-bisect"}
        expected = ["good_enough", "require-success", *(name for key, name in by_feature.items() if key in self.has)]
        if "selection_of_tests" not in self.has:
            expected.append("no_worse")
        for name in expected:
            assert any(name in gate["name"] for gate in gates), name


def _as_flag(option):
    key, value = option
    flag = _FLAGS.get(key, f"--policy-{key.replace('_', '-')}").replace("--policy-require", "--require")
    if value is True:
        return flag
    if isinstance(value, dict):
        ((name, number),) = value.items()
        return f"{flag}={name}={number}"
    return f"{flag}={value}"


def _rows(path):
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
