"""This module puts the policy's result in each run into order, as one series for each evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_policyeval.history.read_episodes import SavedEpisode
from pytest_policyeval.history.read_report import Side
from pytest_policyeval.history.stored.differences import Differences
from pytest_policyeval.history.table.grouping import group_episodes, key_text, sides_of
from pytest_policyeval.history.table.ordering import natural_order, tag_order, time_order
from pytest_policyeval.history.table.run_keys import COMMIT, TAG
from pytest_policyeval.history.table.table import Table, TableRow, table_row
from pytest_policyeval.schema.plan import POLICY

from .changes import changes_between
from .originals import original_runs

_REWARD = "total_reward"


@dataclass(frozen=True)
class Point:
    """A point is the policy's result in one evaluation of one run.

    Attributes:
        row: Its numbers. Its key has the run's checkpoint and commit, and the tags in `--by`.
        label: What the chart's axis calls it.
        is_placed: Whether the run has the time or the tag that orders the points.
        changes: How its evaluation differs from that of the point before it.
    """

    row: TableRow
    label: str
    is_placed: bool
    changes: Differences

    @property
    def side(self) -> Side:
        """Return what the run's report states. Any other side of the row is a copy."""
        return self.row.sides[0]


@dataclass(frozen=True)
class Series:
    """A series holds the points of one evaluation in order, and names the metrics to draw for it."""

    title: str
    points: Sequence[Point]
    metrics: Sequence[str]

    @property
    def has_success(self) -> bool:
        """Return whether any of its runs had a success rule."""
        return any(point.row.success for point in self.points)


@dataclass(frozen=True)
class Trend:
    """A trend follows every evaluation through the runs.

    Attributes:
        tags: The `tag:KEY` names in `--by`. The first orders the runs, and time does if there is none.
        label_key: The key whose values label the points.
        run_numbers: Each run's place in that order, from 1, by its id.
        originals: For each run's id, that of the run which stands for it.
        series: One for each evaluation, and for each value of the tags after the first.
    """

    tags: Sequence[str]
    label_key: str
    run_numbers: Mapping[str, int]
    originals: Mapping[str, str]
    series: Sequence[Series]


def make_trend(episodes: Sequence[SavedEpisode], table: Table) -> Trend:
    """Return the trend of the policies' episodes, with the table's keys and metrics. No runs are pooled."""
    episodes = [episode for episode in episodes if episode.side.role == POLICY]
    originals = original_runs(episodes)
    episodes = [episode for episode in episodes if originals[episode.side.run_id] == episode.side.run_id]
    tags = [name for name in table.by if name.startswith(TAG)]
    metrics = list(table.metrics)
    if any(side.succeeded is None for side in sides_of(episodes)):
        metrics = list(dict.fromkeys([_REWARD, *metrics]))
    groups = group_episodes(episodes, ["run", "task", "split", "checkpoint", COMMIT, *tags])
    rows = sorted((table_row(group, metrics, ks=[]) for group in groups), key=lambda row: time_order(row.sides[0]))
    if tags:
        rows.sort(key=lambda row: tag_order(row.key[tags[0]]))

    rows_by_series: dict[tuple[object, ...], list[TableRow]] = {}
    for row in rows:
        key = tuple(row.key[name] for name in ("task", "split", *tags[1:]))
        rows_by_series.setdefault(key, []).append(row)
    keys = sorted(rows_by_series, key=lambda key: [natural_order(value) for value in key])
    run_ids = dict.fromkeys(row.sides[0].run_id for row in rows)
    return Trend(
        tags=tags,
        label_key=_label_key(table, tags),
        run_numbers={run_id: number for number, run_id in enumerate(run_ids, 1)},
        originals=originals,
        series=[_series(rows_by_series[key], table, tags) for key in keys],
    )


def _label_key(table: Table, tags: Sequence[str]) -> str:
    if tags:
        return tags[0]
    if COMMIT in table.by:
        return COMMIT
    return "checkpoint"


def _series(rows: Sequence[TableRow], table: Table, tags: Sequence[str]) -> Series:
    points: list[Point] = []
    for row in rows:
        side = row.sides[0]
        changes = Differences([], [])
        if points:
            changes = changes_between(points[-1].side, side)
        is_placed = side.run.time is not None
        if tags:
            is_placed = row.key[tags[0]] is not None
        points.append(Point(row, key_text(row.key[_label_key(table, tags)]), is_placed, changes))

    wanted = list(table.metrics)
    if any(row.success is None for row in rows):
        wanted.insert(0, _REWARD)
    metrics = [name for name in dict.fromkeys(wanted) if any(name in row.metrics for row in rows)]
    return Series(_title(rows[0], tags[1:]), points, metrics)


def _title(row: TableRow, tags: Sequence[str]) -> str:
    parts = [str(row.key[name]) for name in ("task", "split") if row.key[name] is not None]
    parts += [f"{name.removeprefix(TAG)}={key_text(row.key[name])}" for name in tags]
    return " · ".join(parts)
