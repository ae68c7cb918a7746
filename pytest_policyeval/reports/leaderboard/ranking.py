"""This module ranks a leaderboard's entries, and lays each ranking out as text.

Other programs write entries too, so any key of an entry may be absent or hold anything.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_policyeval.reports.columns import aligned_lines

from .eval_tool import finite_decimal
from .file import DIRECTIONS, Entry

_UNNAMED = "unnamed metric"
# These keys of meta.tested change a number without changing the task's name.
_SETTING_NAMES = {
    "model_sha256": "model",
    "max_steps": "time limit",
    "rules": "rules",
    "episodes": "number of episodes",
    "seed": "seed",
    "actions": "actions (deterministic or sampled)",
    "conditions": "conditions",
    "adversary": "adversary",
    "seed_offset": "seed offset",
    "clip": "clipping of actions",
    "allow_infinite": "allow_infinite",
}
_MIN_DIGITS = 6
# This many significant digits tell any two floats apart.
_MAX_DIGITS = 17


class RankedTask(NamedTuple):
    """A ranked task is an evaluation's name, with the class or id of the task that it ran."""

    evaluation: str
    source: str


class Category(NamedTuple):
    """A category is what entries must share to be ranked against each other."""

    metric: str
    tool: str
    # This is empty for other programs' entries, which do not name their tasks.
    tasks: tuple[RankedTask, ...]


@dataclass(frozen=True)
class Ranking:
    """A ranking holds the entries of one category, in the file's order."""

    category: Category
    entries: Sequence[Entry]

    @property
    def stated_directions(self) -> list[str]:
        """Return every direction that some entry says is better."""
        stated = [_meta(entry, "better") for entry in self.entries]
        return [direction for direction in DIRECTIONS if direction in stated]

    @property
    def direction(self) -> str | None:
        """Return the direction that is better, or None if the entries give none or disagree."""
        if len(self.stated_directions) != 1:
            return None
        return self.stated_directions[0]


class _Scored(NamedTuple):
    value: float
    entry: Entry


def rankings_of(entries: Iterable[Entry]) -> list[Ranking]:
    """Group a leaderboard's entries into one ranking for each category."""
    by_category: dict[Category, list[Entry]] = {}
    for entry in entries:
        by_category.setdefault(_category(entry), []).append(entry)
    return [Ranking(category, members) for category, members in by_category.items()]


def ranking_lines(ranking: Ranking, default_direction: str | None) -> Iterator[str]:
    """Yield a ranking's title, its table and any cautions.

    Args:
        ranking: The entries to rank.
        default_direction: "higher" or "lower", for entries that agree on no direction. Without
            it, such entries are listed and not ranked.
    """
    direction = ranking.direction or default_direction
    scored = []
    left_out = []
    for entry in ranking.entries:
        value = _value(entry)
        if value is None:
            left_out.append(entry)
        else:
            scored.append(_Scored(value, entry))
    if direction:
        scored.sort(key=lambda each: each.value, reverse=direction == "higher")

    yield _title(ranking.category, direction)
    yield from _table(scored, ranked=direction is not None)
    for entry in left_out:
        status = json.dumps(entry.get("status"), ensure_ascii=False)
        metric = json.dumps(entry.get("metric"), ensure_ascii=False)
        yield f"  Left out, with status {status} and metric {metric}: {_variant(entry)}"
    if not direction:
        cause = "disagree on" if ranking.stated_directions else "do not say"
        yield f"  The entries {cause} which direction is better. Give --better=higher or --better=lower."
    yield from _cautions(ranking.category, [each.entry for each in scored])


def _title(category: Category, direction: str | None) -> str:
    title = category.metric
    if category.tool not in category.metric:
        title += f" (from {category.tool})"
    tasks = []
    for task in category.tasks:
        if task.source in ("", task.evaluation):
            tasks.append(task.evaluation)
        else:
            tasks.append(f"{task.evaluation} ({task.source})")
    title += f" on {', '.join(tasks) or 'tasks that are not recorded'}"
    if direction:
        return f"{title}: {direction} is better"
    return f"{title}: NOT RANKED"


