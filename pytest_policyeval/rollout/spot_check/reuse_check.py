"""This module finds out why a start went differently in a used environment, for a task with `reuse=True`."""

from collections.abc import Callable

from pytest_policyeval.rollout.spot_check.replay.logs import EpisodeLog

from .budget import REPEATS
from .findings import Leak

Replay = Callable[[], EpisodeLog]

_KEEPS_STATE = (
    "Its environments keep something across a reset.",
    "Leave out reuse=True, or have reset() clear all that an episode changes.",
)
_DRAWS_WHEN_BUILT = (
    "Each environment draws something as it is built, and reuse=True keeps that for all of its episodes.",
    "Leave out reuse=True and seed the constructor, as GymTask's seed_argument does. Or give the constructor a fixed "
    "seed, for one world in all episodes.",
)


def refuse_unsafe_reuse(
    seen: str, used: Replay, fresh: Replay, differ: Callable[[EpisodeLog, EpisodeLog], bool]
) -> None:
    """Raise a `Leak` if replays prove that an episode depends on which environment it gets.

    Unlike the check between batches, this needs no batch that ran in new environments.

    Args:
        seen: How a replay differed from the batch that counts.
        used: Replays the episodes in the environments that have run them.
        fresh: Replays them in new environments.
        differ: Says whether two replays clearly differ.
    """
    first_used, first_fresh = used(), fresh()
    if not differ(first_used, first_fresh):
        return
    fresh_ones_agree = True
    used_ones_agree = True
    for _ in range(REPEATS):
        again_used, again_fresh = used(), fresh()
        fresh_ones_agree &= not differ(again_fresh, first_fresh)
        used_ones_agree &= not differ(again_used, first_used)
        if not (fresh_ones_agree or used_ones_agree):
            # The task differs from run to run in any environment, which is randomness.
            return
    cause, cure = _DRAWS_WHEN_BUILT
    if fresh_ones_agree:
        cause, cure = _KEEPS_STATE
    raise Leak(f"{seen} in a used environment. {cause}", cure)
