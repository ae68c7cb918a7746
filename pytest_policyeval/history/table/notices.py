"""What a reader must know before believing a table over many folders."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.history.read_episodes import SavedEpisode
from pytest_policyeval.history.read_report import Side
from pytest_policyeval.schema.setup import Notice

from .grouping import Group, disagree

# A run's notices that are about its recordings or its pairs, or that are worked out again here.
_NOT_PASSED_ON = (
    "not recorded",
    "same checkpoint",
    "different starts",
    "repeated episodes",
    "worse alone",
    "not cached",
)
_SHOWN = 4


def table_notices(groups: Sequence[Group]) -> list[Notice]:
    records = [each for group in groups for records in group.records for each in records]
    sides = list(dict.fromkeys(each.side for each in records))
    return [*_about_copies(groups), *_about_rows(groups), *_about_sides(sides)]


def row_name(group: Group) -> str:
    return ", ".join("-" if value is None else str(value) for value in group.key.values())


def some(names: Iterable[object]) -> str:
    unique = list(dict.fromkeys(map(str, names)))
    return "; ".join(unique[:_SHOWN]) + (f" and {len(unique) - _SHOWN:,} more" if len(unique) > _SHOWN else "")


def _about_copies(groups: Sequence[Group]) -> Iterator[Notice]:
    copied = [records for group in groups for records in group.records if len(records) > 1]
    if copied:
        yield Notice("counted once", f"{counted(len(copied), 'episode')} had more than one record.")
    if unlike := [records for records in copied if len({each.digest for each in records}) > 1]:
        yield Notice(
            "different endings",
            f"{counted(len(unlike), 'episode')} started alike but did not end alike in every record. The metrics "
            f"are those of the first record with a verdict. See {some(each.side.folder for each in unlike[0])}.",
        )
    everywhere: dict[object, list[SavedEpisode]] = {}
    for each in (each for group in groups for each in group.episodes):
        everywhere.setdefault(each.identity, []).append(each)
    if shared := [records for records in everywhere.values() if len(records) > 1]:
        text = f"Rows have {counted(len(shared), 'episode')} in common, so they must not be added up."
        yield Notice("shared episodes", text)
    if disputed := [records for records in shared if disagree(records)]:
        yield Notice(
            "different verdicts",
            f"{counted(len(disputed), 'episode')} succeeded in one row and failed in another. "
            f"See episode {disputed[0][0].number} in {some(each.side.folder for each in disputed[0])}.",
        )


def _about_rows(groups: Sequence[Group]) -> Iterator[Notice]:
    for kind, text, applies in (
        ("pooled checkpoints", "These rows mix checkpoints; add checkpoint to --by", _mixes_checkpoints),
        ("pooled action modes", "These rows mix deterministic and sampled actions; add run to --by", _mixes_actions),
        ("task changed", "These rows mix versions of one task or of its rules; add run to --by", _mixes_versions),
        ("repeated episodes", "These rows hold copies of an episode, so their intervals are too narrow", _repeats),
        (
            "stopped early",
            "These rows hold runs that stopped early, so their rates are rough and have no interval",
            _stopped,
        ),
        ("no verdict", "The success rates of these rows leave out episodes that had no rule", _partly_judged),
    ):
        if names := [row_name(group) for group in groups if applies(group.episodes)]:
            yield Notice(kind, f"{text}: {some(names)}.")
    # Rows that differ only in their checkpoint are there to be compared.
    mixes: dict[object, set[object]] = {}
    for group in groups:
        if "checkpoint" in group.key:
            rest = tuple(value for name, value in group.key.items() if name != "checkpoint")
            counts = Counter((each.side.task, each.side.split, each.side.definition) for each in group.episodes)
            mixes.setdefault(rest, set()).add(frozenset((task, n / counts.total()) for task, n in counts.items()))
    if any(len(each) > 1 for each in mixes.values()):
        yield Notice(
            "different tasks",
            "The checkpoints did not run the same tasks, splits and rules in the same proportions, so their rows "
            "may not be comparable.",
        )


def _mixes_checkpoints(episodes: Sequence[SavedEpisode]) -> bool:
    return len({each.side.checkpoint for each in episodes}) > 1


def _mixes_actions(episodes: Sequence[SavedEpisode]) -> bool:
    return len({each.side.actions for each in episodes}) > 1


def _mixes_versions(episodes: Sequence[SavedEpisode]) -> bool:
    versions = {(each.side.task, each.side.split, each.side.definition) for each in episodes}
    return len(versions) > len({version[:2] for version in versions})


def _repeats(episodes: Sequence[SavedEpisode]) -> bool:
    return len({(each.side.checkpoint, each.digest) for each in episodes}) < len(episodes)


def _stopped(episodes: Sequence[SavedEpisode]) -> bool:
    return any(each.side.stopped_early for each in episodes)


def _partly_judged(episodes: Sequence[SavedEpisode]) -> bool:
    return len({each.success is None for each in episodes}) > 1


def _about_sides(sides: Sequence[Side]) -> Iterator[Notice]:
    runs: dict[str, set[str]] = {}
    for side in sides:
        if side.checkpoint.sha256 is None and side.format != "built in":
            runs.setdefault(side.checkpoint_name, set()).add(side.run_id)
    if names := [name for name, found in runs.items() if len(found) > 1]:
        text = f"These have no file to hash, and are taken to be the same in every run: {some(names)}."
        yield Notice("known by name", text)
    for kind in dict.fromkeys(kind for side in sides for kind in side.notices if kind not in _NOT_PASSED_ON):
        yield Notice(kind, f"See the report in {some(side.folder for side in sides if kind in side.notices)}.")
