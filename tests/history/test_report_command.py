"""`policyeval report`, on one real run and on small folders whose numbers can be worked out by hand."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
from harness import Outcome, Project
from toys import RULE, Slider

from pytest_policyeval import evaluate
from pytest_policyeval.cli.main import main
from pytest_policyeval.stats.pass_at_k import pass_at_k


def side(
    verdicts, name="new.pt", sha="a", *, weights="raw", files=None, cost=None, rewards=None, problems=(), **metrics
):
    """A verdict is 1, 0, or - where there is no rule. Each metric has a value or None for each episode."""
    checkpoint = {"reference": name, "weights": weights, "sha256": sha and sha * 64, "format": "any"}
    return {
        "verdicts": [{"1": True, "0": False, "-": None}[verdict] for verdict in verdicts],
        "checkpoint": {**checkpoint, "files": files or {}},
        "rewards": rewards or [number - 1.625 for number in range(len(verdicts))],
        "problems": problems,
        "metrics": metrics,
        "cost": cost,
    }


def evaluation(policy, baseline=None, task="push", **more):
    sides = {"policy": policy, **({"baseline": baseline} if baseline else {})}
    return {"sides": sides, "task": task, "name": task, "split": None, "actions": "deterministic", "start": "s", **more}


def write(folder, *evaluations, seed=0):
    """The two files as docs/results.md describes them."""
    stated, rows = [], []
    for each in evaluations:
        entry = {key: each[key] for key in ("name", "task", "split", "labels") if key in each}
        entry |= {"tested": {"seed": seed, "actions": each["actions"], "rules": each.get("rules")}, "notices": []}
        entry |= {"stopped_early": False}
        stated.append(entry)
        for role, one in each["sides"].items():
            verdicts, problems = one["verdicts"], one["problems"]
            sound = [number for number in range(len(verdicts)) if number not in problems]
            means = {"total_reward": [one["rewards"][number] for number in sound], "steps": [10] * len(sound)}
            means |= {name: [v for v in values if v is not None] for name, values in one["metrics"].items()}
            entry["result" if role == "policy" else role] = {
                "checkpoint": one["checkpoint"],
                "episodes": len(verdicts),
                "succeeded": None if None in verdicts else sum(verdicts),
                "failure_groups": [{"episodes": [n for n, verdict in enumerate(verdicts) if verdict is False]}],
                "checks": {},
                "metrics": {name: {"mean": fmean(values), "n": len(values)} for name, values in means.items()},
                "problems": len(problems),
                "distinct_episodes": len(verdicts),
                **({"cost": one["cost"]} if one["cost"] else {}),
            }
            for number, verdict in enumerate(verdicts):
                start = f"{each['start']}{each['task']}{each['split']}{seed}x{number}".encode().hex()
                rows.append(
                    {
                        "evaluation": "'" * each["name"].startswith(("=", "'")) + each["name"],
                        "role": role,
                        "episode": number,
                        "seed": seed * 10_000_000 + number,
                        "success": {True: "true", False: "false", None: ""}[verdict],
                        "ended_by": "time limit",
                        "steps": 10,
                        "total_reward": one["rewards"][number],
                        "problem": "it blew up" if number in problems else "",
                        "start": start,
                        "digest": f"{start}{verdict}",
                        **{f"metric:{name}": values[number] for name, values in one["metrics"].items()},
                    }
                )
    Path(folder).mkdir(parents=True)
    Path(folder, "report.json").write_text(json.dumps({"schema_version": 1, "run_id": folder, "evaluations": stated}))
    with open(Path(folder, "episodes.csv"), "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def report(capsys):
    def run(*arguments):
        try:
            code = main(["report", *map(str, arguments)])
        except SystemExit as exit:
            code = exit.code
        return Outcome(code, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def table(report):
    def run(*arguments):
        done = report(*arguments, "--json")
        assert done.code == 0, done.output
        return json.loads(done.output)

    return run


def counts(table):
    return {tuple(row["key"].values()): (row["success"]["count"], row["success"]["n"]) for row in table["rows"]}


def notices(table):
    return {notice["kind"] for notice in table["notices"]}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("report"))
    project.write("test_eval.py", RULE.replace("task=Slider()", "task={'=1+1 é; \"x\"': Slider()}"))
    assert project.run("--policy=toys:solves_87", "--compare=toys:solves_70", "--policy-seed=3").code == 0
    return project


def test_a_real_run_is_read_without_torch_or_mujoco(real):
    script = (
        "import sys; from pytest_policyeval.cli.main import main; code = main(sys.argv[1:]); "
        "assert not {'torch', 'mujoco'} & set(sys.modules); sys.exit(code)"
    )
    words = [sys.executable, "-c", script, "report", real.path, "--by=checkpoint,seed", "--metrics", "--json"]
    found = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    assert counts(found) == {("toys:solves_70", 3): (70, 100), ("toys:solves_87", 3): (87, 100)}
    for name, stated in real.evaluation()["result"]["metrics"].items():
        assert found["rows"][1]["metrics"][name]["mean"] == pytest.approx(stated["mean"])


def test_none_and_all_of_four_print_the_published_intervals(report):
    write("a", evaluation(side("1111"), side("0000", "old.pt", "b")))
    assert report("a").says("new.pt 4 4 100.0 [51.0, 100.0]", "old.pt 4 0 0.0 [0.0, 49.0]")


def test_one_failure_in_thousands_does_not_print_as_100(report):
    write("a", evaluation(side("0" + "1" * 2499)))
    assert report("a").says("2,499 99.96 [99.7, 100.0]")


def test_rows_by_any_keys_and_labels(table):
    hard = evaluation(side("100"), task="lift", split="far", labels={"level": "hard"})
    write("runs/a", evaluation(side("11")), hard)
    write("runs/deeper/b", evaluation(side("10")), seed=10)
    write("runs/c", evaluation(side("00")), seed=9)
    assert counts(table("runs")) == {("new.pt",): (4, 9)}
    assert counts(table("runs", "--by=task,split")) == {("lift", "far"): (1, 3), ("push", None): (3, 6)}
    assert list(counts(table("runs", "--by=seed")).items()) == [((0,), (3, 5)), ((9,), (0, 2)), ((10,), (1, 2))]
    assert counts(table("runs/a", "--by=level", "--by=run")) == {("hard", "runs/a"): (1, 3), (None, "runs/a"): (2, 2)}


def test_a_checkpoint_is_told_by_its_content(table):
    write("a", evaluation(side("11"), side("11", "copy.pt")))
    write("b", evaluation(side("10", sha="b"), side("00", sha="b", weights="ema")))
    assert counts(table(".")) == {
        ("copy.pt = new.pt (aaaaaaaa)",): (2, 2),
        ("new.pt (bbbbbbbb)",): (1, 2),
        ("new.pt,weights=ema",): (0, 2),
    }


def test_companion_files_count_by_content_and_not_by_name(table):
    write("a", evaluation(side("11", files={"norm.pkl": "1"})))
    write("b", evaluation(side("11", files={"renamed.pkl": "1"})))
    write("c", evaluation(side("00", files={"norm.pkl": "2"})))
    assert sorted(counts(table(".")).values()) == [(0, 2), (2, 2)]


def test_the_same_episode_counts_once(table):
    write("short", evaluation(side("10", jerk=[1, 2])))
    write("long", evaluation(side("1011")))
    write("unjudged", evaluation(side("-----")))
    shutil.copytree("long", "copy")
    found = table("short", "long", ".", "--metrics=jerk")
    assert (counts(found), found["rows"][0]["episodes"]) == ({("new.pt",): (3, 4)}, 5)
    assert found["rows"][0]["metrics"]["jerk"]["mean"] == 1.5
    assert {"counted once", "no verdict"} <= notices(found)
    assert counts(table("short", "long", "copy", "--by=run")) == {("copy",): (3, 4), ("short",): (1, 2)}


@pytest.mark.parametrize("other", [{"task": "lift"}, {"split": "far"}, {"actions": "sampled"}, {"start": "t"}])
def test_episodes_that_differ_in_one_respect_both_count(table, other):
    write("a", evaluation(side("11")))
    write("b", evaluation(side("00"), **other))
    assert counts(table(".")) == {("new.pt",): (2, 4)}


def test_two_markers_with_one_task_name_stay_apart(table):
    write("a", evaluation(side("11"), name="lenient.push"), evaluation(side("10"), name="strict.push"))
    assert counts(table("a", "--by=task")) == {("lenient.push",): (2, 2), ("strict.push",): (1, 2)}


def test_two_verdicts_on_one_episode_are_never_merged(report, table):
    write("a", evaluation(side("110")))
    write("b", evaluation(side("100")))
    done = report("a", "b")
    assert done.code == 2
    assert done.says("Episode 1 (seed 1)", "succeeded in a", "failed in b", "--by checkpoint,run")
    apart = table("a", "b", "--by=checkpoint,run")
    assert counts(apart) == {("new.pt", "a"): (2, 3), ("new.pt", "b"): (1, 3)}
    assert "different verdicts" in notices(apart)


def test_rows_that_invite_a_wrong_reading_get_a_notice(table):
    write("a", evaluation(side("11"), side("10", "ws://robot", None)))
    write("b", evaluation(side("11", "ws://robot", None), rules=["other"]), seed=1)
    assert notices(table("a")) == set()
    assert notices(table("a", "--by=task")) == {"pooled checkpoints"}
    assert notices(table(".")) == {"task changed", "different tasks", "known by name"}


def test_pass_at_k_matches_the_reference(reference_data):
    block = json.loads((reference_data / "statistics.json").read_text())["pass_at_k"]
    for case in block["cases"]:
        found = pass_at_k(case["successes"], case["n"], case["k"])
        assert found == pytest.approx(case["pass_at_k"], abs=block["abs_tol"])


def test_pass_at_k_weighs_tasks_alike_and_needs_k_episodes_of_each(table):
    write("a", evaluation(side("1100")), evaluation(side("1000000000"), task="lift"))
    found = table("a", "--pass-at=1,2", "--pass-at=5")
    # Five of push's 6 pairs hold a success, and nine of lift's 45.
    assert found["rows"][0]["pass_at"] == pytest.approx({"1": (0.5 + 0.1) / 2, "2": (5 / 6 + 9 / 45) / 2, "5": None})
    assert notices(found) == {"too few episodes"}


def test_means_leave_out_absent_values_and_simulation_problems(report):
    write("a", evaluation(side("100", rewards=[2.0, 3.0, 1e30], problems=[2], jerk=[0.5, None, None])))
    assert report("a", "--metrics=total_reward,jerk").says("2.5 [2, 3] n=2 0.5 n=1")


def test_a_yes_or_no_metric_gets_wilsons_interval(table):
    write("a", evaluation(side("1" * 20, safe=[1.0] * 20, arrived=[1.0] * 19 + [0.0])))
    found = table("a", "--metrics")["rows"][0]["metrics"]
    for name, count in (("safe", 20), ("arrived", 19)):
        interval = scipy.stats.binomtest(count, 20).proportion_ci(method="wilson")
        assert (found[name]["low"], found[name]["high"]) == pytest.approx(interval)


def test_a_means_interval_is_scipys_percentile_bootstrap(table):
    values = np.random.default_rng(1).exponential(size=60)
    write("a", evaluation(side("1" * 30, rewards=values[:30].tolist())))
    write("b", evaluation(side("1" * 30, rewards=values[30:].tolist())), seed=1)
    found = table(".", "--metrics")["rows"][0]["metrics"]["total_reward"]
    interval = scipy.stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert (found["low"], found["high"]) == pytest.approx(interval, abs=0.04)


def test_the_chart_keeps_dollars_and_seconds_apart_and_names_as_text(table):
    name = '<script>&"\x1b\udcff.pt'
    write("a", evaluation(side("1100", name, cost={"dollars": 2.0, "wall_s": 8.0})))
    write("b", evaluation(side("11", "b.pt", "b", cost={"dollars": 1.0, "wall_s": 1.0}), side("10", "c.pt", "c")))
    write("c", evaluation(side("10", "b.pt", "b", cost={"dollars": None, "wall_s": 5.0})), seed=1)
    shutil.copytree("a", "copy")
    costs = [tuple(row["cost_per_episode"].values()) for row in table(".", "--svg=out/cost.svg")["rows"]]
    assert costs == [(0.5, 2.0), (None, 1.5), (None, None)]
    chart = ElementTree.parse("out/cost.svg").getroot()
    assert not [each for each in chart.iter() if "script" in each.tag]
    assert Outcome(0, " ".join(chart.itertext())).says(
        "Dollars for each episode",
        r'1. <script>&"\x1b\udcff.pt: 50.0 [15.0, 85.0] %, $0.5',
        "Seconds of wall time for each episode",
        "2. b.pt: 75.0 [30.0, 95.5] %, 1.5 s",
        "Not drawn: c.pt has no known cost",
    )


def resave(folder, cell=lambda text: text, rows=lambda rows: rows, encoding="utf-8", above="", **dialect):
    path = Path(folder, "episodes.csv")
    with open(path, newline="", encoding="utf-8") as file:
        header, *body = csv.reader(file)
    with open(path, "w", newline="", encoding=encoding, errors="replace") as file:
        file.write(above)
        csv.writer(file, **dialect).writerows([header, *rows([[cell(text) for text in row] for row in body])])


def german(text):
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", text):
        return f"{float(text):,.10G}".translate(str.maketrans(".,", ",."))
    return {"true": "WAHR", "false": "FALSCH"}.get(text, text)


SAVED = {
    "byte-order mark": {"encoding": "utf-8-sig"},
    "UTF-16 with tabs": {"encoding": "utf-16", "delimiter": "\t"},
    "UTF-16 with no mark": {"encoding": "utf-16-be"},
    "German": {"cell": german, "delimiter": ";", "encoding": "cp1252"},
    "decimal commas in quotes": {"cell": german},
    "semicolons and points": {"delimiter": ";", "above": "sep=;\r\n"},
    "TRUE": {"cell": lambda text: text.upper() if text in ("true", "false") else text},
    "no apostrophe": {"cell": lambda text: text.removeprefix("'")},
    "old Mac line ends": {"lineterminator": "\r"},
    "empty rows": {"rows": lambda rows: [[], *rows, [""] * 16, []], "above": "My results\r\n\r\n"},
    "sorted": {"rows": lambda rows: sorted(rows, key=lambda row: row[11])},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_spreadsheet_changes_nothing(real, report, how):
    shutil.copytree(real.results, "a")
    arguments = "a", "--by=checkpoint,task", "--metrics", "--pass-at=2"
    before = report(*arguments)
    resave("a", **SAVED[how])
    assert report(*arguments) == before
    assert before.says('toys:solves_87 =1+1 é; "x" 100 87 87.0 [79.0, 92.3]')


def test_names_that_differ_by_an_apostrophe_stay_apart(table):
    write("a", evaluation(side("11"), task="=x"), evaluation(side("00"), task="'=x"))
    assert counts(table("a", "--by=task")) == {("=x",): (2, 2), ("'=x",): (0, 2)}


def changed(column, *values):
    """Sets the first rows' cells."""
    return lambda rows: [
        [values[number] if index == column and number < len(values) else cell for index, cell in enumerate(row)]
        for number, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda rows: rows[1:], "2 rows for 3 episodes, so rows were lost"),
        (lambda rows: [*rows, rows[0]], "rows were added"),
        (lambda rows: [rows[0], *rows[:2]], "no row for episode 2"),
        (lambda rows: [[*rows[0], "x"], *rows[1:]], "line 2: it has 13 cells"),
        (lambda rows: [*rows, ["Total", "", "3"]], "line 5: it lacks an evaluation or a role"),
        (changed(0, "1-Mar"), "took it for a number, a date"),
        (changed(1, "baseline"), "has no role 'baseline'"),
        (changed(3, "1E+07", "1E+07"), "line 3: episode 1 has the seed '1E+07'"),
        (changed(4, "false", "true"), "success differs in episodes 0, 1"),
        (changed(4, "maybe"), "success is 'maybe'"),
        (changed(7, "-1625"), "misread their decimal mark"),
        (changed(7, "#####"), "total_reward is '#####'"),
        (changed(8, "oops"), "simulation problems is 1, not 0"),
        (changed(9, ""), "start is empty"),
        (changed(11, ""), "2 values of 'jerk', not 3"),
    ],
)
def test_edited_rows_are_refused(report, edit, phrase):
    write("a", evaluation(side("101", jerk=[1, 2, 3])), seed=1)
    resave("a", rows=edit)
    done = report("a")
    assert done.code == 2
    assert done.says("a/episodes.csv", phrase), done.output


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("episodes.csv", None, "has report.json but no episodes.csv"),
        ("episodes.csv", b"", "is empty"),
        ("episodes.csv", b"PK\x03\x04", "Save it as CSV"),
        ("episodes.csv", b"\xff\xfee\x00v", "UTF-16"),
        ("episodes.csv", b"evaluation,role,episode,seed", "no column called success"),
        ("report.json", None, "has episodes.csv but no report.json"),
        ("report.json", b'{"schema_version": 1, "run', "is damaged"),
        ("report.json", b"[]", "is damaged"),
        ("report.json", b'{"schema_version": 1, "evaluations": [{"name": 3}]}', "evaluations[0].name"),
        ("report.json", b'{"schema_version": 2}', "Upgrade"),
    ],
)
def test_damaged_files_are_refused(report, name, content, phrase):
    write("runs/good", evaluation(side("1")))
    write("runs/bad", evaluation(side("1")))
    path = Path("runs/bad", name)
    path.unlink() if content is None else path.write_bytes(content)
    done = report("runs")
    assert done.code == 2
    assert done.says("runs/bad", phrase), done.output


