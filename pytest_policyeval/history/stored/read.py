"""Reads the policy's episodes of a results folder back as they were judged."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.history.read_csv import RESTORE, CsvRow, Sheet
from pytest_policyeval.history.read_episodes import checked_episodes, columns_by_name, rows_by_side
from pytest_policyeval.history.read_report import Side, read_report
from pytest_policyeval.reports.folder import STALE
from pytest_policyeval.reports.write import EPISODES, EXPLORED, REPORT
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.conditions.base import Value
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS, ROW_METRICS
from pytest_policyeval.schema.plan import POLICY

from .format import StoredRecord, StoredReport

# Stands for the hash of an episode's model, which the first release did not store.
UNKNOWN_MODEL = "unknown"
# A stored mean is the same as its episodes' to about the last digit, unless their values were rounded.
_SAME_MEAN = 1e-12

_Cell = TypeVar("_Cell")


@dataclass(frozen=True)
class StoredEvaluation:
    """One evaluation of a stored run, with its policy's episodes."""

    record: StoredRecord
    rows: Sequence[EpisodeResult]
    # For each of its sweeps, the episodes of one value after another.
    swept: Sequence[Sequence[EpisodeResult]]


@dataclass(frozen=True)
class StoredRun:
    """A results folder that has been read and checked."""

    path: Path
    report: StoredReport
    evaluations: Sequence[StoredEvaluation]


def read_run(folder: Path) -> StoredRun:
    """Read a results folder. Raises if its files are damaged or disagree."""
    path = folder / REPORT
    if not path.exists():
        cure = "Name the report of a run that has finished."
        if (folder / f"{REPORT}{STALE}").exists():
            cure = "A later run in that folder has not finished, or had no valid result."
        raise PolicyEvalError(f"there is no stored run at {path}. {cure}")
    try:
        return _read_run(folder)
    except OSError as error:
        raise PolicyEvalError(
            f"{error.filename} cannot be read: {error.strerror}. A stored run needs its CSV files beside {REPORT}."
        ) from None


def _read_run(folder: Path) -> StoredRun:
    path = folder / REPORT
    content, sides = read_report(folder)
    sheet = Sheet(folder / EPISODES)
    # This checks the two files against each other.
    checked_episodes(sides, sheet)
    try:
        report = msgspec.convert(content, StoredReport)
    except msgspec.ValidationError as error:
        raise PolicyEvalError(f"{path} is damaged: {error}. Restore it, or run the evaluation again.") from None
    own = _Table(sheet, sides)
    explored = None
    if any(record.sweeps for record in report.evaluations):
        explored = _Table(Sheet(folder / EXPLORED), sides)
    evaluations = []
    for record in report.evaluations:
        side = next(each for each in sides if (each.evaluation, each.role) == (record.name, POLICY))
        swept = []
        if explored is not None:
            swept = _swept(explored, side, record)
        evaluations.append(StoredEvaluation(record, _own_rows(own, side, record), swept))
    return StoredRun(path, report, evaluations)


class _Table:
    """A table turns the lines of an episodes.csv or an explored.csv back into episodes."""

    def __init__(self, sheet: Sheet, sides: Sequence[Side]) -> None:
        self.sheet = sheet
        self.lines = rows_by_side(sheet, sides)
        sheet.require_columns("ended_by", "duration_s")

    def episodes(self, lines: Sequence[CsvRow], side: Side, record: StoredRecord) -> list[EpisodeResult]:
        sheet = self.sheet
        checks = _all_columns(sheet, "check:", list(side.checks))
        metrics = _all_columns(sheet, "metric:", list(side.metrics))
        conditions = columns_by_name(sheet, "condition:", list(record.conditions))
        if missing := [name for name in record.conditions if name not in conditions]:
            raise PolicyEvalError(f"{sheet.path} has no column condition:{missing[0]}. {RESTORE}")
        directions = tuple((name, mean.better) for name, mean in side.metrics.items() if name not in BUILT_IN_METRICS)
        rows = []
        for line in lines:
            held = {name: sheet.boolean(line, column) for name, column in checks.items()}
            values = {name: sheet.number(line, column) for name, column in metrics.items()}
            drawn = {name: self._value(line, conditions[name], each) for name, each in record.conditions.items()}
            row = replace(
                self._bare_row(line),
                checks=_without_empty(held),
                metrics=_without_empty(values),
                conditions=drawn,
                value=values.get("start_value"),
                directions=directions,
            )
            rows.append(_with_extras(row, record))
        return rows

    def _bare_row(self, line: CsvRow) -> EpisodeResult:
        sheet = self.sheet
        steps = sheet.integer(line, "steps")
        total_reward = sheet.number(line, "total_reward") or 0.0
        return EpisodeResult(
            number=sheet.integer(line, "episode"),
            seed=sheet.integer(line, "seed"),
            success=sheet.boolean(line, "success"),
            ending=self._text(line, "ended_by"),
            steps=steps,
            duration=sheet.number(line, "duration_s"),
            total_reward=total_reward,
            problem=self._text(line, "problem") or None,
            start=sheet.word(line, "start"),
            digest=sheet.word(line, "digest"),
            checks={},
            missed=(),
            missed_rules=(),
            notes=(),
            clipped_steps=0,
            # The hashes of its end are not stored. These show about as well whether a swept value changed it.
            end=f"{steps} {total_reward!r}",
            last_seen=f"{steps} {total_reward!r}",
        )

    def _text(self, line: CsvRow, column: str) -> str:
        return self.sheet.text(line, column).strip().removeprefix("'")

    def _value(self, line: CsvRow, column: str, described: Mapping[str, object]) -> Value:
        nominal = described.get("nominal")
        if isinstance(nominal, str):
            return self.sheet.text(line, column).removeprefix("'")
        if isinstance(nominal, int):
            return self.sheet.integer(line, column)
        return self.sheet.number(line, column) or 0.0


