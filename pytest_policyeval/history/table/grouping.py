"""This module sorts episodes into the table's rows, so that a row counts each episode once."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import counted
from pytest_policyeval.history.read_episodes import EpisodeId, SavedEpisode
from pytest_policyeval.history.read_report import CheckpointId, Commit, Side

from .ordering import natural_order, tag_order, time_order
from .run_keys import COMMIT, TAG, check_tag, commit_names

KEYS = ("checkpoint", "task", "split", "seed", "run", "role", COMMIT)

# This is what a key column shows. It is None where a side has no such label or split.
KeyValue = str | int | None
_KeyPart = CheckpointId | Commit | KeyValue
_GroupKey = tuple[_KeyPart, ...]


@dataclass(frozen=True)
class EpisodeGroup:
    """An episode group holds the episodes of one row of the table.

    Attributes:
        key: What the row's key columns show, by their names.
        records: For each episode, every record of it.
        episodes: For each episode, the record that counts.
    """

    key: Mapping[str, KeyValue]
    records: Sequence[Sequence[SavedEpisode]]
    episodes: Sequence[SavedEpisode]

    @property
    def name(self) -> str:
        """Return what messages call the row."""
        return ", ".join(map(key_text, self.key.values()))


def key_text(value: KeyValue) -> str:
    """Return the text of a key column's value."""
    if value is None:
        return "-"
    return str(value)


def sides_of(episodes: Iterable[SavedEpisode]) -> list[Side]:
    """Return the sides that ran the episodes, each once and in order."""
    return list(dict.fromkeys(episode.side for episode in episodes))


def group_episodes(episodes: Sequence[SavedEpisode], by: Sequence[str]) -> list[EpisodeGroup]:
    """Return one group for each row of the table, in the rows' order.

    Args:
        episodes: The episodes of every results folder.
        by: The keys and labels that make a row.

    Raises:
        PolicyEvalError: A name in `by` is unknown, or two records of an episode in one row have
            different verdicts.
    """
    sides = sides_of(episodes)
    _check_names(by, sides)
    keys = {side: tuple(_key_value(side, name) for name in by) for side in sides}
    rows: dict[_GroupKey, dict[EpisodeId, list[SavedEpisode]]] = {}
    for episode in episodes:
        row = rows.setdefault(keys[episode.side], {})
        row.setdefault(episode.identity, []).append(episode)
    _refuse_disagreement([records for row in rows.values() for records in row.values()], by)

    checkpoint_names = _checkpoint_names(sides)
    # A copy of a folder is the same run, and goes by the first folder's name.
    run_names: dict[KeyValue, str] = {side.run_id: str(side.folder) for side in reversed(sides)}
    commits = commit_names(sides)
    groups = []
    for key, row in rows.items():
        shown: dict[str, KeyValue] = {}
        for name, value in zip(by, key, strict=True):
            if isinstance(value, CheckpointId):
                shown[name] = checkpoint_names[value]
            elif isinstance(value, Commit):
                shown[name] = commits[value]
            elif name == "run":
                shown[name] = run_names[value]
            else:
                shown[name] = value
        records = list(row.values())
        groups.append(EpisodeGroup(shown, records, [_merge(copies) for copies in records]))
    # A commit stands where its first run does.
    in_time = sorted(sides, key=time_order)
    commit_order = list(dict.fromkeys(commits[side.run.commit] for side in in_time if side.run.commit))
    return sorted(groups, key=lambda group: [_order(name, value, commit_order) for name, value in group.key.items()])


def _order(name: str, value: KeyValue, commit_order: Sequence[KeyValue]) -> Any:
    """Return the sort key of a value within its column."""
    if name == COMMIT:
        return [*commit_order, None].index(value)
    if name.startswith(TAG):
        return tag_order(value)
    return natural_order(value)


