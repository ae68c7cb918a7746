"""This module finds what a reader must know before believing a table over many folders."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.history.read_episodes import EpisodeId, SavedEpisode
from pytest_policyeval.history.read_report import Side
from pytest_policyeval.schema.setup import Notice

from .grouping import EpisodeGroup, sides_of, verdicts_differ
from .run_keys import describes_policy

# These notices of a run are about its recordings or its pairs, or are worked out again here.
NOT_PASSED_ON = (
    "not recorded",
    "same checkpoint",
    "different starts",
    "repeated episodes",
    "worse alone",
    "not cached",
)
_NAMES_SHOWN = 4


class _TaskVersion(NamedTuple):
    task: str
    split: str | None
    definition: str
    fingerprints: str | None


class _RowCheck(NamedTuple):
    """A row check gives a notice that names the rows whose episodes it applies to."""

    kind: str
    applies: Callable[[Sequence[SavedEpisode]], bool]
    text: str


def table_notices(groups: Sequence[EpisodeGroup]) -> list[Notice]:
    """Return the notices about a table's rows, and about the runs behind them."""
    records = [record for group in groups for copies in group.records for record in copies]
    return [
        *_about_copies(groups),
        *_about_shared_episodes(groups),
        *_about_rows(groups),
        *_about_task_mixes(groups),
        *_about_sides(sides_of(records)),
    ]


def short_list(names: Iterable[object]) -> str:
    """Return the first few distinct names, and how many more there are."""
    unique = list(dict.fromkeys(map(str, names)))
    text = "; ".join(unique[:_NAMES_SHOWN])
    if len(unique) > _NAMES_SHOWN:
        text += f" and {len(unique) - _NAMES_SHOWN:,} more"
    return text


def _folders(records: Iterable[SavedEpisode]) -> str:
    return short_list(record.side.folder for record in records)


def _about_copies(groups: Sequence[EpisodeGroup]) -> Iterator[Notice]:
    """Yield notices about episodes that have several records within one row."""
    copied = [records for group in groups for records in group.records if len(records) > 1]
    if copied:
        yield Notice("counted once", f"{counted(len(copied), 'episode')} had more than one record.")
    diverged = [records for records in copied if len({record.digest for record in records}) > 1]
    if diverged:
        yield Notice(
            "different endings",
            f"{counted(len(diverged), 'episode')} started alike but did not end alike in every record. "
            f"The metrics are those of the first record with a verdict. See {_folders(diverged[0])}.",
        )


def _about_shared_episodes(groups: Sequence[EpisodeGroup]) -> Iterator[Notice]:
    """Yield notices about episodes that are in several rows."""
    by_identity: dict[EpisodeId, list[SavedEpisode]] = {}
    for group in groups:
        for episode in group.episodes:
            by_identity.setdefault(episode.identity, []).append(episode)
    shared = [records for records in by_identity.values() if len(records) > 1]
    if shared:
        text = f"Rows have {counted(len(shared), 'episode')} in common, so they must not be added up."
        yield Notice("shared episodes", text)
    disputed = [records for records in shared if verdicts_differ(records)]
    if disputed:
        example = disputed[0]
        yield Notice(
            "different verdicts",
            f"{counted(len(disputed), 'episode')} succeeded in one row and failed in another. "
            f"See episode {example[0].number} in {_folders(example)}.",
        )


def _about_task_mixes(groups: Sequence[EpisodeGroup]) -> Iterator[Notice]:
    """Check the rows that differ only in their checkpoint, tags or commit, which are there to be compared."""
    hashed = [group for group in groups if all(episode.side.fingerprints for episode in group.episodes)]
    if _task_mixes_differ(groups, _task_version) or _task_mixes_differ(hashed, _hashed_task_version):
        yield Notice(
            "different tasks",
            "The checkpoints did not run the same tasks, splits and rules in the same proportions, "
            "so their rows may not be comparable.",
        )


