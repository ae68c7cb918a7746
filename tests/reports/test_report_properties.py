"""Whatever the episodes, every format gives the counts that the rows themselves give."""

import csv
import html
import io
import json
import re
from collections import Counter
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from summaries import HOSTILE, MARKDOWN, evaluation_of, problem_row, row

from pytest_policyeval.reports.episodes_csv import episodes_csv
from pytest_policyeval.reports.html.page import report_html
from pytest_policyeval.reports.junit import junit_xml
from pytest_policyeval.reports.markdown import summary_markdown
from pytest_policyeval.reports.report_json import report_json
from pytest_policyeval.reports.terminal import terminal_report
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import Gate, RunSummary, SuiteSummary

SCHEMA = jsonschema.Draft202012Validator(
    json.loads((files("pytest_policyeval.reports") / "report.schema.json").read_bytes())
)
NAMES = st.sampled_from(["a", "é/ü", "=1+1", 'x, "y"', "simulation problem", "'", *HOSTILE])
NUMBERS = st.sampled_from([0.0, -0.0, 1e-300, 0.1, -1e12]) | st.floats(-1e6, 1e6)


def examples(count):
    return settings(derandomize=True, database=None, deadline=None, max_examples=count)


@st.composite
def kinds_of_episode(draw, required, optional):
    if draw(st.integers(0, 7)) == 7:
        return problem_row(0)
    checks = draw(
        st.fixed_dictionaries(
            {required[0]: st.booleans()}, optional=dict.fromkeys([*required[1:], optional], st.booleans())
        )
    )
    missed = tuple(name for name, held in checks.items() if not held and name != optional)
    metrics = draw(st.fixed_dictionaries({}, optional={optional: NUMBERS}))
    return replace(
        row(0, not missed),
        checks=checks,
        missed=missed,
        ending=draw(st.sampled_from(["time limit", "cut short", required[0]])),
        total_reward=draw(NUMBERS),
        metrics=metrics,
        directions=tuple((name, "lower") for name in metrics),
    )


@st.composite
def runs(draw):
    """A run, and the rows that it was made from: by evaluation, and then by role."""
    optional, *required = draw(st.lists(NAMES, min_size=2, max_size=5, unique=True))
    kinds = st.sampled_from(draw(st.lists(kinds_of_episode(required, optional), min_size=1, max_size=10)))
    count, roles = draw(st.integers(1, 24)), ("policy", "baseline")[: draw(st.integers(1, 2))]
    gates = st.lists(st.sampled_from(["passed", "failed", "skipped"]), max_size=3)
    evaluations, sides = [], []
    for name in ("first", "second")[: draw(st.integers(1, 2))]:
        drawn = {role: draw(st.lists(kinds, min_size=count, max_size=count)) for role in roles}
        rows = {
            role: [replace(r, number=n, seed=n, digest=f"{name} {n}") for n, r in enumerate(drawn[role])]
            for role in roles
        }
        verdicts = [Gate(f"gate{n}", status, "why") for n, status in enumerate(draw(gates))]
        evaluation = evaluation_of(*rows.values(), name=name, gates=verdicts)
        if draw(st.integers(0, 3)) == 3:
            stopped = {role: Result(each, evaluation.plan.rules, stopped=True) for role, each in rows.items()}
            evaluation = replace(evaluation, plan=replace(evaluation.plan, episodes=100), results=stopped)
        evaluations.append(evaluation)
        sides.append(rows)
    passed = all(gate.status != "failed" for each in evaluations for gate in each.gates)
    return RunSummary(evaluations, passed, [SuiteSummary("both", evaluations, ())] * (len(evaluations) - 1)), sides


def solved(rows):
    return [each.number for each in rows if each.success]


def changes(rows):
    new, old = (set(solved(rows[role])) for role in ("policy", "baseline"))
    return sorted(new - old), sorted(old - new)


@examples(80)
@given(runs())
def test_the_counts_in_report_json_add_up_and_are_those_of_the_rows(drawn):
    run, sides = drawn
    SCHEMA.validate(report := json.loads(report_json(run)))
    for evaluation, rows in zip(report["evaluations"], sides, strict=True):
        for role, own in rows.items():
            result, n, count = evaluation["result" if role == "policy" else role], len(own), len(solved(own))
            assert (result["episodes"], result["succeeded"], result["rate"]) == (n, count, count / n)
            assert result["endings"] == Counter(each.ending for each in own)
            assert result["problems"] == sum(bool(each.problem) for each in own)
            grouped = [(number, group["missed"]) for group in result["failure_groups"] for number in group["episodes"]]
            assert sorted([*(number for number, _ in grouped), *solved(own)]) == list(range(n))
            assert all(set(missed) == set(own[number].missed or ["simulation problem"]) for number, missed in grouped)
            made = Counter(pair for each in own for pair in each.checks.items())
            assert result["checks"] == {
                name: {"count": made[name, True], "n": made[name, True] + made[name, False]} for name, _ in made
            }
            rewards = [each.total_reward for each in own if not each.problem]
            if rewards:
                mean = result["metrics"]["total_reward"]
                assert (mean["n"], mean["mean"]) == (len(rewards), pytest.approx(sum(rewards) / len(rewards), abs=1e-2))
            interval = [None] * 2 if evaluation["stopped_early"] else binomtest(count, n).proportion_ci(method="wilson")
            assert [result["low"], result["high"]] == pytest.approx(list(interval))
        if comparison := evaluation["comparison"]:
            improved, regressed = changes(rows)
            assert (comparison["improved"], comparison["regressed"]) == (improved, regressed)
            assert comparison["difference"] == pytest.approx((len(improved) - len(regressed)) / n)
        assert bool(comparison) == ("baseline" in rows)
    for suite in report["suites"]:
        for key in ("episodes", "succeeded", "problems"):
            assert suite["result"][key] == sum(each["result"][key] for each in report["evaluations"])
        assert sum(suite["result"]["endings"].values()) == suite["result"]["episodes"]


