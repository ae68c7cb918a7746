"""Seeds, saves and restores the global random generators of Python, numpy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed all of the global generators."""
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed takes 80 times as long, and queues seeds for devices that are not in use
    # yet.
    torch.default_generator.manual_seed(seed)
    if _on_cuda():
        torch.cuda.manual_seed_all(seed)


class SavedGlobals:
    """Saves the state of the global generators at the moment when it is made."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._cuda: list[torch.Tensor] = []
        if _on_cuda():
            self._cuda = torch.cuda.get_rng_state_all()

    def restore(self) -> None:
        """Put the generators back in the saved state."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._cuda)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the generators for a block, and leave them as they were found."""
    saved = SavedGlobals()
    try:
        seed_globals(seed)
        yield
    finally:
        saved.restore()


def _on_cuda() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
