"""Compiles an environment's reset and step for a batch, and tells when a new environment can use them again."""

import io
import pickle
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from .wrappers import SingleEnv


class CompiledEnv:
    """Runs a batch as Brax's trainers do, but with no auto-reset. Each function is compiled at its first call.

    Attributes:
        reset: Maps a key for each row to the first state.
        step: Maps a state and the actions to the next state.
    """

    def __init__(self, single: SingleEnv) -> None:
        jax = import_module("jax")
        training = import_module("brax.envs.wrappers.training")
        # This keeps alive the functions and classes whose addresses are in the contents.
        self._single = single
        self._contents = _contents(single)
        batched = training.EpisodeWrapper(training.VmapWrapper(single.env), single.episode_length, single.action_repeat)
        self.reset = jax.jit(lambda keys: jax.tree.map(_strongly_typed, batched.reset(keys)))
        self.step = jax.jit(lambda state, action: jax.tree.map(_strongly_typed, batched.step(state, action)))

    def equals(self, other: "CompiledEnv") -> bool:
        """Tell whether both environments were equal in every value, before either had run."""
        return self._contents is not None and self._contents == other._contents


def _strongly_typed(leaf: Any) -> Any:
    """Return the leaf without a weak type. A state whose types change is compiled again."""
    array = import_module("jax.numpy").asarray(leaf)
    if getattr(array, "weak_type", False):
        return array.astype(array.dtype)
    return array


class _ContentsPickler(pickle.Pickler):
    """Writes code as its address. The bytes are only compared, and never loaded."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, FunctionType | ModuleType | type):
            return id(value)
        return None


def _contents(single: SingleEnv) -> bytes | None:
    """Return all that an environment holds, or None if some of it cannot be read."""
    buffer = io.BytesIO()
    try:
        _ContentsPickler(buffer).dump(single)
    except Exception:
        return None
    return buffer.getvalue()
