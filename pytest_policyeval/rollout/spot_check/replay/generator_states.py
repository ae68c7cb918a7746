"""Reading and winding back every kind of random generator."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pytest_policyeval.arrays.trees import map_leaves
from pytest_policyeval.policies.calling.state.reach import is_a
from pytest_policyeval.tasks.objects.graph import is_random_generator

# Quasi-random engines, which keep all their state in attributes.
_ENGINE_MODULES = ("torch.quasirandom", "scipy.stats._qmc")


def is_generator(value: object) -> bool:
    if is_a(value, random.SystemRandom):
        return False
    return is_a(value, np.random.SeedSequence) or _is_engine(value) or is_random_generator(value)


def global_generators() -> list[Any]:
    cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    return [random, np.random.mtrand._rand, torch.default_generator, *cuda]


def fingerprint(generators: Sequence[Any]) -> list[str]:
    """Return something that differs once any of the generators has drawn."""
    return [_text(generator) for generator in generators]


def get_state(generator: Any) -> Any:
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    if is_a(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if is_a(generator, np.random.SeedSequence):
        return generator.state
    if is_a(generator, torch.Generator):
        return generator.get_state()
    if _is_engine(generator):
        return copy.deepcopy(vars(generator))
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if is_a(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif is_a(generator, (np.random.RandomState, torch.Generator)):
        generator.set_state(state)
    elif is_a(generator, np.random.SeedSequence):
        # Its count of children has no setter.
        generator.__init__(**state)
    elif _is_engine(generator):
        vars(generator).update(copy.deepcopy(state))
    else:
        generator.setstate(state)


def _text(generator: Any) -> str:
    if _is_engine(generator):
        return repr(generator.num_generated)
    state = get_state(generator)
    if isinstance(state, tuple):
        return repr(state)
    return repr(map_leaves(_whole, state))


def _whole(value: Any) -> Any:
    """Return an array as bytes. Its own `repr` is slow, and leaves numbers out."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return np.asarray(value).tobytes()
    return value


def _is_engine(value: object) -> bool:
    return type(value).__module__ in _ENGINE_MODULES and hasattr(value, "num_generated")
