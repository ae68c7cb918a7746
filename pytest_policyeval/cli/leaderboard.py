"""`policyeval leaderboard`: one ranking for each metric and set of tasks."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import printable
from pytest_policyeval.reports.leaderboard.eval_tool import finite_decimal
from pytest_policyeval.reports.leaderboard.file import DIRECTIONS, Entry, read_leaderboard

_UNNAMED = "unnamed metric"
# What changes a number without changing the task's name: its key in meta.tested, and what to call it.
_CONDITIONS = {
    "model_sha256": "model",
    "max_steps": "time limit",
    "rules": "rules",
    "episodes": "number of episodes",
    "seed": "seed",
    "actions": "actions (deterministic or sampled)",
}


class _Contest(NamedTuple):
    """What entries must share to be ranked against each other."""

    metric: str
    tool: str
    # (evaluation, the task's class or id). Empty for other programs' entries, which do not say.
    tasks: tuple[tuple[str, str], ...]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="leaderboard.json", metavar="FILE", help="the leaderboard (default: %(default)s)"
    )
    parser.add_argument("--metric", metavar="NAME", help="show only the entries with this primary_metric")
    parser.add_argument("--better", choices=DIRECTIONS, help="the direction of a metric whose entries do not give one")


def main(arguments: argparse.Namespace) -> int:
    path = Path(arguments.file)
    contests: dict[_Contest, list[Entry]] = {}
    for entry in read_leaderboard(path):
        contests.setdefault(_contest(entry), []).append(entry)
    if arguments.metric is not None:
        known = dict.fromkeys(contest.metric for contest in contests)
        if arguments.metric not in known:
            raise PolicyEvalError(f"{path} has no metric {arguments.metric!r}. It has {choices(known)}.")
        contests = {contest: entries for contest, entries in contests.items() if contest.metric == arguments.metric}
    if arguments.better is not None:
        _check_better(arguments.better, contests)
    sections = [
        "\n".join(map(printable, _section(contest, entries, _direction(entries) or arguments.better)))
        for contest, entries in contests.items()
    ]
    text = "\n\n".join(sections) or f"{printable(str(path))} has no entries."
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _check_better(better: str, contests: dict[_Contest, list[Entry]]) -> None:
    undirected = dict.fromkeys(contest.metric for contest, entries in contests.items() if not _direction(entries))
    if len(undirected) > 1:
        raise PolicyEvalError(f"--better could be meant for any of {choices(undirected)}. Choose one with --metric.")
    for contest, entries in contests.items():
        recorded = _direction(entries)
        if recorded not in (None, better) and (not undirected or contest.metric in undirected):
            raise PolicyEvalError(f"the entries say that {recorded} is better for {contest.metric!r}, not {better}.")


# Reading entries, which other programs write too: any key may be absent or hold anything.


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _meta(entry: Entry, key: str) -> Any:
    return _object(entry.get("meta")).get(key)


def _tested(entry: Entry, evaluation: str) -> dict[str, Any]:
    return _object(_object(_meta(entry, "tested")).get(evaluation))


def _text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _number(value: object) -> float | None:
    return finite_decimal(str(value).strip()) if isinstance(value, str | int | float) else None


def _value(entry: Entry) -> float | None:
    return _number(entry.get("metric")) if _text(entry.get("status")).strip().upper() == "SUCCESS" else None


def _contest(entry: Entry) -> _Contest:
    listed = _meta(entry, "evaluations") or []
    names = {_text(name) for name in (listed if isinstance(listed, list) else [listed])}
    tasks = tuple((name, _text(_tested(entry, name).get("source"))) for name in sorted(names))
    return _Contest(_text(entry.get("primary_metric")) or _UNNAMED, _text(_meta(entry, "tool")), tasks)


def _directions(entries: Sequence[Entry]) -> list[str]:
    return [better for better in DIRECTIONS if any(_meta(entry, "better") == better for entry in entries)]


def _direction(entries: Sequence[Entry]) -> str | None:
    recorded = _directions(entries)
    return recorded[0] if len(recorded) == 1 else None


# Showing them


def _section(contest: _Contest, entries: Sequence[Entry], better: str | None) -> Iterator[str]:
    tool = f" (from {contest.tool})" if contest.tool and contest.tool not in contest.metric else ""
    tasks = ", ".join(name if source in ("", name) else f"{name} ({source})" for name, source in contest.tasks)
    order = f"{better} is better" if better else "NOT RANKED"
    yield f"{contest.metric}{tool} on {tasks or 'tasks that are not recorded'}: {order}"
    scored = [(value, entry) for entry in entries if (value := _value(entry)) is not None]
    if better:
        scored.sort(key=lambda pair: pair[0], reverse=better == "higher")
    digits = _digits({value for value, _ in scored})
    ranks: dict[float, int] = {}
    for place, (value, _) in enumerate(scored, 1):
        ranks.setdefault(value, place)
    yield from _table(
        [_row(entry, str(ranks[value]) if better else "", f"{value:.{digits}g}") for value, entry in scored]
    )
    for entry in entries:
        if _value(entry) is None:
            status, metric = (json.dumps(entry.get(key), ensure_ascii=False) for key in ("status", "metric"))
            yield f"  Left out, with status {status} and metric {metric}: {_text(entry.get('variant_id'))}"
    if not better:
        cause = "disagree on" if _directions(entries) else "do not say"
        yield f"  The entries {cause} which direction is better. Give --better=higher or --better=lower."
    yield from _cautions(contest, [entry for _, entry in scored])


def _digits(values: set[float]) -> int:
    """Enough significant digits that entries of different rank never show the same number."""
    return next(digits for digits in range(6, 18) if len({f"{value:.{digits}g}" for value in values}) == len(values))


def _row(entry: Entry, rank: str, value: str) -> dict[str, str]:
    passed = _meta(entry, "passed")
    outcome = "passed" if passed is True else "failed" if passed is False else ""
    return {
        "rank": rank,
        "value": value,
        "95% interval": _interval(entry),
        "episodes": _text(_meta(entry, "episodes")),
        "run": str(_meta(entry, "verdict") or outcome),
        "time": _text(entry.get("timestamp")),
        "sha256": _text(_meta(entry, "sha256"))[:8],
        # Last, where characters of any width cannot shift a column.
        "variant": _text(entry.get("variant_id")),
    }


def _interval(entry: Entry) -> str:
    """Rounded outward. Only the success rate has one, so three decimals suit it."""
    ends = _meta(entry, "interval")
    low, high = map(_number, ends) if isinstance(ends, list) and len(ends) == 2 else (None, None)
    if low is None or high is None or not 0 <= low <= high <= 1:
        return ""
    return f"{math.floor(low * 1000) / 1000:.3f} to {math.ceil(high * 1000) / 1000:.3f}"


def _table(rows: Sequence[dict[str, str]]) -> Iterator[str]:
    if not rows:
        return
    columns = [[name, *(printable(row[name]) for row in rows)] for name in rows[0] if any(row[name] for row in rows)]
    widths = [max(map(len, column)) for column in columns]
    for cells in zip(*columns, strict=True):
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def _cautions(contest: _Contest, entries: Sequence[Entry]) -> Iterator[str]:
    conditions = [[_tested(entry, name) for name, _ in contest.tasks] for entry in entries]
    if different := [
        words
        for key, words in _CONDITIONS.items()
        if len({_text([task.get(key) for task in tasks]) for tasks in conditions}) > 1
    ]:
        yield f"  Caution: these runs differ in their {', '.join(different)}."
    for entry, tasks in zip(entries, conditions, strict=True):
        if _interval(entry) and any(
            task.get("distinct_episodes") not in (None, task.get("episodes")) for task in tasks
        ):
            yield f"  Caution: episodes repeated, so the interval is too narrow for {_text(entry.get('variant_id'))}"
