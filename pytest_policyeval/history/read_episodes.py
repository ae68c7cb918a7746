"""The episodes of one results folder, once episodes.csv is shown to agree with report.json."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import counted, episode_list
from pytest_policyeval.reports.folder import EPISODES, REPORT
from pytest_policyeval.schema.batch import episode_seed
from pytest_policyeval.schema.plan import BASELINE, POLICY

from .read_csv import RESTORE, Line, Names, Sheet
from .read_report import Side, read_sides

_OWN_COLUMNS = ("total_reward", "steps")
# Of the values' mean size. A spreadsheet saves as few as six digits, and the table shows four.
_ROUNDING = 1e-5


@dataclass(frozen=True, slots=True)
class SavedEpisode:
    side: Side
    number: int
    seed: int
    success: bool | None
    problem: bool
    start: str
    digest: str
    # Only those that apply.
    metrics: Mapping[str, float]

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two records of the same episode."""
        side = self.side
        return side.checkpoint, side.task, side.split, side.actions, self.seed, self.start


def read_episodes(folder: Path) -> list[SavedEpisode]:
    sides, sheet = read_sides(folder), Sheet(folder / EPISODES)
    metrics = _columns(sheet, "metric:", [name for side in sides for name in side.metrics])
    checks = _columns(sheet, "check:", [name for side in sides for name in side.checks])
    episodes = []
    for side, lines in _lines_by_side(sheet, sides).items():
        own = sorted((_episode(sheet, line, side, metrics) for line in lines), key=lambda each: each.number)
        for differences in (_in_verdicts(side, own), _in_checks(side, sheet, lines, checks), _in_metrics(side, own)):
            if difference := next(differences, None):
                raise PolicyEvalError(
                    f"{sheet.path} does not agree with its {REPORT} on the {side.role} of {side.evaluation!r}: "
                    f"{difference}. {RESTORE}"
                )
        episodes += own
    return episodes


def _columns(sheet: Sheet, prefix: str, stated: Sequence[str]) -> dict[str, str]:
    """Columns by the name that report.json has for them. A user may have added others."""
    names = Names(stated, escaped=False)
    return {name: column for cell, column in sheet.columns(prefix).items() if (name := names.find(cell)) is not None}


def _lines_by_side(sheet: Sheet, sides: Sequence[Side]) -> dict[Side, list[Line]]:
    by_name = {(side.evaluation, side.role): side for side in sides}
    evaluations = list(dict.fromkeys(side.evaluation for side in sides))
    names = Names(evaluations, escaped=True)
    lines: dict[Side, list[Line]] = {side: [] for side in sides}
    for line in sheet.lines:
        cell, role = sheet.text(line, "evaluation"), sheet.word(line, "role")
        if (name := names.find(cell)) is None:
            if not cell.strip() or role not in (POLICY, BASELINE):
                raise sheet.error(line, "it lacks an evaluation or a role, as a row of totals or notes would")
            raise sheet.error(
                line,
                f"the evaluation {cell!r:.80} is not in {REPORT}, which has {choices(evaluations[:8])}. The row was "
                "added, or a spreadsheet changed the name: it took it for a number, a date or a formula, or did "
                "not save it as UTF-8",
            )
        if (name, role) not in by_name:
            raise sheet.error(line, f"{REPORT} has no role {role!r:.60} in {name!r}")
        lines[by_name[name, role]].append(line)
    return lines


def _episode(sheet: Sheet, line: Line, side: Side, columns: Mapping[str, str]) -> SavedEpisode:
    number, seed = sheet.whole(line, "episode"), sheet.whole(line, "seed")
    if seed != (expected := episode_seed(side.seed, number, side.seed_offset)):
        raise sheet.error(
            line,
            f"episode {number} has the seed {sheet.text(line, 'seed')!r}, but by {REPORT} it had {expected}. "
            "It was edited or rounded, or the files are from different runs",
        )
    for column in ("start", "digest"):
        if not sheet.word(line, column):
            raise sheet.error(line, f"{column} is empty")
    problem = bool(sheet.word(line, "problem"))
    # The reward and length of an episode that blew up say nothing about the policy.
    own = {} if problem else {name: name for name in _OWN_COLUMNS}
    values = {name: sheet.number(line, column) for name, column in {**own, **columns}.items()}
    return SavedEpisode(
        side=side,
        number=number,
        seed=seed,
        success=sheet.boolean(line, "success"),
        problem=problem,
        start=sheet.word(line, "start"),
        digest=sheet.word(line, "digest"),
        metrics={name: value for name, value in values.items() if value is not None},
    )


def _in_verdicts(side: Side, episodes: Sequence[SavedEpisode]) -> Iterator[str]:
    numbers = [each.number for each in episodes]
    if len(numbers) != side.episodes:
        how = "lost" if len(numbers) < side.episodes else "added"
        yield f"it has {counted(len(numbers), 'row')} for {counted(side.episodes, 'episode')}, so rows were {how}"
    if missing := sorted(set(range(side.episodes)) - set(numbers)):
        yield f"it has no row for {episode_list(missing)}"
    judged = side.succeeded is not None
    if edited := [
        each.number for each in episodes if each.success != (each.number not in side.failed if judged else None)
    ]:
        yield f"success differs in {episode_list(edited)}"
    for what, found, stated in (
        ("successes", sum(bool(each.success) for each in episodes), side.succeeded or 0),
        ("simulation problems", sum(each.problem for each in episodes), side.problems),
        ("distinct digests", len({each.digest for each in episodes}), side.distinct_episodes),
    ):
        if found != stated:
            yield f"the number of {what} is {found:,}, not {stated:,}"


def _in_checks(side: Side, sheet: Sheet, lines: Sequence[Line], columns: Mapping[str, str]) -> Iterator[str]:
    """The table does not use checks, so their columns may be deleted."""
    for name, (held, made) in side.checks.items():
        if name in columns:
            values = [sheet.boolean(line, columns[name]) for line in lines]
            found = values.count(True), len(values) - values.count(None)
            if found != (held, made):
                yield f"the check {name!r} held in {found[0]:,} of {found[1]:,} episodes, not {held:,} of {made:,}"


def _in_metrics(side: Side, episodes: Sequence[SavedEpisode]) -> Iterator[str]:
    for name in dict.fromkeys([*side.metrics, *(name for each in episodes for name in each.metrics)]):
        values = [each.metrics[name] for each in episodes if name in each.metrics]
        stated = side.metrics.get(name)
        if len(values) != (n := stated.n if stated else 0):
            cause = "" if values else ". Its column was emptied, deleted or renamed, or was not saved as UTF-8"
            yield f"it has {counted(len(values), 'value')} of {name!r}, not {n:,}{cause}"
        elif stated and n:
            mean = math.fsum(value / n for value in values)
            if abs(mean - stated.mean) > _ROUNDING * math.fsum(abs(value) / n for value in values):
                yield (
                    f"the mean of {name!r} is {mean:.7g}, not {stated.mean:.7g}. Values were edited, or a "
                    "spreadsheet rounded them or misread their decimal mark"
                )
