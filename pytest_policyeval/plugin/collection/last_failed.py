"""`pytest --last-failed` must not lose a gate that stands in no file."""

import pytest

from .flag_gates import is_added_gate
from .marker import MarkedNode


def failed_last_time(config: pytest.Config, scope: MarkedNode) -> bool:
    """Say whether this run repeats failures, and one of them is a gate that a flag or a setting gave the marker."""
    if not config.getoption("lf", False):
        return False
    failures = (node_id.rpartition("::") for node_id in config.cache.get("cache/lastfailed", {}))
    return any(parent == scope.node.nodeid and is_added_gate(name) for parent, _, name in failures)
