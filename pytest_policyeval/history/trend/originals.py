"""This module finds the runs that only restate another, as the folder that `policyeval compare` writes does."""

from collections.abc import Sequence

from pytest_policyeval.history.read_episodes import SavedEpisode


def original_runs(episodes: Sequence[SavedEpisode]) -> dict[str, str]:
    """Return for each run's id that of the run which simulated its episodes, which is most often its own.

    A run restates another if both have the same time of starting, to the millisecond, and the same tags and episodes.
    """
    by_run: dict[str, list[SavedEpisode]] = {}
    # Only a run that simulated has a wall time, and it must come first.
    for episode in sorted(episodes, key=lambda episode: episode.side.wall_s is None):
        by_run.setdefault(episode.side.run_id, []).append(episode)
    first_with: dict[object, str] = {}
    originals = {}
    for run_id, own in by_run.items():
        run = own[0].side.run
        outcomes = frozenset((episode.identity, episode.digest, episode.success) for episode in own)
        first = first_with.setdefault((run.time, frozenset(run.tags.items()), outcomes), run_id)
        has_simulated = own[0].side.wall_s is not None
        if has_simulated and run.time is None:
            # Without a time, two real runs of one policy would look like a run and its copy.
            originals[run_id] = run_id
        else:
            originals[run_id] = first
    return originals
