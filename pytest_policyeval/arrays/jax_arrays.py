"""Recognising and reading JAX's arrays. Nothing here imports JAX: without it, no value can be one."""

import sys
from typing import Any

import numpy as np

from .trees import Array

# The words in a key of each of JAX's generators, as `jax.random.PRNGKey` gives it.
_RAW_KEY_SHAPES = ((2,), (4,))


def is_jax_array(value: Any) -> bool:
    """Tell whether a value is a JAX array that holds data, unlike one that is traced or was donated."""
    jax = sys.modules.get("jax")
    if jax is None or not type(value).__module__.startswith(("jax.", "jaxlib.")):
        return False
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_deleted()


def may_be_jax_key(value: Any) -> bool:
    """Tell whether a value is a JAX key, or has the type and shape of a raw one."""
    if not is_jax_array(value):
        return False
    return _is_typed_key(value) or (value.dtype == np.uint32 and value.shape[-1:] in _RAW_KEY_SHAPES)


def jax_to_numpy(array: Any) -> Array:
    """Return a copy on the host. Keys become their words, and bfloat16, which numpy lacks, float32."""
    if _is_typed_key(array):
        array = sys.modules["jax"].random.key_data(array)
    if array.dtype.name == "bfloat16":
        return np.array(array, np.float32)
    return np.array(array)


def _is_typed_key(array: Any) -> bool:
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))
