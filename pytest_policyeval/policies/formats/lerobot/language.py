"""Telling whether a LeRobot policy follows an instruction. Given none, many silently use a default."""

from collections.abc import Callable

import numpy as np

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.arrays.trees import Array

from .folder import SavedPolicy

# These tokenise in a step of their own, or inside the model.
_WITH_LANGUAGE = ("eo1", "evo1", "fastwam", "groot", "lingbot_va", "molmoact2", "vla_jepa", "wall_x")
_WITHOUT_LANGUAGE = ("act", "diffusion", "gaussian_actor", "sac", "tdmpc", "vqbet")


def takes_instruction(saved: SavedPolicy) -> bool | None:
    """Tell from a checkpoint's files whether it takes an instruction. None means that only a trial can."""
    tokenises = any(step.get("registry_name") == "tokenizer_processor" for step in saved.preprocessor_steps)
    if tokenises or saved.config.get("type") in _WITH_LANGUAGE:
        return True
    only_registered_steps = all("registry_name" in step for step in saved.preprocessor_steps)
    if saved.config.get("type") in _WITHOUT_LANGUAGE and only_registered_steps:
        return False
    return None


def responds_to_instruction(first_action: Callable[[str], Array]) -> bool:
    """Tell whether two instructions lead to different actions.

    Args:
        first_action: Returns the policy's first action under an instruction.
    """

    def act(instruction: str) -> Array:
        with seeded_globals(0):
            return np.array(first_action(instruction), float)

    reference = act("pick up the red cube")
    # On a GPU, two runs with one instruction can differ too.
    noise = np.abs(act("pick up the red cube") - reference).max()
    effect = np.abs(act("close the drawer and then stay still") - reference).max()
    return bool(effect > 10 * noise)
