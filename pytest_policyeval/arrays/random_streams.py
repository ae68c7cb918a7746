"""The table of random streams that an episode's seed gives rise to.

A task's own draws (`sim.rng`, or a Gymnasium environment's `np_random`) use the bare seed. Every
other use of the seed has a key here, so that no two of them draw the same numbers.
"""

from enum import Enum, unique

import numpy as np
from numpy.typing import NDArray


@unique
class Stream(Enum):
    """The key of each stream.

    Changing one changes users' episodes, so a new stream takes a new number.
    """

    GLOBAL_GENERATORS = 1
    RANDOM_POLICY = 2
    PLACEMENTS = 3
    RANDOM_ADVERSARY = 4
    POLICY_KEYS = 5
    ADVERSARY_KEYS = 6
    ROBOSUITE_SAMPLERS = 7
    # These two have a stream for each condition's name.
    CONDITION_VALUES = 8
    CONDITION_DETAILS = 9
    SEARCH = 10

    def generator(self, seed: int, name: str = "") -> np.random.Generator:
        """Return this stream's generator for an episode. Each name gives another."""
        return np.random.default_rng(self._sequence(seed, name))

    def share(self, seed: int, name: str) -> float:
        """Return one uniform number from 0 to 1, without 1."""
        (bits,) = self._sequence(seed, name).generate_state(1, np.uint64)
        # A float has 53 bits.
        return (int(bits) >> 11) / 2**53

    def integer(self, seed: int) -> int:
        """Return a 32-bit number with which to seed another library's generator."""
        return int(self.words(seed, 1)[0])

    def words(self, seed: int, count: int) -> NDArray[np.uint32]:
        """Return several 32-bit numbers, for a generator with a longer key."""
        return self._sequence(seed).generate_state(count).astype(np.uint32)

    def _sequence(self, seed: int, name: str = "") -> np.random.SeedSequence:
        return np.random.SeedSequence(int(seed), spawn_key=(self.value, *name.encode()))
