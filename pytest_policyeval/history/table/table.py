"""This module computes the numbers of a table over many folders.

The table's text, JSON and chart are views of these numbers.
"""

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

from .grouping import EpisodeGroup, KeyValue, group_episodes, sides_of
from .notices import short_list, table_notices
from .run_keys import BASELINES_LEFT_OUT, episodes_for

ALL_METRICS = "all"


@dataclass(frozen=True)
class PooledMean:
    """A pooled mean is a metric's mean over `n` episodes, with its 95% confidence interval.

    The interval's ends are None after an early stop. They are also None where the values are all
    equal, because a bootstrap then says nothing of their spread.
    """

    mean: float
    low: float | None
    high: float | None
    n: int


@dataclass(frozen=True)
class TableRow:
    """A table row holds the numbers of one group of episodes.

    Attributes:
        key: What its key columns show, by their names.
        name: What messages call it.
        sides: The sides that its episodes come from.
        episodes: The number of distinct episodes.
        tasks: The number of distinct tasks.
        success: The rate among the episodes that have a verdict, or None if none has.
        pass_at: pass@k by k, without each k that some task has too few episodes for.
        metrics: The means, without the metrics that no episode has.
        dollars: The cost of an episode, or None unless it is known for all of them.
        wall_s: The wall time of an episode in seconds, or None unless it is known for all of them.
    """

    key: Mapping[str, KeyValue]
    name: str
    sides: Sequence[Side]
    episodes: int
    tasks: int
    success: Rate | None
    pass_at: Mapping[int, float]
    metrics: Mapping[str, PooledMean]
    dollars: float | None
    wall_s: float | None


@dataclass(frozen=True)
class Table:
    """A table compares the episodes of many results folders.

    Attributes:
        by: The keys and labels that make a row.
        ks: The values of k for pass@k.
        metrics: The metrics shown, each with the direction that is better where that is known.
        rows: The rows, in order.
        notices: What a reader must know before believing the rows.
    """

    by: Sequence[str]
    ks: Sequence[int]
    metrics: Mapping[str, str | None]
    rows: Sequence[TableRow]
    notices: Sequence[Notice]


def make_table(episodes: Sequence[SavedEpisode], by: Sequence[str], metrics: Sequence[str], ks: Sequence[int]) -> Table:
    """Pool episodes into a table.

    Args:
        episodes: The episodes of every results folder.
        by: The keys and labels that make a row.
        metrics: The names of the metrics to show. `ALL_METRICS` stands for all of them.
        ks: The values of k for pass@k.
    """
    if not episodes:
        raise PolicyEvalError("these results hold no episodes. Name the folder of a run that evaluated a policy.")
    kept = episodes_for(by, episodes)
    directions = _directions(kept, metrics)
    groups = group_episodes(kept, by)
    rows = [table_row(group, list(directions), ks) for group in groups]
    notices = table_notices(groups)
    if len(kept) < len(episodes):
        notices.insert(0, BASELINES_LEFT_OUT)
    for k in ks:
        too_small = [row.name for row in rows if row.success and k not in row.pass_at]
        if too_small:
            text = f"pass@{k} needs {k} episodes of every task, and these rows have fewer: {short_list(too_small)}."
            notices.append(Notice("too few episodes", text))
    return Table(by, ks, directions, rows, notices)


def _directions(episodes: Sequence[SavedEpisode], wanted: Sequence[str]) -> dict[str, str | None]:
    """Return the wanted metrics, each with the direction that is better where that is known."""
    known: dict[str, set[str]] = {}
    for side in sides_of(episodes):
        for name, stated in side.metrics.items():
            known.setdefault(name, set())
            if stated.better:
                known[name].add(stated.better)

    names: list[str] = []
    for name in wanted:
        if name == ALL_METRICS:
            names.extend(known)
        elif name in known:
            names.append(name)
        else:
            raise PolicyEvalError(f"no episode has the metric {name!r}. The metrics are {choices(known)}.")
    for name in names:
        if len(known[name]) > 1:
            raise PolicyEvalError(
                f"more {name!r} is better in some evaluations and worse in others, so it is not one "
                "metric. Leave it out of --metrics, or rename one."
            )
    return {name: next(iter(known[name]), None) for name in names}


def table_row(group: EpisodeGroup, metrics: Sequence[str], ks: Sequence[int]) -> TableRow:
    """Return the numbers of one group of episodes."""
    episodes = group.episodes
    stopped = any(episode.side.stopped_early for episode in episodes)
    verdicts = [(episode.seed, episode.success) for episode in episodes if episode.success is not None]
    success = None
    if verdicts:
        success = sample_rate(Sample.by_seed(verdicts), stopped)
    means = {}
    for name in metrics:
        values = [(episode.seed, episode.metrics[name]) for episode in episodes if name in episode.metrics]
        if values:
            means[name] = _mean(name, Sample.by_seed(values), stopped)
    return TableRow(
        key=group.key,
        name=group.name,
        sides=sides_of(record for records in group.records for record in records),
        episodes=len(episodes),
        tasks=len({episode.side.task for episode in episodes}),
        success=success,
        pass_at=_pass_at(episodes, ks),
        metrics=means,
        dollars=_cost_per_episode(group, lambda side: side.dollars),
        wall_s=_cost_per_episode(group, lambda side: side.wall_s),
    )


def _pass_at(episodes: Sequence[SavedEpisode], ks: Sequence[int]) -> dict[int, float]:
    """Return pass@k averaged over tasks, for each k that every task has enough episodes for."""
    judged = Counter(episode.side.task for episode in episodes if episode.success is not None)
    if not judged:
        return {}
    solved = Counter(episode.side.task for episode in episodes if episode.success)
    counts = [(solved[task], total) for task, total in judged.items()]
    return {k: mean_pass_at_k(counts, k) for k in ks if k <= min(judged.values())}


def _mean(name: str, sample: Sample, stopped: bool) -> PooledMean:
    if name in BUILT_IN_METRICS and BUILT_IN_METRICS[name].yes_or_no and not stopped:
        rate = sample_rate(sample)
        return PooledMean(rate.rate, rate.low, rate.high, rate.n)
    values = sample.present
    if stopped or values.min() == values.max():
        return PooledMean(fmean(values), None, None, len(values))
    return PooledMean(fmean(values), *mean_interval(sample), len(values))


def _cost_per_episode(group: EpisodeGroup, total_of: Callable[[Side], float | None]) -> float | None:
    """Return the mean cost of the group's episodes, or None if that of any is unknown.

    An episode costs an even share of its side's total. One that several runs hold costs the mean
    of those shares.
    """
    costs = []
    for records in group.records:
        # These are keyed by run, because a copy of a folder is not another measurement.
        shares = {}
        for record in records:
            side = record.side
            total = total_of(side)
            if total is not None:
                shares[side.run_id, side.role] = total / side.episodes
        if not shares:
            return None
        costs.append(fmean(shares.values()))
    return fmean(costs)
