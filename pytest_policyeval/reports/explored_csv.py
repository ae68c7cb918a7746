"""This module writes explored.csv, the episodes that are no part of an evaluation's own sample.

The file holds no timings, so equal runs give equal bytes.
"""

import csv
import io
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from pytest_policyeval.results.summary import EvaluationSummary, RunSummary
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.metric_kinds import ROW_METRICS

from .episodes_csv import COLUMNS, csv_cell, episode_values

# `exploration` is the index in the evaluation's `sweeps`, `searches` or `cases` in report.json.
_ORIGIN_COLUMNS = ("source", "exploration")


class _Explored(NamedTuple):
    evaluation: EvaluationSummary
    source: str
    exploration: int
    role: str
    row: EpisodeResult


def explored_csv(run: RunSummary) -> str:
    """Return the text of explored.csv, or nothing if the run explored no episode."""
    episodes: list[_Explored] = []
    for evaluation in run.evaluations:
        episodes += [*_swept(evaluation), *_searched(evaluation), *_pinned(evaluation)]
    if not episodes:
        return ""
    checks = {name: f"check:{name}" for each in episodes for name in each.row.checks}
    metrics = {name: f"metric:{name}" for each in episodes for name in each.row.metrics if name not in ROW_METRICS}
    conditions = {name: f"condition:{name}" for each in episodes for name in each.row.conditions}

    text = io.StringIO()
    writer = csv.writer(text)
    episode_columns = [name for name in COLUMNS if name != "recording"]
    writer.writerow([*_ORIGIN_COLUMNS, *episode_columns, *checks.values(), *metrics.values(), *conditions.values()])
    for evaluation, source, exploration, role, row in episodes:
        values = [source, exploration, *episode_values(evaluation, role, row)]
        values.extend(map(row.checks.get, checks))
        values.extend(map(row.metrics.get, metrics))
        values.extend(map(row.conditions.get, conditions))
        writer.writerow(map(csv_cell, values))
    return text.getvalue()


def _swept(evaluation: EvaluationSummary) -> Iterator[_Explored]:
    """Yield the episodes of each sweep, value by value. The baseline's follows the policy's."""
    for index, sweep in enumerate(evaluation.sweeps):
        for value, number in product(sweep.plan.values, range(sweep.plan.episodes)):
            for role, curve in sweep.curves.items():
                yield _Explored(evaluation, f"sweep:{sweep.plan.name}", index, role, curve.results[value].rows[number])


def _searched(evaluation: EvaluationSummary) -> Iterator[_Explored]:
    """Yield the episodes of each search, in the order in which it ran them."""
    for index, search in enumerate(evaluation.searches):
        for (source, batch), rows in zip(search.result.batches, search.rows, strict=True):
            for row in rows:
                yield _Explored(evaluation, source, index, batch.role, row)


def _pinned(evaluation: EvaluationSummary) -> Iterator[_Explored]:
    for index, result in enumerate(evaluation.cases):
        for batch, row, _ in result.episodes:
            yield _Explored(evaluation, f"case:{result.case.name}", index, batch.role, row)