@pytest.mark.parametrize("mean", [float("nan"), float("inf"), True, "1"])
def test_a_stated_mean_that_could_not_be_checked_is_refused(report, mean):
    write("a", evaluation(side("1")))
    path = Path("a", "report.json")
    content = json.loads(path.read_text())
    content["evaluations"][0]["result"]["metrics"]["steps"]["mean"] = mean
    path.write_text(json.dumps(content))
    done = report("a")
    assert done.code == 2
    assert done.says("is damaged", ".mean")


def test_stale_results_are_refused_and_other_programs_files_are_passed_over(report):
    write("runs/a", evaluation(side("1")))
    Path("runs/report.json").write_text('{"tests": 3}')
    Path("runs/loop").symlink_to(".")
    assert report("runs").code == 0
    write("runs/b", evaluation(side("1")))
    for path in list(Path("runs/b").iterdir()):
        path.rename(f"{path}.stale")
    done = report("runs")
    assert (done.code, done.says("runs/b has only .stale files")) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("missing", "does not exist"),
        ("empty", "holds no results"),
        ("a/episodes.csv", "is a file"),
        ("a --by=level", "The choices are 'checkpoint'"),
        ("a --by=,", "names nothing"),
        ("a --metrics=jerk", "The metrics are 'total_reward', 'steps'"),
        ("a --pass-at=0", "whole number from 1"),
        ("a --svg=empty", "cannot be written"),
        ("a --svg=a/report.json", "not an .svg file"),
        ("free --svg=cost.svg", "nothing to draw"),
    ],
)
def test_bad_arguments_exit_with_2(report, arguments, phrase):
    write("a", evaluation(side("1", cost={"wall_s": 0})))
    write("free", evaluation(side("1")))
    Path("empty").mkdir()
    done = report(*arguments.split())
    assert done.code == 2
    assert done.says(phrase), done.output


