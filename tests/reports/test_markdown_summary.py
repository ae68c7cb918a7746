import re
import shlex

import pytest
from summaries import HOSTILE, MARKDOWN, evaluation_of, named, problem_row, row, solving

from pytest_policyeval.base.formatting import printable
from pytest_policyeval.reports.advice import next_steps
from pytest_policyeval.reports.markdown import summary_markdown
from pytest_policyeval.results.summary import Gate, RunSummary


def tokens_of(*evaluations, passed=False):
    blocks = MARKDOWN.parse(summary_markdown(RunSummary(evaluations, passed)))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def words_of(tokens):
    pieces = (token.content if token.type in ("text", "code_inline") else " " * token.block for token in tokens)
    return " ".join("".join(pieces).split())


def test_a_regression_reads_in_order():
    gates = [Gate("test_enough", "passed", "unsaid"), Gate("fail-if-worse", "failed", "new.pt is worse (p = 0.01).")]
    evaluation = evaluation_of(solving(70), solving(87), gates=gates, notices=["The task changed."])
    assert summary_markdown(RunSummary([evaluation], False)).startswith("<!-- policyeval -->\n")
    tokens = tokens_of(evaluation)
    expected = [
        "policyeval failed 1 of 2 gates failed.",
        "The task changed.",
        "Toy new.pt 70 of 100 (70%, likely 60 to 79%) old.pt 87 of 100 (87%, likely 79 to 93%) worse: -17 points",
        "fail-if-worse failed: new.pt is worse (p = 0.01).",
        "test_enough passed",
        '30 missed "lasted": episodes 70, 71',
        next_steps(evaluation)[0].text,
    ]
    assert re.search(".*".join(map(re.escape, expected)), words_of(tokens))
    commands = [step.command for step in next_steps(evaluation) if step.command]
    assert [token.content.strip() for token in tokens if token.type == "fence"] == commands != []


@pytest.mark.parametrize(
    ("passed", "statuses", "verdict"),
    [
        (True, ["passed", "skipped"], "policyeval passed 1 of 2 gates passed, 1 skipped."),
        (True, ["skipped"], "policyeval: no gate Every gate was skipped"),
        (True, [], "policyeval: no gate There is no gate"),
        (False, ["passed"], "policyeval failed No gate failed, but another test did."),
    ],
)
def test_the_verdict_says_what_decided_it(passed, statuses, verdict):
    evaluation = evaluation_of(solving(87), gates=[Gate("test_gate", status, "") for status in statuses])
    assert verdict in words_of(tokens_of(evaluation, passed=passed))


def test_no_rule_no_clear_difference_and_simulation_problems_are_said():
    words = words_of(
        tokens_of(
            evaluation_of([row(number, None) for number in range(10)], name="Free"),
            evaluation_of([*solving(85, 99), problem_row(99)], solving(87), name="Close"),
        )
    )
    assert "Free new.pt 10 episodes, no success rule - -" in words
    assert "That is not the same as equal" in words
    assert "In Close: 1 had a simulation problem: episode 99" in words


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
def test_users_text_stays_text(text):
    def structure(tokens):
        return [token.type for token in tokens if token.type not in ("text", "code_inline")]

    tokens = tokens_of(named(text))
    assert structure(tokens) == structure(tokens_of(named("plain")))
    assert f"Notices ⚠️ {printable(text)} Results" in words_of(tokens)
    assert [token.content for token in tokens if token.type == "code_inline"].count(printable(text)) >= 3
    # GitHub makes mentions, links, emoji and formulas out of parsed text, though never out of code.
    prose = " ".join(token.content for token in tokens if token.type == "text")
    assert not re.search(r"[@#$]|://|www\.|:\w+:|GH-|deadbeef", prose)
    command = next(token.content for token in tokens if token.type == "fence")
    assert command == next_steps(named(text))[0].command + "\n"
    assert not text.isprintable() or f"--policy={text}" in shlex.split(command)


def test_a_huge_run_fits_in_a_comment_and_keeps_its_failure():
    long = "🤖`" * 5000
    rows = solving(3, 6, check=long)
    passing = evaluation_of(rows, name=long, label=long, gates=[Gate(long, "skipped", long)] * 5, notices=[long])
    failing = evaluation_of(rows, name="Last", gates=[Gate("test_gate", "failed", "Too few.")])
    text = summary_markdown(RunSummary([*[passing] * 100, failing], False))
    assert len(text.encode()) < 65_536
    assert "In `Last`: `test_gate` **failed**: Too few." in text
    assert f"{101 - text.count(' 3 of 6 (')} more not shown here" in text
