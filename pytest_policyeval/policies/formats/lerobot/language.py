"""Whether a LeRobot policy follows an instruction. Without one, many fall back on a default prompt in silence."""

from collections.abc import Callable

import numpy as np

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.arrays.trees import Array

from .folder import Saved

# These tokenise in a step of their own, or inside the model.
_WITH_LANGUAGE = ("eo1", "evo1", "fastwam", "groot", "lingbot_va", "molmoact2", "vla_jepa", "wall_x")
_WITHOUT_LANGUAGE = ("act", "diffusion", "gaussian_actor", "sac", "tdmpc", "vqbet")


def takes_instruction(saved: Saved) -> bool | None:
    """Tell from a checkpoint's files. None means that only running the policy can tell."""
    tokenises = any(step.get("registry_name") == "tokenizer_processor" for step in saved.before)
    if tokenises or saved.config.get("type") in _WITH_LANGUAGE:
        return True
    if saved.config.get("type") in _WITHOUT_LANGUAGE and all("registry_name" in step for step in saved.before):
        return False
    return None


def responds_to_instruction(first_action: Callable[[str], Array]) -> bool:
    """Tell whether two instructions lead to different actions, beyond what two runs of one differ by on a GPU."""
    actions = []
    for instruction in ("pick up the red cube", "pick up the red cube", "close the drawer and then stay still"):
        with seeded_globals(0):
            actions.append(np.array(first_action(instruction), float))
    noise, effect = (np.abs(other - actions[0]).max() for other in actions[1:])
    return bool(effect > 10 * noise)
