"""This module reads a results folder's episodes, and checks episodes.csv against report.json."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import counted, episode_list
from pytest_policyeval.reports.write import EPISODES, REPORT
from pytest_policyeval.schema.batch import episode_seed
from pytest_policyeval.schema.plan import BASELINE, POLICY

from .read_csv import RESTORE, CsvRow, NameMatcher, Sheet
from .read_report import CheckpointId, Side, read_report

# These metrics have columns of their own, without the prefix "metric:".
_UNPREFIXED_METRICS = ("total_reward", "steps")
# This is relative to the values' mean size. A spreadsheet saves as few as six digits, and the
# table shows four.
_MEAN_TOLERANCE = 1e-5


class EpisodeId(NamedTuple):
    """An episode's id is equal for any two records of the same episode."""

    checkpoint: CheckpointId
    task: str
    split: str | None
    actions: str
    seed: int
    start: str


@dataclass(frozen=True, slots=True)
class SavedEpisode:
    """A saved episode is one row of an episodes.csv, with the side that ran it."""

    side: Side
    number: int
    seed: int
    success: bool | None
    problem: bool
    start: str
    digest: str
    # This holds only the metrics that apply to the episode.
    metrics: Mapping[str, float]

    @property
    def identity(self) -> EpisodeId:
        """Return what tells this episode from others, in any run."""
        side = self.side
        return EpisodeId(side.checkpoint, side.task, side.split, side.actions, self.seed, self.start)


def read_episodes(folder: Path) -> list[SavedEpisode]:
    """Return every episode of a results folder.

    Raises:
        PolicyEvalError: One of its files is damaged, or the two files disagree.
    """
    return checked_episodes(read_report(folder).sides, Sheet(folder / EPISODES))


def checked_episodes(sides: Sequence[Side], sheet: Sheet) -> list[SavedEpisode]:
    """Return the episodes of an episodes.csv. Raises if they disagree with what its report states."""
    metric_columns = columns_by_name(sheet, "metric:", [name for side in sides for name in side.metrics])
    check_columns = columns_by_name(sheet, "check:", [name for side in sides for name in side.checks])
    all_episodes = []
    for side, rows in rows_by_side(sheet, sides).items():
        episodes = [_episode(sheet, row, side, metric_columns) for row in rows]
        episodes.sort(key=lambda episode: episode.number)
        differences = chain(
            _verdict_differences(side, episodes),
            _check_differences(side, sheet, rows, check_columns),
            _metric_differences(side, episodes),
        )
        if difference := next(differences, None):
            raise PolicyEvalError(
                f"{sheet.path} does not agree with its {REPORT} on the {side.role} of "
                f"{side.evaluation!r}: {difference}. {RESTORE}"
            )
        all_episodes += episodes
    return all_episodes


def columns_by_name(sheet: Sheet, prefix: str, stated: Sequence[str]) -> dict[str, str]:
    """Return columns by the name that report.json has for them, without any that a user added."""
    matcher = NameMatcher(stated, escaped=False)
    columns = {}
    for cell, column in sheet.columns(prefix).items():
        name = matcher.find(cell)
        if name is not None:
            columns[name] = column
    return columns


def rows_by_side(sheet: Sheet, sides: Sequence[Side]) -> dict[Side, list[CsvRow]]:
    """Return each side's rows. Raises for a row that belongs to none."""
    by_name = {(side.evaluation, side.role): side for side in sides}
    evaluations = list(dict.fromkeys(side.evaluation for side in sides))
    matcher = NameMatcher(evaluations, escaped=True)
    rows: dict[Side, list[CsvRow]] = {side: [] for side in sides}
    for row in sheet.rows:
        cell = sheet.text(row, "evaluation")
        role = sheet.word(row, "role")
        name = matcher.find(cell)
        if name is None:
            if not cell.strip() or role not in (POLICY, BASELINE):
                raise sheet.error(row, "it lacks an evaluation or a role, as a row of totals or notes would")
            raise sheet.error(
                row,
                f"the evaluation {cell!r:.80} is not in {REPORT}, which has {choices(evaluations[:8])}. The row was "
                "added, or a spreadsheet changed the name: it took it for a number, a date or a formula, or did "
                "not save it as UTF-8",
            )
        if (name, role) not in by_name:
            raise sheet.error(row, f"{REPORT} has no role {role!r:.60} in {name!r}")
        rows[by_name[name, role]].append(row)
    return rows


