"""NEXT: what to do about a result."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ..evaluation.summary import EvaluationSummary
from ..records.rows import Row
from ..records.text import command_line, counted


@dataclass(frozen=True)
class NextStep:
    kind: str
    text: str
    command: str | None


def next_steps(evaluation: EvaluationSummary) -> list[NextStep]:
    return list(islice(_steps(evaluation), 3))


def replay_command(evaluation: EvaluationSummary, row: Row, *flags: str) -> str | None:
    replay = evaluation.plan.replay
    if replay is None:
        return None
    return command_line([*replay.command(row.number, next(iter(row.missed_rules), None)), *flags])


def _steps(evaluation: EvaluationSummary) -> Iterator[NextStep]:
    result, comparison = evaluation.policy, evaluation.comparison
    if result.problems:
        row = result.problems[0]
        text = f"Fix the simulation first: in episode {row.number}, {row.problem} after {counted(row.steps, 'step')}."
        yield NextStep("simulation problems", text, replay_command(evaluation, row))
    if comparison and comparison.regressed:
        row = result.rows[comparison.regressed[0]]
        text = f"Inspect episode {row.number}, which the baseline solved and the policy did not."
        yield NextStep("regression", text, replay_command(evaluation, row, "--pdb"))
    elif result.failure_groups and not result.problems:
        row = result.failure_groups[0].rows[0]
        text = f"Inspect episode {row.number}, the worst of the commonest kind of failure."
        yield NextStep("failure", text, replay_command(evaluation, row, "--pdb"))
    if not evaluation.gates and result.success:
        text = "Nothing gates this evaluation, so it cannot fail. Add --require-success=RATE or --fail-if-worse."
        yield NextStep("no gate", text, None)
