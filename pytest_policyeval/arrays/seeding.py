"""The global random generators of Python, numpy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed takes 80 times as long, and queues seeds for devices that are not in use yet.
    torch.default_generator.manual_seed(seed)
    if _on_cuda():
        torch.cuda.manual_seed_all(seed)


class SavedGlobals:
    """The state of the generators at one moment."""

    def __init__(self) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if _on_cuda() else []

    def restore(self) -> None:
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