def test_two_objects_of_one_class_in_one_run_stay_apart(report):
    write("run", evaluation(side("1111", "Gain", None), side("0000", "Gain", None)))
    done = report("run")
    assert done.code == 0
    assert done.says("Gain 4 4 100.0 [51.0, 100.0]", "Gain (baseline) 4 0 0.0 [0.0, 49.0]")


@pytest.mark.parametrize(
    "names",
    [
        ["two\nlines", "two lines"],
        ["a\r\nb", "a\rb", "a\nb", "\n" * 30],
        ['"', 'a;"\nb', "a\t|,b"],
        ["'quoted", "quoted", "''quoted", "=1+1"],
        ["a\0b", "\x1a", "\u2028", "\udc80", " "],
        ["long" * 40_000],
    ],
    ids=["line break", "line endings", "quotes", "apostrophes", "control characters", "long"],
)
def test_a_runs_own_file_is_read_whatever_its_checks_and_metrics_are_called(names, report, table):
    def rule(episode):
        for index, name in enumerate(names):
            episode.check(name, episode.number > index)
            episode.metric(name, index)

    task = Slider()
    task.name = names[0][:40]
    evaluate("noop", task, rules=rule, episodes=8, out="run", record=0)
    (row,) = table("run", "--metrics")["rows"]
    assert (row["success"]["count"], row["success"]["n"]) == (8 - len(names), 8)
    assert [row["metrics"][name]["mean"] for name in names] == list(range(len(names)))
    assert report("run", "--metrics", "--by=task").code == 0
