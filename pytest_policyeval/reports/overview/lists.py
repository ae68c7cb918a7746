"""This module writes the overview's lists, which have limits and count what they leave out."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pytest_policyeval.base.formatting import counted
from pytest_policyeval.reports.lines import Line, wrap
from pytest_policyeval.results.summary import Gated

ENTRIES_SHOWN = 5
# This is the limit for the gates or the cases of one evaluation.
DETAILS_SHOWN = 3
_NAMES_SHOWN = 8

_Owner = TypeVar("_Owner", bound=Gated)


def first_entries(
    owners: Sequence[_Owner], entry: Callable[[_Owner, int], Iterator[Line]], width: int
) -> Iterator[Line]:
    """Yield the entries of the first few evaluations or suites, and count the rest."""
    for owner in owners[:ENTRIES_SHOWN]:
        yield from entry(owner, width)
    yield from left_out_line(owners[ENTRIES_SHOWN:], width)


def left_out_line(owners: Sequence[Gated], width: int) -> Iterator[Line]:
    if owners:
        yield from wrap(f"and {len(owners):,} more: {names_of(owners)}", width)


def names_of(owners: Sequence[Gated]) -> str:
    return short_list(list(dict.fromkeys(owner.name for owner in owners)))


def short_list(names: Sequence[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN:,} more"
    return text


def rate_phrase(owner: Gated) -> str:
    success = owner.policy.success
    if success is None:
        return f"{owner.name}: {counted(len(owner.policy.rows), 'episode')}, no success rule"
    return f"{owner.name}: {success}"
