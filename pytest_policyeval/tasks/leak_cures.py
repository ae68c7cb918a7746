"""What to do about state that leaks, for the spot check and for `--policy-verify`."""

from typing import NamedTuple

from pytest_policyeval.tasks.gymnasium.task import GymTask
from pytest_policyeval.tasks.vector.task import TensorTask

from .protocol import Task

POLICY_FORGETS = "Give it a reset(seeds) that clears its state and seeds its generators, or wrap it in PerEpisode."
POLICY_SEPARATES = (
    "Look for statistics over axis 0, an index such as [0] on it, or a recurrent layer that takes the batch for time. "
    "Wrap a policy that is written for one episode in PerEpisode."
)


class Cures(NamedTuple):
    seed: str
    forget: str
    separate: str = ""


_MUJOCO = Cures(
    "Draw every random number from sim.rng, which has a row for each episode.",
    "Keep state on self and set it in reset(), never in a module or a class.",
    "Look for a mean, a max or an any() over the batch's axis, or an index such as [0] on it.",
)
_GYMNASIUM = Cures(
    "Have reset() call super().reset(seed=seed) and draw from self.np_random, or give GymTask a reset function.",
    "Keep state on the environment, never in a module or a class.",
    "Give each environment its own state, simulator and generator, not those of a module or a class.",
)
_TENSOR = Cures(
    "Have the factory seed the environment with the seed that it is given.",
    "Have the factory make a new environment, or clear all of the old one's state.",
)


def cures_for(task: Task) -> Cures:
    if isinstance(task, GymTask):
        return _GYMNASIUM
    return _TENSOR if isinstance(task, TensorTask) else _MUJOCO
