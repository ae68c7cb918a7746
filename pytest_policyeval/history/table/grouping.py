"""Sorting episodes into the table's rows, each episode once in a row."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import counted
from pytest_policyeval.history.read_episodes import SavedEpisode
from pytest_policyeval.history.read_report import Identity, Side

KEYS = ("checkpoint", "task", "split", "seed", "run", "role")

Shown = str | int | None


@dataclass(frozen=True)
class Group:
    # What the row's key columns show.
    key: Mapping[str, Shown]
    # For each episode, every record of it.
    records: Sequence[Sequence[SavedEpisode]]
    # For each episode, the record that counts.
    episodes: Sequence[SavedEpisode]


def group_episodes(episodes: Sequence[SavedEpisode], by: Sequence[str]) -> list[Group]:
    sides = list(dict.fromkeys(each.side for each in episodes))
    known = list(dict.fromkeys([*KEYS, *(name for side in sides for name in side.labels)]))
    if unknown := [name for name in by if name not in known]:
        raise PolicyEvalError(f"--by {unknown[0]!r} is neither a key nor a label. The choices are {choices(known)}.")
    keys = {side: tuple(_value(side, name) for name in by) for side in sides}
    found: dict[tuple[Identity | Shown, ...], dict[object, list[SavedEpisode]]] = {}
    for each in episodes:
        found.setdefault(keys[each.side], {}).setdefault(each.identity, []).append(each)
    _refuse_disagreement([records for row in found.values() for records in row.values()], by)

    checkpoints = checkpoint_names(sides)
    # A copy of a folder is the same run, and goes by the first folder's name.
    runs: dict[object, str] = {side.run_id: str(side.folder) for side in reversed(sides)}
    groups = []
    for key, row in found.items():
        shown = {
            name: checkpoints[value] if isinstance(value, Identity) else runs[value] if name == "run" else value
            for name, value in zip(by, key, strict=True)
        }
        groups.append(Group(shown, list(row.values()), [_merged(records) for records in row.values()]))
    return sorted(groups, key=lambda group: [_natural(value) for value in group.key.values()])


def _value(side: Side, name: str) -> Identity | Shown:
    values = (side.checkpoint, side.task, side.split, side.seed, side.run_id, side.role)
    return values[KEYS.index(name)] if name in KEYS else side.labels.get(name)


def _natural(value: Shown) -> tuple[bool, list[str]]:
    """Puts step_9 before step_10, and absent values last."""
    return value is None, [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", str(value))]


def checkpoint_names(sides: Iterable[Side]) -> dict[Identity, str]:
    """Every name that a checkpoint went by, and a hash where another checkpoint shares one of them."""
    aliases: dict[Identity, set[str]] = {}
    for side in sides:
        aliases.setdefault(side.checkpoint, set()).add(side.checkpoint_name)
    uses = Counter(name for names in aliases.values() for name in names)
    files_differ = Counter((identity.sha256, identity.weights) for identity in aliases)
    shown = {}
    for identity, names in aliases.items():
        shown[identity] = " = ".join(sorted(names))
        if any(uses[name] > 1 for name in names):
            mark = (identity.sha256 or "no hash")[:8]
            if identity.files and files_differ[identity.sha256, identity.weights] > 1:
                mark += "+" + hashlib.sha256(repr(identity.files).encode()).hexdigest()[:6]
            shown[identity] += f" ({mark})"
    return shown


def disagree(records: Iterable[SavedEpisode]) -> bool:
    return {True, False} <= {each.success for each in records}


def _refuse_disagreement(episodes: Sequence[Sequence[SavedEpisode]], by: Sequence[str]) -> None:
    """Choosing either verdict, or dropping the episode, would bias the rate."""
    disputed = [records for records in episodes if disagree(records)]
    if not disputed:
        return
    won, lost = (next(each for each in disputed[0] if each.success is verdict) for verdict in (True, False))
    apart = "role" if won.side.run_id == lost.side.run_id else "run"
    raise PolicyEvalError(
        f"the verdicts of {counted(len(disputed), 'repeated episode')} differ. Episode {won.number} (seed {won.seed}) "
        f"of {won.side.checkpoint_name} on {won.side.task} succeeded in {won.side.folder} ({won.side.role}) and "
        f"failed in {lost.side.folder} ({lost.side.role}). The task, its rules, the machine or the way the policy is "
        f"run differed, or the policy is not repeatable. Leave one out, or keep them apart with "
        f"--by {','.join([*by, apart])}."
    )


def _merged(records: Sequence[SavedEpisode]) -> SavedEpisode:
    """The first record with a verdict, and any metric that only an exact copy of it has."""
    if len(records) == 1:
        return records[0]
    first = next((each for each in records if each.success is not None), records[0])
    copies = [each for each in reversed(records) if (each.digest, each.success) == (first.digest, first.success)]
    return replace(first, metrics={name: value for each in copies for name, value in each.metrics.items()})
