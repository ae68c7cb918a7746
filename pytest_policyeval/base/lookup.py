"""A dict whose missing keys say which keys there are."""

from collections.abc import Mapping
from typing import TypeVar

from .errors import PolicyEvalError, choices

_Value = TypeVar("_Value")


class Named(dict[str, _Value]):
    def __init__(self, what: str, values: Mapping[str, _Value], owner: str) -> None:
        super().__init__(values)
        self._what, self._owner = what, owner

    def __missing__(self, name: str) -> _Value:
        raise PolicyEvalError(f"{self._owner} has no {self._what} {name!r}. It has: {choices(self)}.")
