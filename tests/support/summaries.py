"""Episode results and summaries that are made up, and text that a report must keep as text."""

from dataclasses import replace

from markdown_it import MarkdownIt

from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import EvaluationSummary, Gate
from pytest_policyeval.schema.episode_result import SIMULATION_PROBLEM, EpisodeResult
from pytest_policyeval.schema.plan import CheckpointPlan, EvaluationPlan, ReplayCommands
from pytest_policyeval.schema.setup import Notice, PolicySetup, Setup, TaskSetup

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])

HOSTILE = [
    "</script><img src=x onerror=alert(1)><!--",
    "[a](https://example.com) ![b](c) www.example.com a@example.com",
    "@someone #12 GH-12 :smile: $x$ deadbeef1 &amp;",
    "a | b \\| c \\",
    "`a`` ```\n```\n# b",
    "**a** _b_ ~~c~~ 'é\" {{ 7 * 7 }}",
    "1. a\x1b[2J\u202e\udcff",
]


def row(number, success, check="lasted", **changes):
    made = EpisodeResult(
        number=number,
        seed=1000 + number,
        success=success,
        ending="time limit" if success else "fell",
        steps=250 if success else 1 + number % 249,
        duration=None,
        total_reward=(200 if success else 0) + (number * 7919 % 100_003) / 2000,
        problem=None,
        start=str(number),
        digest=f"{number} {success}",
        checks={} if success is None else {check: success},
        missed=(check,) if success is False else (),
        missed_rules=("test_rule",) if success is False else (),
        notes=(),
        clipped_steps=0,
    )
    return replace(made, **changes) if changes else made


def problem_row(number):
    changes = {"ending": SIMULATION_PROBLEM, "problem": "the action was not finite", "checks": {}, "missed": ()}
    return row(number, False, missed_rules=(), **changes)


def evaluation_of(policy, baseline=None, *, name="Toy", label="new.pt", gates=(), notices=()):
    """A summary of rows that were written by hand."""
    rows = {"policy": policy} | ({"baseline": baseline} if baseline else {})
    labels = {"policy": label, "baseline": "old.pt"}
    rules = () if policy[0].success is None else ("test_rule",)
    node_ids = {"test_rule": f"test_1.py::test_rule[{name}-episode-"}
    replay = ReplayCommands(node_ids, (f"--policy={label}",), "test_1.py") if rules else None
    checkpoints = {role: CheckpointPlan(labels[role]) for role in rows}
    plan = EvaluationPlan(name, name, len(policy), 64, 0, rules, checkpoints, replay=replay)
    loaded = PolicySetup("callable", notices=tuple(Notice("changed task", text) for text in notices))
    setup = Setup(TaskSetup(name, "mujoco", 0.02, 250, None), dict.fromkeys(rows, loaded))
    return EvaluationSummary(plan, setup, {role: Result(each, rules) for role, each in rows.items()}, gates)


def solving(count, episodes=100, **changes):
    return [row(number, number < count, **changes) for number in range(episodes)]


def named(text):
    """An evaluation with `text` wherever a user can put some."""
    sides = (solving(count, check=text, ending=text, notes=((text, text),)) for count in (70, 87))
    return evaluation_of(*sides, name=text, label=text, gates=[Gate(text, "failed", text)], notices=[text])
