"""The arguments that an environment is made with. Each environment gets its own copy of them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks.objects.copies import Copier
from pytest_policyeval.tasks.objects.graph import (
    CALLABLES,
    CONTAINERS,
    SCALARS,
    children,
    is_random_generator,
    is_tensor,
    named_globals,
    own_state,
    reachable,
    texts_in,
)

# An array of more bytes is taken for a data set or weights, which would be slow to copy each time.
_LARGEST_COPIED = 2**20


class _WatchedCopy(NamedTuple):
    """One environment's copy of an argument, whose original a callback can read."""

    callback: str
    original: Any
    copied: Any
    first_state: object


class EnvArguments:
    """Makes the environments of one batch, and refuses the batch if copying their arguments lost a write.

    Args:
        factory: makes an environment. If it is a `functools.partial`, its arguments are copied too.
        keywords: for the factory.
        callbacks: by name, the task's functions that run beside the environment.
    """

    def __init__(
        self, factory: Callable[..., Any], keywords: Mapping[str, Any], callbacks: Mapping[str, object]
    ) -> None:
        positional: tuple[Any, ...] = ()
        if isinstance(factory, partial):
            positional = factory.args
            keywords = {**factory.keywords, **keywords}
            factory = factory.func
        self._factory = factory
        self._arguments = {f"number {index + 1}": value for index, value in enumerate(positional)}
        self._arguments |= {repr(name): value for name, value in keywords.items()}
        self._copier = Copier((positional, dict(keywords)), _is_shared)
        self._callbacks = callbacks
        # Each original that must not change, with its state as the first environment was made.
        self._originals: list[tuple[Any, object]] | None = None
        # By callback, the originals that it can read.
        self._held: dict[str, list[Any]] = {}
        # By callback, the string literals in its code.
        self._texts: dict[str, set[str]] = {}
        self._watched: list[_WatchedCopy] = []

    def make(self, /, *leading: Any, **extra: Any) -> Any:
        """Return a new environment. `leading` follows the partial's positional arguments, and `extra` its keywords."""
        (positional, keywords), copies = self._copier.copy()
        if self._originals is None:
            self._note_originals(copies)
        for name, originals in self._held.items():
            for original in originals:
                copied = copies[id(original)]
                self._watched.append(_WatchedCopy(name, original, copied, own_state(copied)))
        return self._factory(*positional, *leading, **keywords, **extra)

    def refuse_lost_writes(self) -> None:
        """Raise if something wrote to an argument, and the code that reads it has another copy."""
        for original, state in self._originals or ():
            if own_state(original) == state:
                continue
            if _is_large(original):
                raise PolicyEvalError(
                    f"an array in the environment's argument {self._name_of(original)} was written to. All episodes "
                    "share an array of over 1 MiB, so the write reached the others. Have the environment copy it."
                )
            raise PolicyEvalError(
                f"the environment's argument {self._name_of(original)} was changed during the episodes, but each "
                "environment has its own copy and did not see that. Change the copy on the env that callbacks are "
                "given, or make the environment in a function that passes it the object itself."
            )
        for name, original, copied, state in self._watched:
            if own_state(copied) != state and self._may_read_change(name, original, copied):
                raise PolicyEvalError(
                    f"the environment changed its own copy of the argument {self._name_of(original)}, but the task's "
                    f"{name} function holds the original. Have it read the value from the environment instead."
                )

    def _may_read_change(self, callback: str, original: Any, copied: Any) -> bool:
        """Return False only if the environment just added keys to a dict, and the callback names none."""
        if type(original) is not dict or not original.keys() <= copied.keys():
            return True
        if any(isinstance(value, SCALARS) and copied[key] is not value for key, value in original.items()):
            return True
        added = copied.keys() - original.keys()
        return not added or not added.isdisjoint(self._texts[callback])

    def _note_originals(self, copies: Mapping[int, Any]) -> None:
        copied = {
            id(value): value
            for value in self._copier.data
            if copies.get(id(value), value) is not value and not isinstance(value, CALLABLES)
        }
        large = [value for value in self._copier.data if _is_large(value)]
        self._originals = [(value, own_state(value)) for value in (*copied.values(), *large)]

        def leads_to(value: Any) -> list[Any]:
            if isinstance(value, FunctionType):
                return [*children(value), *named_globals(value)]
            if id(value) in copied or isinstance(value, (*CONTAINERS, *CALLABLES)):
                return children(value)
            return []

        if not copied:
            return
        for name, callback in self._callbacks.items():
            reached = list(reachable(callback, leads_to))
            self._held[name] = [value for value in reached if id(value) in copied]
            functions = (value for value in reached if isinstance(value, FunctionType))
            self._texts[name] = {text for function in functions for text in texts_in(function.__code__)}

    def _name_of(self, original: object) -> str:
        for name, argument in self._arguments.items():
            if any(value is original for value in reachable(argument)):
                return name
        return "that it was given"


def _is_large(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.numel() * value.element_size() > _LARGEST_COPIED)
    return isinstance(value, np.ndarray) and value.dtype != object and value.nbytes > _LARGEST_COPIED


def _is_shared(value: object) -> bool:
    # Copies of a generator or an iterator would give every episode the same values.
    return _is_large(value) or is_random_generator(value) or isinstance(value, Iterator)