@examples(80)
@given(runs())
def test_the_csv_junit_markdown_and_terminal_agree_with_the_rows(drawn):
    run, sides = drawn
    table = list(csv.DictReader(io.StringIO(episodes_csv(run), newline="")))
    junit = ElementTree.fromstring(junit_xml(run, Path("out"), Path()))
    page = MARKDOWN.render(summary_markdown(run))
    assert (junit.get("failures") == "0") == run.passed == ("policyeval failed" not in page)
    assert len(table) == sum(len(own) for rows in sides for own in rows.values())
    for evaluation, rows in zip(run.evaluations, sides, strict=True):
        suite = junit.find(f"testsuite[@name='{evaluation.name}']")
        properties = {each.get("name"): each.get("value") for each in suite.iter("property")}
        markdown = re.search(rf"<td><code>{evaluation.name}</code></td>(.*?)</tr>", page, re.DOTALL)[1]
        terminal = " ".join(word for line in terminal_report(evaluation, 80) for word in line.text.split())
        for (role, own), label in zip(rows.items(), ("new.pt", "old.pt"), strict=False):
            count, n, prefix = len(solved(own)), len(own), "" if role == "policy" else "baseline_"
            assert (properties[f"{prefix}succeeded"], properties[f"{prefix}episodes"]) == (str(count), str(n))
            assert f"<code>{label}</code> {count} of {n} " in markdown
            assert f"{label} succeeded in {count} of {n}:" in terminal
            lines = [line for line in table if (line["evaluation"], line["role"]) == (evaluation.name, role)]
            for line, each in zip(lines, own, strict=True):
                assert (int(line["episode"]), line["success"]) == (each.number, str(each.success).lower())
                assert (line["ended_by"].removeprefix("'"), float(line["total_reward"])) == (
                    each.ending,
                    each.total_reward,
                )
                assert {
                    key[6:]: cell == "true" for key, cell in line.items() if key[:6] == "check:" and cell
                } == each.checks
                assert {
                    key[7:]: float(cell) for key, cell in line.items() if key[:7] == "metric:" and cell
                } == each.metrics
        if "baseline" in rows:
            improved, regressed = map(len, changes(rows))
            assert (properties["improved"], properties["regressed"]) == (str(improved), str(regressed))
            for text in (markdown, terminal):
                assert f"({improved} improved, {regressed} regressed" in text
                assert properties["verdict"] in text
        shown = re.findall(
            r"(?<!episode )\b(\d+) (?:missed \"|had a simulation problem:|failed in \d+ other way)",
            terminal.partition("WHAT WAS TESTED")[0],
        )
        assert sum(map(int, shown)) == len(rows["policy"]) - len(solved(rows["policy"]))
        statuses = Counter(gate.status for gate in evaluation.gates)
        assert (int(suite.get("failures")), int(suite.get("skipped"))) == (statuses["failed"], statuses["skipped"])
        assert all(f"{gate.status.upper()} {gate.name}" in terminal for gate in evaluation.gates)


@examples(20)
@given(runs())
def test_the_page_and_its_data_agree_with_the_rows(drawn):
    run, sides = drawn
    page = report_html(run)
    data = json.loads(re.search(r"<script[^>]*application/json[^>]*>(.*?)</script>", page, re.DOTALL)[1])
    stated = re.findall(r'class="rate" data-role="(\w+)".*?succeeded in (\d+) of (\d+)', html.unescape(page), re.DOTALL)
    expected = Counter((role, str(len(solved(own))), str(len(own))) for rows in sides for role, own in rows.items())
    assert expected <= Counter(stated)
    for evaluation, rows in zip(data, sides, strict=True):
        for side, own in zip(evaluation["sides"], rows.values(), strict=True):
            outcomes = [side["outcomes"]["values"][code] for code in side["outcomes"]["codes"]]
            assert outcomes == ["succeeded" if each.success else "failed" for each in own]
        if "baseline" in rows:
            marks = [evaluation["marks"]["values"][code] for code in evaluation["marks"]["codes"]]
            marked = tuple([n for n, mark in enumerate(marks) if mark == word] for word in ("improved", "regressed"))
            assert marked == changes(rows)