def _check_names(by: Sequence[str], sides: Sequence[Side]) -> None:
    labels = [name for side in sides for name in side.labels]
    known = list(dict.fromkeys([*KEYS, *labels]))
    for name in by:
        if name.startswith(TAG):
            check_tag(name, sides)
        elif name not in known:
            tags = dict.fromkeys(TAG + key for side in sides for key in side.run.tags)
            raise PolicyEvalError(
                f"--by {name!r} is neither a key nor a label. The choices are {choices([*known, *tags])}."
            )


def _key_value(side: Side, name: str) -> _KeyPart:
    if name.startswith(TAG):
        return side.run.tags.get(name.removeprefix(TAG))
    if name not in KEYS:
        return side.labels.get(name)
    values: dict[str, _KeyPart] = {
        "checkpoint": side.checkpoint,
        "task": side.task,
        "split": side.split,
        "seed": side.seed,
        "run": side.run_id,
        "role": side.role,
        COMMIT: side.run.commit,
    }
    return values[name]


def checkpoint_aliases(sides: Iterable[Side]) -> dict[CheckpointId, set[str]]:
    """Return every name that each checkpoint went by."""
    aliases: dict[CheckpointId, set[str]] = {}
    for side in sides:
        aliases.setdefault(side.checkpoint, set()).add(side.checkpoint_name)
    return aliases


def _checkpoint_names(sides: Iterable[Side]) -> dict[CheckpointId, str]:
    """Name each checkpoint by its aliases, and by a hash where another checkpoint shares one."""
    aliases = checkpoint_aliases(sides)
    name_uses = Counter(name for names in aliases.values() for name in names)
    weight_uses = Counter((checkpoint.sha256, checkpoint.weights) for checkpoint in aliases)
    shown = {}
    for checkpoint, names in aliases.items():
        shown[checkpoint] = " = ".join(sorted(names))
        if any(name_uses[name] > 1 for name in names):
            short_hash = (checkpoint.sha256 or checkpoint.metadata_sha256 or "no hash")[:8]
            if checkpoint.transforms_sha256:
                short_hash += f"+{checkpoint.transforms_sha256[:6]}"
            if checkpoint.files and weight_uses[checkpoint.sha256, checkpoint.weights] > 1:
                # The weights are the same, so the companion files must tell them apart.
                short_hash += "+" + hashlib.sha256(repr(checkpoint.files).encode()).hexdigest()[:6]
            shown[checkpoint] += f" ({short_hash})"
    return shown


def verdicts_differ(records: Iterable[SavedEpisode]) -> bool:
    """Return whether one record of an episode succeeded and another failed."""
    verdicts = {record.success for record in records}
    return True in verdicts and False in verdicts


def _refuse_disagreement(episodes: Sequence[Sequence[SavedEpisode]], by: Sequence[str]) -> None:
    """Refuse an episode with two verdicts. Choosing one, or dropping it, would bias the rate."""
    disputed = [records for records in episodes if verdicts_differ(records)]
    if not disputed:
        return
    success = next(record for record in disputed[0] if record.success is True)
    failure = next(record for record in disputed[0] if record.success is False)
    separating_key = "role" if success.side.run_id == failure.side.run_id else "run"
    raise PolicyEvalError(
        f"the verdicts of {counted(len(disputed), 'repeated episode')} differ. "
        f"Episode {success.number} (seed {success.seed}) of {success.side.checkpoint_name} on "
        f"{success.side.task} succeeded in {success.side.folder} ({success.side.role}) and "
        f"failed in {failure.side.folder} ({failure.side.role}). The task, its rules, the machine "
        "or the way the policy is run differed, or the policy is not repeatable. "
        f"Leave one out, or keep them apart with --by {','.join([*by, separating_key])}."
    )


def _merge(records: Sequence[SavedEpisode]) -> SavedEpisode:
    """Return the first record with a verdict, with any metric that only an exact copy of it has."""
    if len(records) == 1:
        return records[0]
    judged = [record for record in records if record.success is not None]
    first = (judged or records)[0]
    metrics: dict[str, float] = {}
    # Earlier records overwrite later ones.
    for record in reversed(records):
        if record.digest == first.digest and record.success == first.success:
            metrics.update(record.metrics)
    return replace(first, metrics=metrics)
