"""`policyeval leaderboard` prints one ranking for each metric and set of tasks."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import printable
from pytest_policyeval.reports.leaderboard.file import DIRECTIONS, read_leaderboard
from pytest_policyeval.reports.leaderboard.ranking import Ranking, ranking_lines, rankings_of

from .output import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to its parser."""
    parser.add_argument(
        "file", nargs="?", default="leaderboard.json", metavar="FILE", help="the leaderboard (default: %(default)s)"
    )
    parser.add_argument("--metric", metavar="NAME", help="show only the entries with this primary_metric")
    parser.add_argument("--better", choices=DIRECTIONS, help="the direction of a metric whose entries do not give one")


def main(arguments: argparse.Namespace) -> int:
    """Print the rankings, and return the exit code."""
    path = Path(arguments.file)
    rankings = rankings_of(read_leaderboard(path))
    if arguments.metric is not None:
        rankings = _with_metric(rankings, arguments.metric, path)
    if arguments.better is not None:
        _check_better(arguments.better, rankings)
    sections = []
    for ranking in rankings:
        lines = ranking_lines(ranking, default_direction=arguments.better)
        sections.append("\n".join(map(printable, lines)))
    text = "\n\n".join(sections) or f"{printable(str(path))} has no entries."
    write_output(f"{text}\n")
    return 0


def _with_metric(rankings: Sequence[Ranking], metric: str, path: Path) -> list[Ranking]:
    known = dict.fromkeys(ranking.category.metric for ranking in rankings)
    if metric not in known:
        raise PolicyEvalError(f"{path} has no metric {metric!r}. It has {choices(known)}.")
    return [ranking for ranking in rankings if ranking.category.metric == metric]


def _check_better(better: str, rankings: Sequence[Ranking]) -> None:
    """Refuse a --better that is ambiguous, or that contradicts the entries it is meant for."""
    undirected = dict.fromkeys(ranking.category.metric for ranking in rankings if not ranking.direction)
    if len(undirected) > 1:
        raise PolicyEvalError(f"--better could be meant for any of {choices(undirected)}. Choose one with --metric.")
    for ranking in rankings:
        metric = ranking.category.metric
        is_meant = not undirected or metric in undirected
        if is_meant and ranking.direction not in (None, better):
            raise PolicyEvalError(f"the entries say that {ranking.direction} is better for {metric!r}, not {better}.")
