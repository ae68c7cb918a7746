"""The built-in policies `noop` and `random`, which any trained policy should beat."""

from collections.abc import Sequence

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.arrays.trees import Mask, Tree, stack

from .protocol import RowPolicy, gather


class Noop(RowPolicy):
    """A policy that always takes the zero action."""

    samples = True

    def __init__(self, space: ActionSpace) -> None:
        self._zero = space.zero()

    def reset(self, seeds: Sequence[int]) -> None:
        self._action = stack([self._zero] * len(seeds))

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return self._action


class Random(RowPolicy):
    """A policy that samples the action space, with a random stream for each episode.

    Args:
        space: The actions to sample from.
        adversary: Whether it acts as an adversary, which has a stream of its own.
    """

    samples = True

    def __init__(self, space: ActionSpace, adversary: bool = False) -> None:
        self._space = space
        self._stream = Stream.RANDOM_POLICY
        if adversary:
            self._stream = Stream.RANDOM_ADVERSARY

    def reset(self, seeds: Sequence[int]) -> None:
        self._generators = [self._stream.generator(seed) for seed in seeds]

    def act_on(self, observation: Tree, live: Mask) -> Tree:
        return gather(live, lambda row: self._space.sample(self._generators[row]))