def _without_empty(cells: Mapping[str, _Cell | None]) -> dict[str, _Cell]:
    return {name: value for name, value in cells.items() if value is not None}


def _with_extras(row: EpisodeResult, record: StoredRecord) -> EpisodeResult:
    """Add what the CSV files have no column for."""
    missed: tuple[str, ...] = ()
    if row.success is False:
        missed = tuple(name for name, held in row.checks.items() if not held)
    extras = record.as_baseline
    if extras is None:
        return replace(row, missed=missed, model=UNKNOWN_MODEL)
    return replace(
        row,
        missed=missed,
        model=extras.other_models.get(row.digest, extras.usual_model),
        repeatable=extras.repeatable,
        bounds=tuple((name, *bounds) for name, bounds in extras.bounds.items() if name in row.metrics),
    )


def _own_rows(table: _Table, side: Side, record: StoredRecord) -> list[EpisodeResult]:
    rows = sorted(table.episodes(table.lines[side], side, record), key=lambda row: row.number)
    missed = {number: tuple(group.missed) for group in record.result.failure_groups for number in group.episodes}
    # The first release stored only the share of all steps.
    clipped = [round(record.result.clipped * row.steps) for row in rows]
    if record.as_baseline is not None and len(record.as_baseline.clipped_steps) == len(rows):
        clipped = record.as_baseline.clipped_steps
    for index, row in enumerate(rows):
        rows[index] = replace(row, missed=() if row.problem else missed.get(index, ()), clipped_steps=clipped[index])
    _refuse_lost_detail(table.sheet, side, Result(rows, ()))
    return rows


def _all_columns(sheet: Sheet, prefix: str, stated: Sequence[str]) -> dict[str, str]:
    """Return every column with a prefix, by report.json's name for it or else by its own.

    A swept episode may have a check or a metric that none of the evaluation's own has.
    """
    known = columns_by_name(sheet, prefix, stated)
    others = {name: column for name, column in sheet.columns(prefix).items() if column not in known.values()}
    return known | others


def _refuse_lost_detail(sheet: Sheet, side: Side, result: Result) -> None:
    """Refuse a deleted check and rounded values. `policyeval report` allows them, but they spoil a comparison."""
    for name in side.checks:
        if name not in result.checks:
            raise PolicyEvalError(f"{sheet.path} has no column check:{name}. {RESTORE}")
    for name, stated in side.metrics.items():
        found = result.metrics[name]
        sizes = [abs(value) for value in found.values.tolist() if not math.isnan(value)]
        if abs(found.mean - stated.mean) > _SAME_MEAN * max(sizes, default=0):
            column = name if name in ROW_METRICS else f"metric:{name}"
            raise PolicyEvalError(
                f"the values of {column} in {sheet.path} were rounded, as a spreadsheet does, so they would differ "
                f"from an unchanged policy's. {RESTORE}"
            )


def _swept(table: _Table, side: Side, record: StoredRecord) -> list[list[EpisodeResult]]:
    sheet = table.sheet
    sheet.require_columns("source", "exploration")
    lines = [line for line in table.lines[side] if sheet.word(line, "source").startswith("sweep:")]
    sweeps = []
    for index, sweep in enumerate(record.sweeps):
        rows = table.episodes([line for line in lines if sheet.integer(line, "exploration") == index], side, record)
        places = {(row.conditions.get(sweep.name), row.number): row for row in rows}
        wanted = [(value, number) for value in sweep.values for number in range(sweep.episodes)]
        successes = Counter(row.conditions.get(sweep.name) for row in rows if row.success)
        stated = [point.success.count if point.success else 0 for point in sweep.result.points]
        is_whole = len(rows) == len(wanted) and places.keys() == set(wanted)
        if not is_whole or [successes[value] for value in sweep.values] != stated:
            raise PolicyEvalError(
                f"{sheet.path} does not agree with its {REPORT} on the sweep of {sweep.name} in {record.name}. "
                f"{RESTORE}"
            )
        sweeps.append([places[place] for place in wanted])
    return sweeps
