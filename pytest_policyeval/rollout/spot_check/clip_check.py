"""Finds out whether clipping to an environment's declared bounds changed an episode."""

from contextlib import suppress

import numpy as np

from pytest_policyeval.arrays.trees import leaves
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.rollout.spot_check.replay.playback import Playback
from pytest_policyeval.schema.setup import Notice


def notice_of_clipping(playback: Playback, lengths: list[int], steps: int) -> Notice | None:
    """Replay the episode that was clipped most, with and without clipping. `lengths` are the batch's episodes'."""
    row = _clipped_most(playback, lengths, steps)
    if row is None:
        return None
    # An environment that refuses such actions means its bounds.
    with suppress(PolicyEvalError):
        free = playback.play([row], steps, alone=True, clip=False).course
        clipped = playback.play([row], steps, alone=True).course
        difference = free.difference(clipped)
        if difference and clipped.difference(playback.play([row], difference.step, alone=True).course) is None:
            plan, spec = playback.plan, playback.spec
            return Notice(
                "clipping",
                f"Clipping the actions of {plan.checkpoints[spec.role].label} to the environment's declared bounds "
                f"changed episode {spec.numbers[row]} at step {difference.step}. If its trainer did not clip "
                "them, set clip=False. If it did, clip=True ends this notice.",
            )
    return None


def _clipped_most(playback: Playback, lengths: list[int], steps: int) -> int | None:
    excess = np.zeros(len(lengths))
    for step, answers in enumerate(playback.tape.answers[:steps]):
        within, changed = playback.simulation.actions.clip(answers.action)
        if changed is None:
            continue
        for given, kept in zip(leaves(answers.action), leaves(within), strict=True):
            beyond = np.abs(given.astype(float) - kept).reshape(len(given), -1).max(axis=1)[: len(lengths)]
            excess = np.fmax(excess, np.where(step < np.array(lengths), beyond, 0))
    return int(excess.argmax()) if excess.any() else None