def _episode(sheet: Sheet, row: CsvRow, side: Side, columns: Mapping[str, str]) -> SavedEpisode:
    number = sheet.integer(row, "episode")
    seed = sheet.integer(row, "seed")
    expected = episode_seed(side.seed, number, side.seed_offset)
    if seed != expected:
        raise sheet.error(
            row,
            f"episode {number} has the seed {sheet.text(row, 'seed')!r}, but by {REPORT} it had {expected}. "
            "It was edited or rounded, or the files are from different runs",
        )
    for column in ("start", "digest"):
        if not sheet.word(row, column):
            raise sheet.error(row, f"{column} is empty")
    problem = bool(sheet.word(row, "problem"))
    # The reward and length of an episode with a simulation problem say nothing about the policy.
    if not problem:
        columns = {**{name: name for name in _UNPREFIXED_METRICS}, **columns}
    values = {name: sheet.number(row, column) for name, column in columns.items()}
    return SavedEpisode(
        side=side,
        number=number,
        seed=seed,
        success=sheet.boolean(row, "success"),
        problem=problem,
        start=sheet.word(row, "start"),
        digest=sheet.word(row, "digest"),
        metrics={name: value for name, value in values.items() if value is not None},
    )


def _verdict_differences(side: Side, episodes: Sequence[SavedEpisode]) -> Iterator[str]:
    if len(episodes) != side.episodes:
        change = "lost" if len(episodes) < side.episodes else "added"
        found_rows = counted(len(episodes), "row")
        yield f"it has {found_rows} for {counted(side.episodes, 'episode')}, so rows were {change}"
    missing = set(range(side.episodes)) - {episode.number for episode in episodes}
    if missing:
        yield f"it has no row for {episode_list(sorted(missing))}"
    edited = [episode.number for episode in episodes if episode.success != side.verdict(episode.number)]
    if edited:
        yield f"success differs in {episode_list(edited)}"
    for name, found, stated in (
        ("successes", sum(bool(episode.success) for episode in episodes), side.succeeded or 0),
        ("simulation problems", sum(episode.problem for episode in episodes), side.problems),
        ("distinct digests", len({episode.digest for episode in episodes}), side.distinct_episodes),
    ):
        if found != stated:
            yield f"the number of {name} is {found:,}, not {stated:,}"


def _check_differences(side: Side, sheet: Sheet, rows: Sequence[CsvRow], columns: Mapping[str, str]) -> Iterator[str]:
    for name, stated in side.checks.items():
        if name not in columns:
            # The table does not use checks, so their columns may be deleted.
            continue
        values = [sheet.boolean(row, columns[name]) for row in rows]
        held = values.count(True)
        made = len(values) - values.count(None)
        if (held, made) != (stated.count, stated.n):
            yield f"the check {name!r} held in {held:,} of {made:,} episodes, not {stated.count:,} of {stated.n:,}"


def _metric_differences(side: Side, episodes: Sequence[SavedEpisode]) -> Iterator[str]:
    found_names = [name for episode in episodes for name in episode.metrics]
    for name in dict.fromkeys([*side.metrics, *found_names]):
        values = [episode.metrics[name] for episode in episodes if name in episode.metrics]
        stated = side.metrics.get(name)
        count = stated.n if stated else 0
        if len(values) != count:
            difference = f"it has {counted(len(values), 'value')} of {name!r}, not {count:,}"
            if not values:
                difference += ". Its column was emptied, deleted or renamed, or was not saved as UTF-8"
            yield difference
        elif stated and count:
            # Dividing first keeps the sums from overflowing.
            mean = math.fsum(value / count for value in values)
            mean_size = math.fsum(abs(value) / count for value in values)
            if abs(mean - stated.mean) > _MEAN_TOLERANCE * mean_size:
                yield (
                    f"the mean of {name!r} is {mean:.7g}, not {stated.mean:.7g}. Values were edited, "
                    "or a spreadsheet rounded them or misread their decimal mark"
                )
