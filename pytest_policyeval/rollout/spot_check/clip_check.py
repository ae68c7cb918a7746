"""This module finds out whether clipping to an environment's declared bounds changed an episode."""

from contextlib import suppress

import numpy as np

from pytest_policyeval.arrays.trees import leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.rollout.spot_check.replay.playback import Playback
from pytest_policyeval.schema.setup import Notice


def notice_of_clipping(playback: Playback, lengths: list[int], steps: int) -> Notice | None:
    """Replay the episode that was clipped most, with and without clipping.

    Args:
        playback: The playback of the batch.
        lengths: The number of steps of each of the batch's episodes.
        steps: The largest number of steps to replay.
    """
    row = _clipped_most(playback, lengths, steps)
    if row is None:
        return None
    # If the environment refuses unclipped actions, it needs its bounds, and clipping is right.
    with suppress(PolicyEvalError):
        unclipped = playback.play([row], steps, alone=True, clip=False).episode_log
        clipped = playback.play([row], steps, alone=True).episode_log
        difference = unclipped.difference(clipped)
        if difference is None:
            return None
        clipped_again = playback.play([row], difference.step, alone=True).episode_log
        if clipped.difference(clipped_again) is not None:
            # The task does not repeat itself, so the difference proves nothing.
            return None
        label = playback.plan.checkpoints[playback.spec.role].label
        return Notice(
            "clipping",
            f"Clipping the actions of {label} to the environment's declared bounds "
            f"changed episode {playback.spec.numbers[row]} at step {difference.step}. If its trainer did not clip "
            "them, set clip=False. If it did, clip=True ends this notice.",
        )
    return None


def _clipped_most(playback: Playback, lengths: list[int], steps: int) -> int | None:
    """Return the row whose action lay furthest outside the bounds, or None if none did."""
    excess = np.zeros(len(lengths))
    for step, actions in enumerate(playback.player_log.actions[:steps]):
        within, changed = playback.simulation.actions.clip(actions.action)
        if changed is None:
            continue
        for given, kept in zip(leaves(actions.action), leaves(within), strict=True):
            beyond = np.abs(given.astype(float) - kept).reshape(len(given), -1).max(axis=1)[: len(lengths)]
            excess = np.fmax(excess, np.where(step < np.array(lengths), beyond, 0))
    if not excess.any():
        return None
    return int(excess.argmax())
