"""The leaderboard file, and the command that ranks it."""

import argparse
import io
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toys import RULE

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.cli import leaderboard as command
from pytest_policyeval.reports.leaderboard.file import append_entries, check_leaderboard, read_leaderboard

BOARD = Path("leaderboard.json")


def entry(variant, metric, name="score", status="SUCCESS", **meta):
    return {"variant_id": variant, "status": status, "metric": metric, "primary_metric": name, "meta": meta}


# Writer 0 stops in its tenth append, holding the lock, with the new file written and not yet in place.
WRITER = """
import os, sys, time
from pathlib import Path
from pytest_policyeval.reports.leaderboard.file import append_entries

def stall(descriptor):
    print("stalled", flush=True)
    time.sleep(60)

print("ready", flush=True)
sys.stdin.read()
for number in range(20):
    if sys.argv[1:] == ["0", "stall"] and number == 9:
        os.fsync = stall
    append_entries(Path("leaderboard.json"), [{"variant_id": sys.argv[1], "metric": number}])
"""


@pytest.mark.parametrize("mode", ["finish", "stall"])
def test_eight_processes_lose_nothing_even_if_one_is_killed(mode):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, str(n), mode], **pipes) for n in range(8)]
    try:
        assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 8
        for writer in writers:
            writer.stdin.close()
        if mode == "stall":
            assert writers[0].stdout.readline() == "stalled\n"
            assert len(read_leaderboard(BOARD)) >= 9
            writers[0].kill()
        assert [writer.wait(60) for writer in writers] == [-signal.SIGKILL if mode == "stall" else 0] + [0] * 7
    finally:
        for writer in writers:
            writer.kill()
            writer.stdout.close()
    append_entries(BOARD, [entry("later", 0)])
    entries = json.loads(BOARD.read_text())
    for number in range(8):
        count = 9 if (number, mode) == (0, "stall") else 20
        assert [each["metric"] for each in entries if each["variant_id"] == str(number)] == list(range(count))
    assert {file.name for file in Path().iterdir()} <= {"leaderboard.json", "leaderboard.json.lock"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[{"variant_id": "a", "met', "line 1"),
        (b'[\n<<<<<<< HEAD\n{"metric": 1}]', "line 2"),
        (b'{"entries": []}', "not a JSON array"),
        (b'[{"metric": 1}, 3]', "entry 2"),
        (b'[{"name": "another kind of file"}]', "no entry has"),
        (b'[{"metric": 1, "metric": 2}]', "'metric' twice"),
        (b'[{"variant_id": "caf\xe9"}]', "not UTF-8"),
        (b"\0" * 64, "damaged"),
        pytest.param(b"[" * 100_000, "damaged", id="nested"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(content, cause):
    BOARD.write_bytes(content)
    for action in (check_leaderboard, read_leaderboard, lambda path: append_entries(path, [entry("a", 1)])):
        with pytest.raises(PolicyEvalError, match=cause):
            action(BOARD)
    assert BOARD.read_bytes() == content


@pytest.mark.parametrize("name", ["folder", "file/leaderboard.json"])
def test_a_place_that_cannot_be_written_is_refused_early(name):
    Path("folder").mkdir()
    Path("file").touch()
    with pytest.raises(PolicyEvalError, match="leaderboard"):
        check_leaderboard(Path(name))


def test_folders_are_made_only_for_an_entry():
    path = Path("new/folder/board.json")
    check_leaderboard(path)
    append_entries(path, [])
    assert not Path("new").exists()
    append_entries(path, [entry("a", 1), entry("b", 2)])
    assert read_leaderboard(path) == [entry("a", 1), entry("b", 2)]


@pytest.mark.parametrize("content", ["", "[]", " [ ]\r\n"])
def test_an_empty_file_is_an_empty_leaderboard(content):
    BOARD.write_text(content)
    append_entries(BOARD, [entry("a", 1)])
    assert json.loads(BOARD.read_text()) == [entry("a", 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_other_programs_entries_are_kept_to_the_letter(encoding):
    theirs = '[{"variant_id": "café", "metric": NaN, "lane": [0.10000000000000000001, 1e999, []]}'
    BOARD.write_text(theirs + "]", encoding=encoding)
    append_entries(BOARD, [entry("a", 1)])
    text = BOARD.read_text(encoding="utf-8")
    assert text.startswith(theirs)
    assert json.loads(text)[1:] == [entry("a", 1)]


def test_a_link_stays_a_link_and_permissions_are_kept():
    shared = Path("shared.json")
    shared.touch()
    shared.chmod(0o660)
    BOARD.symlink_to(shared)
    append_entries(BOARD, [entry("a", 1)])
    assert BOARD.is_symlink()
    assert (read_leaderboard(shared), shared.stat().st_mode & 0o777) == ([entry("a", 1)], 0o660)


@pytest.fixture
def shown(capsys):
    """Runs the command, and gives the words of each line of each section."""

    def show(entries, *words):
        if entries is not None:
            BOARD.write_text(json.dumps(entries))
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        capsys.readouterr()
        assert command.main(parser.parse_args(words)) == 0
        sections = capsys.readouterr().out.split("\n\n")
        return [[" ".join(line.split()) for line in section.splitlines()] for section in sections]

    return show


@pytest.mark.parametrize(
    ("better", "rows"),
    [("higher", ["1 10 b", "2 9 a", "2 9 d", "4 -1 c"]), ("lower", ["1 -1 c", "2 9 a", "2 9 d", "4 10 b"])],
)
def test_entries_are_ranked_in_their_direction_and_ties_share_a_rank(shown, better, rows):
    (section,) = shown([entry(v, m, better=better) for v, m in zip("abcd", (9, 10, -1, 9.0), strict=True)])
    assert section[0].endswith(f"{better} is better")
    assert section[2:] == rows


def test_only_one_metric_on_one_set_of_tasks_is_ranked_together(shown):
    sections = shown(
        [
            entry("a", 1, better="higher", evaluations=["push", "reach"]),
            entry("b", 2, better="higher", evaluations=["reach", "push"]),
            entry("fewer", 3, better="higher", evaluations=["push"]),
            entry("namesake", 4, better="higher", evaluations=["push"], tested={"push": {"source": "Other"}}),
            entry("metric", 5, "other", better="higher", evaluations=["push"]),
            entry("tool", 6, better="higher", evaluations=["push"], tool="Mine"),
            entry("foreign", 7),
        ]
    )
    assert [section[2] for section in sections] == [
        *("1 2 b", "1 3 fewer", "1 4 namesake", "1 5 metric", "1 6 tool"),
        "7 foreign",
    ]


def test_a_direction_is_never_guessed(shown):
    entries = [entry("a", 2), entry("b", 1), entry("c", "3.5", status="Success ")]
    (section,) = shown(entries)
    assert "NOT RANKED" in section[0]
    assert section[2:5] == ["2 a", "1 b", "3.5 c"]
    assert "--better" in section[5]
    assert shown(entries, "--better=lower")[0][2:] == ["1 1 b", "2 2 a", "3 3.5 c"]
    assert "disagree" in shown([entry("a", 1, better="lower"), entry("b", 2, better="higher")])[0][-1]


def test_better_applies_to_one_metric_and_never_overrules_the_entries(shown):
    entries = [entry("a", 1, "delay"), entry("a", 1, "throughput"), entry("a", 1, "rate", better="higher")]
    with pytest.raises(PolicyEvalError, match="--metric"):
        shown(entries, "--better=lower")
    with pytest.raises(PolicyEvalError, match="higher is better"):
        shown(entries, "--better=lower", "--metric=rate")
    with pytest.raises(PolicyEvalError, match="It has 'delay', 'throughput', 'rate'"):
        shown(entries, "--metric=speed")
    assert len(shown(entries, "--better=lower", "--metric=delay")) == 1


def test_failures_and_what_is_not_a_number_are_listed_without_a_rank(shown):
    bad = [entry("x", metric) for metric in (None, math.nan, math.inf, True, "1,5", [1], 10**400)]
    (section,) = shown([*bad, entry("x", 9, status="FAILURE"), entry("a", 1) | {"meta": 3}], "--better=higher")
    assert section[2] == "1 1 a"
    assert [line.startswith("Left out") for line in section[3:]] == [True] * 8


def test_close_values_are_shown_apart(shown):
    entries = [entry("a", 0.12345678), entry("b", 0.12345679)]
    assert shown(entries, "--better=higher")[0][2:] == ["1 0.12345679 b", "2 0.12345678 a"]


def test_users_text_cannot_forge_a_line_or_drive_the_terminal(shown):
    (section,) = shown([entry("a\n1 99 b\x1b[2J\ud800", 1, "[red]\r", better="higher")])
    assert section[0].startswith("[red]\\r")
    assert section[2:] == ["1 1 a\\n1 99 b\\x1b[2J\\ud800"]


def test_a_terminal_that_shows_only_ascii_gets_escapes(shown, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
        shown([entry("café", 1)])
    assert b"caf\\xe9" in terminal.buffer.getvalue()


def test_a_missing_file_is_an_error(shown):
    with pytest.raises(PolicyEvalError, match="no leaderboard"):
        shown(None)


UNJUDGED = """
@pytest.mark.policyeval(task={"unjudged": Slider()}, episodes=4, batch=4)
class TestUnjudged:
    def test_ran(self, evaluation):
        assert len(evaluation.episodes) == 4
"""

FEW = """
@pytest.mark.policyeval(task={"few": Slider()}, episodes=20)
class TestFew:
    @pytest.mark.success_rule
    def test_moves(self, episode):
        episode.check("forward", episode.final["v"] > 0)

    def test_perfect(self, evaluation):
        evaluation.require_success(1.0)
"""


def test_runs_append_their_pooled_success_rate(project, shown):
    project.write("test_it.py", RULE, FEW, UNJUDGED)
    flag = "--policy-leaderboard=boards/all.json"
    assert project.run("--policy=toys:solves_0", flag, "--policy-seed=1").code == 1
    assert project.run("--policy=toys:solves_70", flag, "-n", 2).code == 0
    board = project.path / "boards/all.json"
    first, second = json.loads(board.read_text())
    assert list(second) == ["timestamp", "variant_id", "status", "metric", "output_dir", "primary_metric", "meta"]
    assert (first["metric"], first["meta"]["passed"]) == (0, False)
    assert (second["metric"], second["meta"]["passed"]) == (90 / 120, True)
    assert (second["variant_id"], second["output_dir"]) == ("toys:solves_70", str(project.results))
    assert (second["meta"]["evaluations"], second["meta"]["episodes"]) == (["Slider", "few"], 120)
    # Wider than Wilson's 0.666 to 0.819, because the two evaluations have 20 seeds in common.
    assert second["meta"]["interval"] == pytest.approx([0.6257, 0.8494], abs=1e-4)
    (section,) = shown(None, str(board))
    assert section[2].startswith("1 0.75 0.625 to 0.850 120 passed")
    assert section[4] == "Caution: these runs differ in their seed."


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ({"conditions": {"push": {"fixed": 0}}}, "conditions"),
        ({"adversary": "0a1b"}, "adversary"),
        ({"seed_offset": 7}, "seed offset"),
        ({"clip": False}, "clipping of actions"),
        ({"allow_infinite": True}, "allow_infinite"),
    ],
)
def test_runs_that_differ_in_an_optional_setting_get_a_caution(shown, setting, name):
    meta = {"better": "higher", "evaluations": ["walk"]}
    (section,) = shown([entry("a", 1, tested={"walk": setting}, **meta), entry("b", 0, tested={"walk": {}}, **meta)])
    assert section[-1] == f"Caution: these runs differ in their {name}."


def test_a_run_with_no_rule_and_no_tool_adds_nothing_and_says_so(project):
    project.write("test_it.py", "import pytest\nfrom toys import Slider", UNJUDGED)
    outcome = project.run("--policy=noop", "--policy-leaderboard=board.json")
    assert outcome.code == 0
    assert outcome.says("no success rule and no EvalTool", "nothing was added")
    assert not (project.path / "board.json").exists()


def test_a_damaged_leaderboard_stops_the_run_before_any_episode(project):
    project.write("test_it.py", RULE)
    board = project.write("board.json", "[{")
    outcome = project.run("--policy=toys:solves_70", "--policy-leaderboard=board.json", BATCH_LOG="batches.txt")
    assert outcome.code == 2
    assert outcome.says("is damaged")
    assert board.read_text() == "[{"
    assert not (project.path / "batches.txt").exists()