def _task_mixes_differ(groups: Sequence[EpisodeGroup], version_of: Callable[[SavedEpisode], _TaskVersion]) -> bool:
    mixes_by_other_keys: dict[object, set[object]] = {}
    for group in groups:
        other_keys = tuple(
            value for name, value in group.key.items() if name != "checkpoint" and not describes_policy(name)
        )
        counts = Counter(map(version_of, group.episodes))
        shares = frozenset((version, count / counts.total()) for version, count in counts.items())
        mixes_by_other_keys.setdefault(other_keys, set()).add(shares)
    return any(len(mixes) > 1 for mixes in mixes_by_other_keys.values())


def _task_version(episode: SavedEpisode) -> _TaskVersion:
    """Return the version as far as every release stored it. A run without fingerprints is not known to differ."""
    return _TaskVersion(episode.side.task, episode.side.split, episode.side.definition, None)


def _hashed_task_version(episode: SavedEpisode) -> _TaskVersion:
    return _task_version(episode)._replace(fingerprints=episode.side.fingerprints)


def _mixes_checkpoints(episodes: Sequence[SavedEpisode]) -> bool:
    return len({episode.side.checkpoint for episode in episodes}) > 1


def _mixes_actions(episodes: Sequence[SavedEpisode]) -> bool:
    return len({episode.side.actions for episode in episodes}) > 1


def _mixes_versions(episodes: Sequence[SavedEpisode]) -> bool:
    hashed = {_hashed_task_version(episode) for episode in episodes if episode.side.fingerprints}
    return _has_two_of_a_task(set(map(_task_version, episodes))) or _has_two_of_a_task(hashed)


def _has_two_of_a_task(versions: set[_TaskVersion]) -> bool:
    tasks = {(version.task, version.split) for version in versions}
    return len(versions) > len(tasks)


def _repeats_episodes(episodes: Sequence[SavedEpisode]) -> bool:
    return len({(episode.side.checkpoint, episode.digest) for episode in episodes}) < len(episodes)


def _stopped_early(episodes: Sequence[SavedEpisode]) -> bool:
    return any(episode.side.stopped_early for episode in episodes)


def _partly_judged(episodes: Sequence[SavedEpisode]) -> bool:
    return len({episode.success is None for episode in episodes}) > 1


_ROW_CHECKS = (
    _RowCheck("pooled checkpoints", _mixes_checkpoints, "These rows mix checkpoints; add checkpoint to --by"),
    _RowCheck(
        "pooled action modes", _mixes_actions, "These rows mix deterministic and sampled actions; add run to --by"
    ),
    _RowCheck("task changed", _mixes_versions, "These rows mix versions of one task or of its rules; add run to --by"),
    _RowCheck(
        "repeated episodes",
        _repeats_episodes,
        "These rows hold copies of an episode, so their intervals are too narrow",
    ),
    _RowCheck(
        "stopped early",
        _stopped_early,
        "These rows hold runs that stopped early, so their rates are rough and have no interval",
    ),
    _RowCheck("no verdict", _partly_judged, "The success rates of these rows leave out episodes that had no rule"),
)


def _about_rows(groups: Sequence[EpisodeGroup]) -> Iterator[Notice]:
    for check in _ROW_CHECKS:
        names = [group.name for group in groups if check.applies(group.episodes)]
        if names:
            yield Notice(check.kind, f"{check.text}: {short_list(names)}.")


def _about_sides(sides: Sequence[Side]) -> Iterator[Notice]:
    """Yield a notice about checkpoints without a hash, and pass on the runs' own notices."""
    runs_by_name: dict[str, set[str]] = {}
    for side in sides:
        if side.checkpoint.sha256 is None and side.format != "built in":
            runs_by_name.setdefault(side.checkpoint_name, set()).add(side.run_id)
    names = [name for name, runs in runs_by_name.items() if len(runs) > 1]
    if names:
        text = f"These have no file to hash, and are taken to be the same in every run: {short_list(names)}."
        yield Notice("known by name", text)

    for kind in dict.fromkeys(kind for side in sides for kind in side.notice_kinds):
        if kind not in NOT_PASSED_ON:
            folders = [side.folder for side in sides if kind in side.notice_kinds]
            yield Notice(kind, f"See the report in {short_list(folders)}.")
