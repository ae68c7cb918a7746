"""The JAX keys of a policy that takes `keys`."""

import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from pytest_policyeval.arrays.random_streams import Stream
from pytest_policyeval.base.errors import PolicyEvalError

from .signatures import parameters_of

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def takes_keys(policy: Any) -> bool:
    """Tell whether a policy asks for JAX keys. A `keys` that has a value already, such as names, is its own."""
    # The first parameter is the observation.
    later = list(parameters_of(policy).values())[1:]
    keys = next((parameter for parameter in later if parameter.name == "keys"), None)
    if keys is None or keys.kind not in _BY_KEYWORD:
        return False
    if keys.default is not keys.empty:
        # A policy that can do without it, and has not imported JAX, means something else by the name.
        return keys.default is None and sys.modules.get("jax") is not None
    if find_spec("jax") is None:
        raise PolicyEvalError(
            "the policy takes keys, which are JAX's random keys, but JAX is not installed. "
            "Install jax. If that parameter is something else, give it a value."
        )
    return True


class JaxKeys:
    """Makes a new key for each row at each call, from nothing but the row's seed and the call's number.

    Args:
        stream: The policy's or the adversary's random stream.
        part: 0 for the policy. Its `observe` and `act` have other numbers, and so other keys.
    """

    def __init__(self, stream: Stream, part: int) -> None:
        self._part = part
        self._stream = stream

    def reset(self, seeds: Any) -> None:
        """Start a batch. `seeds` is an array with one for each row, or one number for a single episode."""
        # A key is two 32-bit words, and each part takes the next two of the stream.
        words = [self._stream.words(seed, 2 * (self._part + 1))[-2:] for seed in np.ravel(seeds)]
        self._words = np.reshape(words, (*np.shape(seeds), 2))

    def next(self) -> Any:
        """Return the keys of the next call, in the shape of the seeds."""
        jax = import_module("jax")
        # Threefry's streams are independent even for consecutive keys. Unlike those of JAX's other
        # generators, they are also the same under vmap at any width.
        keys = jax.random.wrap_key_data(jax.numpy.asarray(self._words), impl="threefry2x32")
        self._words = self._words + np.array([0, 1], np.uint32)
        return keys
