"""This module holds the keys of `--by` that a run states about its policy: its tags and its commit."""

from collections.abc import Iterable, Sequence

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.history.read_episodes import SavedEpisode
from pytest_policyeval.history.read_report import Commit, Side
from pytest_policyeval.schema.plan import POLICY
from pytest_policyeval.schema.setup import Notice

TAG = "tag:"
COMMIT = "git:commit"
BASELINES_LEFT_OUT = Notice(
    "baselines left out",
    "A run's tags and commit describe its policy, so its baseline is in no row. Add role to --by to see both.",
)

_SHORT_SHA_LENGTH = 8
_DIRTY_MARKS = {False: "", True: " (dirty)", None: " (maybe dirty)"}


def describes_policy(name: str) -> bool:
    """Return whether a name in `--by` is a tag or the commit."""
    return name == COMMIT or name.startswith(TAG)


def episodes_for(by: Sequence[str], episodes: Sequence[SavedEpisode]) -> Sequence[SavedEpisode]:
    """Return the episodes, without the baselines' if a row would take them for those of a tag or a commit."""
    if "role" in by or not any(map(describes_policy, by)):
        return episodes
    return [episode for episode in episodes if episode.side.role == POLICY]


def check_tag(name: str, sides: Iterable[Side]) -> None:
    """Raise unless some run has the tag that `tag:KEY` names."""
    known = sorted({key for side in sides for key in side.run.tags})
    key = name.removeprefix(TAG)
    if key not in known:
        raise PolicyEvalError(
            f"no run has the tag {key!r}. Their tags are: {choices(known)}. A run gets one from --policy-tag=KEY=VALUE."
        )


def commit_names(sides: Iterable[Side]) -> dict[Commit, str]:
    """Name each commit by enough of its hash to tell it from the others, and mark it unless it was clean."""
    commits = {side.run.commit for side in sides if side.run.commit}
    hashes = {commit.sha for commit in commits}
    length = _SHORT_SHA_LENGTH
    while len({sha[:length] for sha in hashes}) < len(hashes):
        length += 1
    return {commit: commit.sha[:length] + _DIRTY_MARKS[commit.dirty] for commit in commits}
