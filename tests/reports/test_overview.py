"""What the terminal's overview of a large run keeps, and how it counts what it leaves out."""

from dataclasses import replace

import pytest
from summaries import HOSTILE, evaluation_of, named, solving

from pytest_policyeval.reports.terminal import run_sections
from pytest_policyeval.results.summary import Gate, RunSummary

FAILED_GATE = Gate("test_gate", "failed", "Too few succeeded.")


def good(count, **keywords):
    return [evaluation_of(solving(20, 20), name=f"good-{number}", **keywords) for number in range(count)]


def lines_of(evaluations, passed=False):
    ((_, lines),) = run_sections(RunSummary(evaluations, passed, versions={}), 80)
    return [line.text for line in lines]


def text_of(evaluations, passed=False):
    return " ".join(" ".join(lines_of(evaluations, passed)).split())


def test_it_leads_with_the_verdict_and_then_the_lowest_failure():
    failed = [evaluation_of(solving(count, 20), name=f"bad-{count}", gates=[FAILED_GATE]) for count in (9, 3)]
    lines = lines_of(good(9) + failed)
    assert lines[:4] == ["FAILED: 2 of 2 gates failed.", "  2 of 11 evaluations failed a gate.", "", "FAILED"]
    assert lines[4].startswith("  bad-3: 3 of 20")
    assert lines[5] == "    test_gate: Too few succeeded."
    assert lines[6].startswith("    pytest 'test_1.py::test_rule[bad-3-episode-")


def test_a_run_without_gates_does_not_say_that_it_passed():
    assert lines_of(good(11), passed=True)[0].startswith("NO GATE: ")


def test_failures_and_undecided_gates_beyond_the_limit_are_counted():
    failed = [evaluation_of(solving(0, 20), name=f"bad-{number}", gates=[FAILED_GATE]) for number in range(11)]
    undecided = Gate("test_proof", "failed", "Undecided: too few episodes.")
    close = evaluation_of(solving(19, 20), name="close", gates=[undecided])
    assert "and 2 more: bad-10, close Of those, 1 had an undecided gate: close" in text_of([close, *failed])


def test_the_gates_of_one_evaluation_beyond_the_limit_are_counted():
    gates = [replace(FAILED_GATE, name=f"test_{number}") for number in range(4)]
    gates.append(Gate("test_proof", "failed", "Undecided: too few episodes."))
    text = text_of([*good(10), evaluation_of(solving(0, 20), gates=gates)])
    assert "and 2 more failed gates (1 undecided): test_3, test_proof" in text


def test_a_worse_evaluation_is_shown_without_a_gate():
    worse = evaluation_of(solving(2, 20), solving(20, 20), name="slipped")
    text = text_of([*good(10), worse], passed=True)
    assert "Against the baseline: 1 worse, 0 better, 0 with no clear difference." in text
    assert "WORSE THAN THE BASELINE slipped: 2 of 20" in text
    assert "test_rule[slipped-episode-" in text


def test_notices_are_grouped_by_kind():
    other = evaluation_of(solving(20, 20), name="other", notices=["Its mass changed."])
    text = text_of([*good(11, notices=["Its code changed."]), other])
    assert "changed task, in good-0, good-1," in text
    assert "good-7 and 4 more good-0: Its code changed. and 1 more with another text" in text


@pytest.mark.parametrize(
    ("gate", "outcome"),
    [
        (Gate("test_gate", "skipped", "The reason."), "skipped"),
        (Gate("test_gate", "skipped", "The reason.", excused=True), "missed as expected"),
        (Gate("test_gate", "caught", "The reason.", excused=True), "missed and caught"),
        (Gate("test_gate", "passed", "", note="The reason."), "passed with a note"),
    ],
)
def test_a_gate_that_did_not_simply_pass_is_shown(gate, outcome):
    text = text_of([*good(10), evaluation_of(solving(20, 20), name="odd", gates=[gate])], passed=True)
    assert f"1 gate {outcome}, in odd test_gate: The reason." in text


def test_a_users_text_cannot_control_the_terminal():
    lines = lines_of([*good(10), *map(named, HOSTILE)])
    assert all(line.isprintable() for line in lines)
