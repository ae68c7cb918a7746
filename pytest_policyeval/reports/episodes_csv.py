"""episodes.csv. It holds no timings, so equal runs give equal bytes."""

import csv
import io

from pytest_policyeval.results.summary import RunSummary
from pytest_policyeval.schema.metric_kinds import ROW_METRICS

from .wording import NOT_RECORDED

COLUMNS = (
    *("evaluation", "role", "checkpoint", "episode", "seed", "success", "ended_by", "steps", "duration_s"),
    *("total_reward", "problem", "start", "digest", "recording"),
)
# Spreadsheets run a cell that starts with one of these. The apostrophe is here so that the escape can be undone.
_FORMULA_STARTS = tuple("=+-@\t\r\n'")


def episodes_csv(run: RunSummary) -> str:
    checks = list({name: None for evaluation in run.evaluations for name in evaluation.check_names})
    metrics = list({name: None for each in run.evaluations for name in each.metric_names if name not in ROW_METRICS})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, *(f"check:{name}" for name in checks), *(f"metric:{name}" for name in metrics)])
    for evaluation in run.evaluations:
        for rows in zip(*(result.rows for result in evaluation.results.values()), strict=True):
            for role, row in zip(evaluation.results, rows, strict=True):
                values = (
                    *(evaluation.plan.name, role, evaluation.label(role), row.number, row.seed, row.success),
                    *(row.ending, row.steps, row.duration, row.total_reward, row.problem, row.start, row.digest),
                    recording.files["mcap"] if (recording := evaluation.recording(role, row.number)) else NOT_RECORDED,
                    *map(row.checks.get, checks),
                    *map(row.metrics.get, metrics),
                )
                writer.writerow(map(_cell, values))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)):
        return "'" + value
    return value
