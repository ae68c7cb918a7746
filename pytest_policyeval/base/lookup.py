"""Mappings that answer an unknown name with an error that lists the known names."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from .errors import PolicyEvalError, choices

_Value = TypeVar("_Value")


class Lookup(dict[str, _Value]):
    """A dict of values that are already known.

    Args:
        kind: What a key names, such as "metric".
        values: The contents.
        owner: Whose values these are, for the error message.
    """

    def __init__(self, kind: str, values: Mapping[str, _Value], owner: str) -> None:
        super().__init__(values)
        self._kind = kind
        self._owner = owner

    def __missing__(self, name: str) -> _Value:
        raise PolicyEvalError(_unknown_name_message(self._owner, self._kind, name, self))


class LazyLookup(Mapping[str, _Value]):
    """A read-only mapping that computes a value each time that it is read.

    Args:
        kind: What a key names, such as "signal".
        names: Returns the keys.
        read: Returns the value of a key, or raises `KeyError`.
        owner: Whose values these are, for the error message.
    """

    def __init__(
        self, kind: str, names: Callable[[], Collection[str]], read: Callable[[str], _Value], owner: str
    ) -> None:
        self._kind = kind
        self._names = names
        self._read = read
        self._owner = owner

    def __getitem__(self, name: str) -> _Value:
        try:
            return self._read(name)
        except KeyError:
            message = _unknown_name_message(self._owner, self._kind, name, self._names())
            raise UnknownName(message) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<{self._kind}s: {choices(self._names())}>"


class UnknownName(PolicyEvalError, KeyError):
    """This is also a `KeyError`, because a `Mapping`'s `in` and `get` rely on that."""

    # KeyError would put the message in quotes.
    __str__ = Exception.__str__


def _unknown_name_message(owner: str, kind: str, name: str, known: Iterable[str]) -> str:
    return f"{owner} has no {kind} {name!r}. It has: {choices(known)}."
