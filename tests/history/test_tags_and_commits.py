"""`policyeval report --by` with a run's tags and commit."""

import json
from pathlib import Path

import pytest
from harness import ROOT
from histories import on_day, report, store, stricter_rule

FIRST = ROOT / "tests" / "released" / "1" / "results"


@pytest.fixture
def table(capsys):
    def table(*arguments):
        """Each row's key and its count of successes, and the kinds of notice."""
        done = report(capsys, *arguments, "--json")
        assert done.code == 0, done.output
        content = json.loads(done.output)
        rows = [(*row["key"].values(), row["success"]["count"]) for row in content["rows"]]
        return rows, {notice["kind"] for notice in content["notices"]}

    return table


def test_tags_that_are_numbers_are_in_order_of_value_and_runs_without_one_are_last(table):
    for solved, value in enumerate(["0.5", "best", "0.25", "3e-4", "-1"]):
        store(f"runs/{solved}", solved, tag={"lr": value})
    rows, _ = table("runs", FIRST, "--by=tag:lr")
    assert rows == [("-1", 4), ("3e-4", 3), ("0.25", 2), ("0.5", 0), ("best", 1), (None, 6)]


@pytest.mark.parametrize(("key", "value"), [("tag:step", "5"), ("git:commit", "aaaaaaaa")])
def test_a_baseline_is_not_pooled_under_its_policys_tag_or_commit(table, key, value):
    store("run", 15, against=4, tag={"step": 5}, stated=on_day(1, "a" * 40))
    assert table("run", "--by", key) == ([(value, 15)], {"baselines left out"})
    assert table("run", f"--by={key},checkpoint")[0] == [(value, "solves_15.txt", 15)]
    assert table("run", f"--by={key},role") == ([(value, "baseline", 4), (value, "policy", 15)], set())


def test_commits_are_in_order_of_time_and_a_dirty_one_is_another_row(table):
    store("runs/a", 1, stated=on_day(4, "0" * 40, dirty=None))
    store("runs/b", 2, stated=on_day(3, "f" * 40, dirty=True))
    store("runs/c", 3, stated=on_day(2, "f" * 9 + "0" * 31))
    store("runs/d", 4, stated=on_day(1, "f" * 40))
    store("runs/e", 5, stated=on_day(1))
    rows, _ = table("runs", "--by=git:commit")
    assert rows == [
        ("ffffffffff", 4),
        ("fffffffff0", 3),
        ("ffffffffff (dirty)", 2),
        ("0000000000 (maybe dirty)", 1),
        (None, 5),
    ]


def test_an_unknown_tag_is_refused_with_the_known_ones(capsys):
    store("run", 1, tag={"step": 5, "lr": 0.1})
    for by, words in [("tag:epoch", "no run has the tag 'epoch'. Their tags are: 'lr', 'step'"), ("step", "tag:step")]:
        done = report(capsys, "run", "--by", by)
        assert (done.code, done.says(words)) == (2, True)


def test_a_change_inside_a_rule_is_noticed(table):
    store("runs/a", 10, tag={"step": 1})
    store("runs/b", 10, tag={"step": 2}, rules=stricter_rule(), seed=1)
    assert "task changed" in table("runs")[1]
    assert "different tasks" in table("runs", "--by=tag:step")[1]


def test_a_run_without_fingerprints_is_not_called_a_change(table):
    store("runs/a", 10, tag={"step": 1})
    older = store("runs/b", 10, tag={"step": 2}, seed=1)
    del older["evaluations"][0]["tested"]["fingerprints"]
    Path("runs/b/report.json").write_text(json.dumps(older))
    assert table("runs")[1] == table("runs", "--by=tag:step")[1] == set()


@pytest.mark.parametrize("stated", [{"time": "yesterday"}, {"time": "2026-03-01T12:00:00"}, {"tags": ["step"]}])
def test_a_damaged_origin_is_refused(capsys, stated):
    store("run", 1, stated=stated)
    done = report(capsys, "run")
    assert (done.code, done.says("is damaged")) == (2, True)
