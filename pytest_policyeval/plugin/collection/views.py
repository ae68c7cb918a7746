"""A rule's items. Each shows one episode, or in a large evaluation, a range of them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.options import Settings

from .node_arguments import NodeArgument
from .targets import Target

# An item costs about 2 ms under xdist. Above this many episodes, each item shows a range of them.
_ITEM_FOR_EACH_UP_TO = 1_000
_RANGES = 100


@dataclass(frozen=True)
class RuleView:
    """What a rule's item stands for."""

    target: Target
    rule: str
    episodes: range
    # Whether it was asked for by node id, and so runs as an ordinary test.
    replay: bool

    @property
    def id(self) -> str:
        first, last = self.episodes[0], self.episodes[-1]
        is_range = len(self.episodes) > 1 or (first >= _ITEM_FOR_EACH_UP_TO and not self.replay)
        if is_range:
            return f"{self.target.id_prefix}episodes-{first}-{last}"
        return f"{self.target.id_prefix}episode-{first}"


def views_of(
    target: Target, definition: pytest.Function, settings: Settings, replayed_ids: Sequence[NodeArgument]
) -> list[RuleView]:
    """Return the items that one rule has in one evaluation."""
    marked = target.marked
    chain = definition.listchain()
    rule = ".".join(node.name for node in chain[chain.index(marked.node) + 1 :])
    if rule not in (known.name for known in marked.rules):
        raise PolicyEvalError(f"{definition.nodeid} cannot be a success rule. Write it as a plain function or method.")
    episodes = marked.episodes(settings)
    replays = _replayed_episodes(target, definition, replayed_ids)
    for number in replays:
        if number >= episodes:
            raise PolicyEvalError(f"there is no episode {number} among {episodes:,}. Add --episodes={number + 1}.")
    if episodes <= _ITEM_FOR_EACH_UP_TO:
        return [RuleView(target, rule, range(number, number + 1), number in replays) for number in range(episodes)]
    batch = marked.batch(settings)
    size = max(2, batch * math.ceil(episodes / batch / _RANGES))
    ranges = [range(start, min(start + size, episodes)) for start in range(0, episodes, size)]
    views = [RuleView(target, rule, each, replay=False) for each in ranges]
    return views + [RuleView(target, rule, range(number, number + 1), replay=True) for number in sorted(replays)]


def _replayed_episodes(target: Target, definition: pytest.Function, ids: Sequence[NodeArgument]) -> set[int]:
    nodes = [node for node in definition.listchain() if isinstance(node, pytest.Class | pytest.Function)]
    address = "::".join(node.name for node in nodes)
    pattern = re.escape(f"{address}[{target.id_prefix}") + r"episode-(\d+)\]"
    numbers = set()
    for file, rest in ids:
        if file == definition.path.resolve() and (match := re.fullmatch(pattern, rest)):
            numbers.add(int(match[1]))
    return numbers


def parameter_of(item: pytest.Item, name: str) -> object:
    """Return the value with which an item is parametrized, or None."""
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def view_of(item: pytest.Item) -> RuleView | None:
    view = parameter_of(item, "episode")
    if isinstance(view, RuleView):
        return view
    return None
