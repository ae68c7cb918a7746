"""The numbers of a table over many folders. Its text, JSON and chart are views of them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.history.read_episodes import SavedEpisode
from pytest_policyeval.history.read_report import Side
from pytest_policyeval.results.result import Rate, sample_rate
from pytest_policyeval.schema.metric_kinds import BUILT_IN_METRICS
from pytest_policyeval.schema.setup import Notice
from pytest_policyeval.stats.bootstrap import mean_interval
from pytest_policyeval.stats.pass_at_k import mean_pass_at_k
from pytest_policyeval.stats.samples import Sample

from .grouping import Group, Shown, group_episodes
from .notices import row_name, some, table_notices

ALL_METRICS = "all"


@dataclass(frozen=True)
class PooledMean:
    mean: float
    # None after an early stop, and where a bootstrap's values are all alike: it then says nothing of their spread.
    low: float | None
    high: float | None
    n: int


@dataclass(frozen=True)
class TableRow:
    key: Mapping[str, Shown]
    name: str
    sides: Sequence[Side]
    episodes: int
    tasks: int
    # Of the episodes that have a verdict; None if none has.
    success: Rate | None
    # Without each k that some task has too few episodes for.
    pass_at: Mapping[int, float]
    # Without the metrics that no episode has.
    metrics: Mapping[str, PooledMean]
    # For each episode; None unless it is known for all of them.
    dollars: float | None
    wall_s: float | None


@dataclass(frozen=True)
class Table:
    by: Sequence[str]
    ks: Sequence[int]
    # Name -> which way is better, where that is known.
    metrics: Mapping[str, str | None]
    rows: Sequence[TableRow]
    notices: Sequence[Notice]


def make_table(episodes: Sequence[SavedEpisode], by: Sequence[str], metrics: Sequence[str], ks: Sequence[int]) -> Table:
    if not episodes:
        raise PolicyEvalError("these results hold no episodes. Name the folder of a run that evaluated a policy.")
    directions = _directions(episodes, metrics)
    groups = group_episodes(episodes, by)
    rows = [_row(group, list(directions), ks) for group in groups]
    notices = table_notices(groups)
    for k in ks:
        if short := [row.name for row in rows if row.success and k not in row.pass_at]:
            text = f"pass@{k} needs {k} episodes of every task, and these rows have fewer: {some(short)}."
            notices.append(Notice("too few episodes", text))
    return Table(by, ks, directions, rows, notices)


def _directions(episodes: Sequence[SavedEpisode], wanted: Sequence[str]) -> dict[str, str | None]:
    known: dict[str, set[str | None]] = {}
    for side in dict.fromkeys(each.side for each in episodes):
        for name, stated in side.metrics.items():
            known.setdefault(name, set()).update([stated.better] if stated.better else [])
    names = [each for name in wanted for each in (known if name == ALL_METRICS else [name])]
    if unknown := [name for name in names if name not in known]:
        raise PolicyEvalError(f"no episode has the metric {unknown[0]!r}. The metrics are {choices(known)}.")
    if disputed := [name for name in names if len(known[name]) > 1]:
        raise PolicyEvalError(
            f"more {disputed[0]!r} is better in some evaluations and worse in others, so it is not one metric. "
            "Leave it out of --metrics, or rename one."
        )
    return {name: next(iter(known[name]), None) for name in names}


def _row(group: Group, metrics: Sequence[str], ks: Sequence[int]) -> TableRow:
    judged = Counter(each.side.task for each in group.episodes if each.success is not None)
    solved = Counter(each.side.task for each in group.episodes if each.success)
    tasks = [(solved[task], n) for task, n in judged.items()]
    verdicts = Sample.by_seed((each.seed, each.success) for each in group.episodes if each.success is not None)
    samples = {
        name: Sample.by_seed((each.seed, each.metrics[name]) for each in group.episodes if name in each.metrics)
        for name in metrics
    }
    stopped = any(each.side.stopped_early for each in group.episodes)
    return TableRow(
        key=group.key,
        name=row_name(group),
        sides=list(dict.fromkeys(each.side for records in group.records for each in records)),
        episodes=len(group.episodes),
        tasks=len({each.side.task for each in group.episodes}),
        success=sample_rate(verdicts, stopped) if judged else None,
        pass_at={k: mean_pass_at_k(tasks, k) for k in ks if judged and k <= min(judged.values())},
        metrics={name: _mean(name, sample, stopped) for name, sample in samples.items() if sample.values.size},
        dollars=_cost(group, lambda side: side.dollars),
        wall_s=_cost(group, lambda side: side.wall_s),
    )


def _mean(name: str, sample: Sample, stopped: bool) -> PooledMean:
    if name in BUILT_IN_METRICS and BUILT_IN_METRICS[name].yes_or_no and not stopped:
        rate = sample_rate(sample)
        return PooledMean(rate.rate, rate.low, rate.high, rate.n)
    values = sample.present
    if stopped or values.min() == values.max():
        return PooledMean(fmean(values), None, None, len(values))
    return PooledMean(fmean(values), *mean_interval(sample), len(values))


def _cost(group: Group, total: Callable[[Side], float | None]) -> float | None:
    """An episode costs an even share of its side's total. One that several runs hold costs the mean of those."""
    shares = [
        {each.side: amount / each.side.episodes for each in records if (amount := total(each.side)) is not None}
        for records in group.records
    ]
    # A copy of a folder is not another measurement.
    once = [{(side.run_id, side.role): share for side, share in each.items()} for each in shares]
    return fmean(fmean(each.values()) for each in once) if all(once) else None
