"""This module writes episodes.csv. The file holds no timings, so equal runs give equal bytes."""

import csv
import io

from pytest_policyeval.results.summary import EvaluationSummary, RunSummary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.metric_kinds import ROW_METRICS

from .wording import NOT_RECORDED

COLUMNS = (
    "evaluation",
    "role",
    "checkpoint",
    "episode",
    "seed",
    "success",
    "ended_by",
    "steps",
    "duration_s",
    "total_reward",
    "problem",
    "start",
    "digest",
    "recording",
)
# Spreadsheets run a cell that starts with one of these, so such a cell is escaped with an
# apostrophe. The apostrophe itself is in the list so that the escape can be undone.
_FORMULA_STARTS = tuple("=+-@\t\r\n'")


def episodes_csv(run: RunSummary) -> str:
    """Return the text of episodes.csv, in which the baseline's row follows the policy's."""
    checks: dict[str, str] = {}
    metrics: dict[str, str] = {}
    conditions: dict[str, str] = {}
    for evaluation in run.evaluations:
        for name in evaluation.plan.conditions:
            conditions[name] = f"condition:{name}"
        for name in evaluation.check_names:
            checks[name] = f"check:{name}"
        for name in evaluation.metric_names:
            if name not in ROW_METRICS:
                metrics[name] = f"metric:{name}"

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, *checks.values(), *metrics.values(), *conditions.values()])
    for evaluation in run.evaluations:
        rows_by_role = [result.rows for result in evaluation.results.values()]
        for same_episode in zip(*rows_by_role, strict=True):
            for role, row in zip(evaluation.results, same_episode, strict=True):
                values = episode_values(evaluation, role, row)
                recording = evaluation.recording(role, row.number)
                values.append(recording.files["mcap"] if recording else NOT_RECORDED)
                values.extend(map(row.checks.get, checks))
                values.extend(map(row.metrics.get, metrics))
                values.extend(map(row.conditions.get, conditions))
                writer.writerow(map(csv_cell, values))
    return text.getvalue()


def episode_values(evaluation: EvaluationSummary, role: str, row: EpisodeResult) -> list[object]:
    """Return the episode's value for each of `COLUMNS` but the recording."""
    return [
        evaluation.plan.name,
        role,
        evaluation.label(role),
        row.number,
        row.seed,
        row.success,
        row.ending,
        row.steps,
        row.duration,
        row.total_reward,
        row.problem,
        row.start,
        row.digest,
    ]


def csv_cell(value: object) -> object:
    """Return a value as it is written, so that no spreadsheet runs it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and _looks_like_a_formula(value):
        return "'" + value
    return value


def _looks_like_a_formula(text: str) -> bool:
    return text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS)