def _table(scored: Sequence[_Scored], ranked: bool) -> list[str]:
    """Return the table's lines, without the columns that no entry fills."""
    if not scored:
        return []
    digits = _digits_to_tell_apart({each.value for each in scored})
    # Equal values share the first of their places.
    places: dict[float, int] = {}
    rows = []
    for place, (value, entry) in enumerate(scored, 1):
        rank = ""
        if ranked:
            rank = str(places.setdefault(value, place))
        rows.append({"rank": rank, "value": f"{value:.{digits}g}", **_details(entry)})
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    body = [[row[name] for name in header] for row in rows]
    return [f"  {line}" for line in aligned_lines([header, *body], gap=2)]


def _digits_to_tell_apart(values: set[float]) -> int:
    """Return enough significant digits that entries of different rank never look equal."""
    for digits in range(_MIN_DIGITS, _MAX_DIGITS):
        if len({f"{value:.{digits}g}" for value in values}) == len(values):
            return digits
    return _MAX_DIGITS


def _details(entry: Entry) -> dict[str, str]:
    return {
        "95% interval": _interval(entry),
        "episodes": _text(_meta(entry, "episodes")),
        "run": _verdict(entry),
        "time": _text(entry.get("timestamp")),
        "sha256": _text(_meta(entry, "sha256"))[:8],
        # This comes last, where characters of any width cannot shift a column.
        "variant": _variant(entry),
    }


def _cautions(category: Category, entries: Sequence[Entry]) -> Iterator[str]:
    tested_by_entry = []
    for entry in entries:
        tested_by_entry.append([_tested(entry, task.evaluation) for task in category.tasks])

    differences = []
    for key, name in _SETTING_NAMES.items():
        settings = {_text([task.get(key) for task in tasks]) for tasks in tested_by_entry}
        if len(settings) > 1:
            differences.append(name)
    if differences:
        yield f"  Caution: these runs differ in their {', '.join(differences)}."

    for entry, tasks in zip(entries, tested_by_entry, strict=True):
        repeated = any(task.get("distinct_episodes") not in (None, task.get("episodes")) for task in tasks)
        if repeated and _interval(entry):
            yield f"  Caution: episodes repeated, so the interval is too narrow for {_variant(entry)}"


def _category(entry: Entry) -> Category:
    listed = _meta(entry, "evaluations") or []
    if not isinstance(listed, list):
        listed = [listed]
    names = sorted({_text(name) for name in listed})
    return Category(
        metric=_text(entry.get("primary_metric")) or _UNNAMED,
        tool=_text(_meta(entry, "tool")),
        tasks=tuple(RankedTask(name, _text(_tested(entry, name).get("source"))) for name in names),
    )


def _value(entry: Entry) -> float | None:
    """Return the entry's score, or None if it did not succeed or holds no finite number."""
    if _text(entry.get("status")).strip().upper() != "SUCCESS":
        return None
    return _number(entry.get("metric"))


def _interval(entry: Entry) -> str:
    """Return the confidence interval, rounded outward.

    Only the success rate has one, so three decimals suit it.
    """
    ends = _meta(entry, "interval")
    if not isinstance(ends, list) or len(ends) != 2:
        return ""
    low, high = map(_number, ends)
    if low is None or high is None or not 0 <= low <= high <= 1:
        return ""
    return f"{math.floor(low * 1000) / 1000:.3f} to {math.ceil(high * 1000) / 1000:.3f}"


def _verdict(entry: Entry) -> str:
    if verdict := _meta(entry, "verdict"):
        return str(verdict)
    passed = _meta(entry, "passed")
    if passed is True:
        return "passed"
    if passed is False:
        return "failed"
    return ""


def _variant(entry: Entry) -> str:
    return _text(entry.get("variant_id"))


def _meta(entry: Entry, key: str) -> Any:
    return _object(entry.get("meta")).get(key)


def _tested(entry: Entry, evaluation: str) -> dict[str, Any]:
    by_evaluation = _object(_meta(entry, "tested"))
    return _object(by_evaluation.get(evaluation))


def _object(value: object) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return {}


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _number(value: object) -> float | None:
    if isinstance(value, str | int | float):
        return finite_decimal(str(value).strip())
    return None
